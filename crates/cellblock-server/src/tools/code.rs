//! The tools that run a cell and install packages.

use cellblock_manager::output::Item;
use cellblock_manager::{
    Cell, Config, InstallStatus, Installation, Keep, Report, Result, Seconds, Settings, Status,
    Variables,
};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use super::call::{CleanupGuard, get_tail};
use super::images::{self, MAX_IMAGE_COUNT, Source};
use super::response::serialize_to_string;
use super::{Effect, MAX_TEXT_CHARACTERS, Tool, ToolCall, ToolResponse};

/// The cause of a failed install is at the end of its log.
const LOG_TAIL_BYTES: usize = 4000;

/// Run Python in a stateful Jupyter session. Variables, imports and files stay between calls that
/// have the same session_id, so load data once and work in small steps. Returns what the code
/// prints, the value of its last expression, any error, the files it wrote, and matplotlib charts
/// as images. Long output is cut in the middle: print summaries, not whole tables. numpy, pandas,
/// pyarrow, scipy, scikit-learn, statsmodels, sympy, matplotlib, seaborn and openpyxl are
/// installed. `!command` runs a shell command. The working directory is /home/user.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunCode {
    /// The Python code, as one notebook cell.
    code: String,
    /// The session_id from an earlier response. Leave it out to start a new, empty session.
    session_id: Option<String>,
    /// Seconds after which the code is interrupted.
    #[schemars(with = "Option<f64>")]
    timeout_s: Option<Seconds>,
    /// If the code fails, put the variables back as they were, so that a retry is safe.
    #[serde(default)]
    rollback_on_error: bool,
    /// First restart Python, which clears all variables and imports. Files and packages stay.
    #[serde(default)]
    restart: bool,
}

impl Tool for RunCode {
    const NAME: &str = "run_code";
    const EFFECT: Effect = Effect::Destructive;

    fn describe_configuration(config: &Config) -> Vec<String> {
        let defaults = &config.defaults;
        let mut sentences = Vec::new();
        let datasets = defaults.datasets.iter().flatten();
        let directories: Vec<_> = datasets.map(|name| format!("/data/{name}")).collect();
        if !directories.is_empty() {
            sentences.push(format!(
                "The user's data is already here, read-only, at {}: list and read it from code, \
                 and do not upload it.",
                directories.join(" and ")
            ));
        }
        if !config.environment.packages.is_empty() {
            // Omit URL requirements, which may contain credentials.
            let requirements = config.environment.packages.iter();
            let named = requirements.filter(|requirement| !requirement.contains('/'));
            let names: Vec<_> = named.map(String::as_str).collect();
            sentences.extend(
                (!names.is_empty()).then(|| format!("Also installed: {}.", names.join(", "))),
            );
        }
        sentences.push(match list_allowed_hosts(config).as_slice() {
            [] => "There is no network.".to_owned(),
            hosts => format!("The network reaches only {}.", hosts.join(", ")),
        });
        if defaults.profile.is_none() {
            let timeout = defaults.timeout_s.unwrap_or(Settings::default().timeout_s);
            sentences.push(format!("The default timeout is {timeout} seconds."));
        }
        sentences
    }

    fn has_network_access(config: &Config) -> bool {
        !list_allowed_hosts(config).is_empty()
    }

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        let mut cell = Cell::new(self.code);
        cell.timeout_s = self.timeout_s;
        if self.rollback_on_error {
            cell.keep = Keep::OnSuccess;
        }
        call.run_in_session(self.session_id, async |session| {
            let kernel = session.get_kernel(None)?;
            if self.restart {
                kernel.restart().await?;
            }
            let execution = kernel.execute(cell).await?;
            let id = execution.id().to_owned();
            let interruption =
                CleanupGuard::new(async move { session.cancel(&id).await.map(drop) });
            call.progress.follow(execution.follow(None)).await;
            let report = execution.wait().await;
            interruption.disarm();
            Ok(describe_cell(&report).await)
        })
        .await
    }
}

