//! `cellblock serve`.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use cellblock_jail::Isolation;
use cellblock_manager::{Credentials, Manager};
use cellblock_server::Tls;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::options::HostFlags;
use crate::stop::Stop;

const MIN_SIGNING_KEY_LENGTH: usize = 32;

#[derive(clap::Args)]
#[command(
    after_help = "The token is CELLBLOCK_TOKEN. Without it, one is generated and stored in the data directory."
)]
pub(crate) struct Arguments {
    /// The address to listen on [default: 127.0.0.1:8700]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// This server's index in http.peers [default: 0]
    #[arg(long, value_name = "N", env = "CELLBLOCK_NODE")]
    node: Option<u16>,
    /// Stop when standard input closes, so that the server ends with the program that started it
    #[arg(long)]
    stop_with_stdin: bool,
    #[command(flatten)]
    host: HostFlags,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let mut options = arguments.host.resolve()?;
    options.log.start();
    options.manager.node = arguments.node.unwrap_or(options.manager.node);
    let credentials = read_credentials(!options.http.peers.is_empty())?;
    let token_source = match credentials.token {
        Some(_) => "CELLBLOCK_TOKEN".to_owned(),
        None => options.manager.data_dir.join("token").display().to_string(),
    };
    let tls = options.http.tls.as_ref().map(Tls::acceptor).transpose()?;
    if options.manager.isolation == Isolation::None {
        tracing::warn!(
            "--isolation none: cells run unconfined, and can read and change what their user can"
        );
    }

    let address = arguments.listen.unwrap_or(options.listen);
    let bind = async || {
        TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))
    };
    // Bind once now to report an unusable address early. The port stays closed until the manager is
    // ready.
    drop(bind().await?);
    let manager = Manager::start(options.manager, credentials).await?;
    if !manager.has_cgroups() {
        tracing::warn!(
            "no cgroup is delegated, so CPU is not limited and memory is polled; see `cellblock doctor`"
        );
    }
    let stop = CancellationToken::new();
    let serving = async {
        let signals = Stop::from_signals()?;
        let router = cellblock_server::build_router(manager.clone(), options.http)?;
        let listener = bind().await?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr()?);
        // The first visitor of a sign-in link receives the token, so keep the link out of collected
        // logs.
        let link = match options.log.is_collected() {
            true => format!("{url}/"),
            false => cellblock_server::create_sign_in_link(&manager, &url),
        };
        println!(
            "Cellblock is listening on {url}\nThe token is in {token_source}\nIts page is at {link}"
        );
        let connections =
            tokio::spawn(cellblock_server::serve(listener, tls, router, stop.clone()));
        tokio::select! {
            () = signals.wait_for_request() => {
                tracing::info!("draining; another signal interrupts the running cells");
                tokio::select! {
                    () = manager.drain() => {}
                    () = signals.wait_for_second_request() => {}
                }
            }
            () = wait_for_stdin_eof(), if arguments.stop_with_stdin => {}
        }
        anyhow::Ok(connections)
    };
    let connections = serving.await;
    tracing::info!("hibernating every session");
    let unsaved_count = manager.shut_down().await.unsaved_session_count;
    stop.cancel();
    connections?.await?;
    ensure!(
        unsaved_count == 0,
        "{unsaved_count} session(s) could not be saved at shutdown; the log has each cause"
    );
    Ok(ExitCode::SUCCESS)
}

fn read_credentials(in_cluster: bool) -> anyhow::Result<Credentials> {
    let read = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (token, signing_key) = (read("CELLBLOCK_TOKEN"), read("CELLBLOCK_SIGNING_KEY"));
    ensure!(
        token
            .iter()
            .flat_map(|token| token.bytes())
            .all(|byte| byte.is_ascii_graphic()),
        "CELLBLOCK_TOKEN must be printable ASCII with no spaces"
    );
    ensure!(
        signing_key
            .iter()
            .all(|key| key.len() >= MIN_SIGNING_KEY_LENGTH),
        "CELLBLOCK_SIGNING_KEY must have at least {MIN_SIGNING_KEY_LENGTH} characters"
    );
    ensure!(
        !in_cluster || token.is_some() && signing_key.is_some(),
        "the servers of a cluster need the same CELLBLOCK_TOKEN and CELLBLOCK_SIGNING_KEY"
    );
    Ok(Credentials { token, signing_key })
}

async fn wait_for_stdin_eof() {
    let (open, closed) = tokio::sync::oneshot::channel::<()>();
    // Use a detached thread: the runtime's shutdown would block on a pending `tokio::io::stdin`
    // read.
    std::thread::spawn(move || {
        (
            std::io::copy(&mut std::io::stdin(), &mut std::io::sink()),
            drop(open),
        )
    });
    let _ = closed.await;
}
