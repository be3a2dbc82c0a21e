//! `cellblock sessions`: a client of a running server.

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use reqwest::{Method, Response, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::options::HostFlags;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(
    after_help = "The token is CELLBLOCK_TOKEN or, for a server on this host, the one in the data directory."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// The server [default: the address that it listens on, http://127.0.0.1:8700]
    #[arg(long, global = true, env = "CELLBLOCK_URL", hide_env_values = true)]
    url: Option<String>,
    /// List the sessions as JSON, with all their settings
    #[arg(long, global = true)]
    json: bool,
    /// The server's data directory, for its token [default: ~/.local/share/cellblock]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The server's configuration file, for its address, certificate and data directory
    #[arg(long, global = true, value_name = "FILE", env = "CELLBLOCK_CONFIG")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the sessions, oldest first (the default)
    List,
    /// End sessions, and delete their variables and files
    Close {
        #[arg(value_name = "ID", required_unless_present = "all")]
        ids: Vec<String>,
        /// Close every session
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}

#[derive(Deserialize)]
struct Row {
    id: String,
    status: String,
    last_active_at: Timestamp,
    usage: Option<Usage>,
    metadata: Value,
}

#[derive(Deserialize)]
struct Usage {
    memory_mb: f64,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let client = Client::new(&arguments)?;
    let Some(Action::Close { mut ids, all }) = arguments.action else {
        let sessions = client.list_sessions().await?;
        let text = match arguments.json {
            true => format!("{}\n", json!({"sessions": sessions})),
            false => format_table(&sessions)?,
        };
        return match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        };
    };
    if all {
        for session in client.list_sessions().await? {
            ids.push(Row::deserialize(session)?.id);
        }
    }
    let mut code = ExitCode::SUCCESS;
    for id in ids {
        match client.send(Method::DELETE, client.build_url(&[&id])).await {
            Ok(_) => println!("closed {id}"),
            Err(error) => {
                crate::log::print_error(&error.context(format!("cannot close {id}")));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

fn format_table(sessions: &[Value]) -> anyhow::Result<String> {
    let format_row = |[id, status, memory, active, metadata]: [&str; 5]| {
        format!("{id:36}  {status:10}  {memory:>9}  {active:20}  {metadata}\n")
    };
    let mut table = format_row(["ID", "STATUS", "MEMORY", "LAST ACTIVE", "METADATA"]);
    for session in sessions {
        let row = Row::deserialize(session)?;
        let memory = row.usage.map(|usage| format!("{:.0} MiB", usage.memory_mb));
        table += &format_row([
            &row.id,
            &row.status,
            memory.as_deref().unwrap_or("-"),
            &format!("{:.0}", row.last_active_at),
            &format!("{:.80}", row.metadata.to_string()).replace(char::is_control, "\u{fffd}"),
        ]);
    }
    Ok(table)
}

struct Client {
    http: reqwest::Client,
    url: Url,
    token: String,
}

impl Client {
    fn new(arguments: &Arguments) -> anyhow::Result<Self> {
        let flags = HostFlags {
            data_dir: arguments.data_dir.clone(),
            config: arguments.config.clone(),
            pool: None,
            isolation: None,
            python: None,
        };
        let options = flags.resolve()?;
        let explicit_url = arguments.url.clone().filter(|url| !url.is_empty());
        let local_tls = options.http.tls.as_ref().filter(|_| explicit_url.is_none());
        let scheme = if local_tls.is_some() { "https" } else { "http" };
        let url = Url::parse(
            explicit_url
                .as_ref()
                .unwrap_or(&format!("{scheme}://{}", options.listen)),
        )
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .context("the server's URL must have the form http://127.0.0.1:8700")?;
        let is_local = explicit_url.is_none() || is_loopback(&url);
        let token = match std::env::var("CELLBLOCK_TOKEN") {
            Ok(token) if !token.is_empty() => token,
            _ => {
                ensure!(is_local, "set CELLBLOCK_TOKEN for a server on another host");
                let path = options.manager.data_dir.join("token");
                std::fs::read_to_string(&path).with_context(|| {
                    let path = path.display();
                    format!("CELLBLOCK_TOKEN is not set, and {path} cannot be read")
                })?
            }
        };
        #[allow(
            deprecated,
            reason = "rustls marks ring so only for its lack of post-quantum key exchange"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut http = reqwest::Client::builder().timeout(REQUEST_TIMEOUT);
        if is_local {
            http = http.no_proxy();
        }
        if let Some(tls) = local_tls {
            http = http.tls_backend_preconfigured(tls.build_pinned_client_config()?);
        }
        Ok(Self {
            http: http.build()?,
            url,
            token: token.trim().to_owned(),
        })
    }

    async fn list_sessions(&self) -> anyhow::Result<Vec<Value>> {
        #[derive(Deserialize)]
        struct Page {
            sessions: Vec<Value>,
            next: Option<String>,
        }
        let (mut sessions, mut after) = (Vec::new(), None);
        loop {
            let mut url = self.build_url(&[]);
            url.query_pairs_mut()
                .append_pair("limit", "1000")
                .extend_pairs(after.map(|after: String| ("after", after)));
            let page = self.send(Method::GET, url).await?.json::<Page>().await;
            let page =
                page.with_context(|| format!("{} is not Cellblock", self.format_origin()))?;
            sessions.extend(page.sessions);
            after = page.next;
            if after.is_none() {
                return Ok(sessions);
            }
        }
    }

    fn build_url(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(["v1", "sessions"])
            .extend(segments);
        url
    }

    async fn send(&self, method: Method, url: Url) -> anyhow::Result<Response> {
        let request = self.http.request(method, url).bearer_auth(&self.token);
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow::anyhow!("cannot reach a server at {}: {cause}", self.format_origin())
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = response.json().await.unwrap_or_default();
        match body["error"]["message"].as_str() {
            Some(message) => bail!("{message}"),
            None => bail!("{} returned HTTP {status}", self.format_origin()),
        }
    }

    fn format_origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
}