fn list_allowed_hosts(config: &Config) -> Vec<String> {
    let networks = config.defaults.network.iter();
    networks
        .flat_map(|network| &network.allow_hosts)
        .map(serialize_to_string)
        .collect()
}

async fn describe_cell(report: &Report) -> ToolResponse {
    let mut lines = Vec::new();
    if report.status != Status::Ok {
        lines.push(format!("status: {}", serialize_to_string(report.status)));
    }
    if report.status != Status::Ok || report.variables != Variables::Kept {
        lines.push(describe_variables(report.variables).to_owned());
    }
    lines.push(match report.text(MAX_TEXT_CHARACTERS) {
        text if text.is_empty() => "(no output)".to_owned(),
        text => text,
    });

    let mut sources = report.outputs.iter().filter_map(|item| match item {
        Item::Display { display, .. } => Source::from_bundle(&display.data),
        _ => None,
    });
    let attached: Vec<_> = sources.by_ref().take(MAX_IMAGE_COUNT).collect();
    if let omitted_count @ 1.. = sources.count() {
        lines.push(format!(
            "[Only the first {MAX_IMAGE_COUNT} images are attached; {omitted_count} more are not.]"
        ));
    }
    let mut images = Vec::new();
    for (number, prepared) in (1..).zip(images::prepare_images(attached).await) {
        match prepared {
            Ok(image) => images.push(image),
            Err(cause) => lines.push(format!("[Image {number} is not attached: {cause}]")),
        }
    }
    let mut response = ToolResponse::new(lines.join("\n"));
    response.images = images;
    response.is_error = report.status != Status::Ok;
    response
}

pub(super) fn describe_variables(variables: Variables) -> &'static str {
    match variables {
        Variables::Kept => "variables: kept, with any changes that this code made",
        Variables::RolledBack => "variables: rolled back to before this code ran",
        Variables::Restored => {
            "variables: restored from an older or partial copy, so some may be missing"
        }
        Variables::Lost => "variables: lost, so define them again; files are kept",
    }
}

/// Install Python packages into a session, from the package index. Use it when an import fails;
/// the import then works at once, and the variables stay. Other sessions are not affected.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InstallPackages {
    /// Requirements as pip takes them, such as ["polars", "duckdb>=1.1"].
    packages: Vec<String>,
    /// The session_id from an earlier response. Leave it out to start a new, empty session.
    session_id: Option<String>,
}

impl Tool for InstallPackages {
    const NAME: &str = "install_packages";
    const EFFECT: Effect = Effect::Additive;

    fn describe_configuration(config: &Config) -> Vec<String> {
        let is_disabled = !config.packages.enabled || config.defaults.package_relay == Some(false);
        Vec::from_iter(is_disabled.then(|| "It is turned off for new sessions here.".to_owned()))
    }

    fn has_network_access(config: &Config) -> bool {
        config.packages.enabled
    }

    async fn run(self, call: ToolCall) -> Result<ToolResponse> {
        call.run_in_session(self.session_id, async |session| {
            let (log, installing) = session.install(self.packages, None)?;
            let ((), installation) = tokio::join!(call.progress.follow(log), installing);
            Ok(describe_installation(&installation?))
        })
        .await
    }
}

fn describe_installation(installation: &Installation) -> ToolResponse {
    if installation.status != InstallStatus::Ok {
        let log = get_tail(installation.log.trim(), LOG_TAIL_BYTES);
        return ToolResponse::new(format!(
            "status: {}\n{log}",
            serialize_to_string(installation.status)
        ))
        .into_error();
    }
    let installed = installation.installed.iter();
    let names: Vec<_> = installed
        .map(|package| format!("{}=={}", package.name, package.version))
        .collect();
    let mut text = match names.is_empty() {
        true => "Already installed.".to_owned(),
        false => format!(
            "Installed {}.",
            get_tail(&names.join(", "), MAX_TEXT_CHARACTERS)
        ),
    };
    if installation.restart_required {
        text += "\nPython has already imported another version of one of these. To use the new \
                 one, call run_code with restart: true, which clears the variables.";
    }
    ToolResponse::new(text)
}
