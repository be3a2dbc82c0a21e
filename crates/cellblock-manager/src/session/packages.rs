//! Installs packages into a session's virtualenv, by running uv in the jail against the relay.

use std::sync::Arc;
use std::time::Duration;

use cellblock_jail::{Command, Exit};
use cellblock_kernel::output::{Collector, Event, EventLog, Follower, Output, StreamName};
use cellblock_model::settings::{Limits, Seconds, check_timeout};
use cellblock_model::tasks::run_detached;
use cellblock_model::{AuditEvent, ErrorKind, IoContext, Result};
use rustix::process::Signal;
use serde::Serialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::{ActivityGuard, Session, wake_session};
use crate::access::Caller;
use crate::command::RedactingDecoder;
use crate::runtime::{LiveJail, open_output_pipe};

const MAX_PACKAGE_COUNT: usize = 256;
const MAX_REQUIREMENT_BYTES: usize = 1024;
const MAX_LOG_BYTES: usize = 256 << 10;
const ROLL_BACK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum InstallStatus {
    Ok,
    Error,
    Timeout,
}

#[derive(Serialize, ToSchema)]
pub struct InstalledPackage {
    pub name: String,
    pub version: String,
}

#[derive(Serialize, ToSchema)]
pub struct Installation {
    pub status: InstallStatus,
    /// What was added or changed, dependencies included.
    pub installed: Vec<InstalledPackage>,
    /// True until a restart, once a package that the kernel has imported has been replaced.
    pub restart_required: bool,
    pub log: String,
}

/// Returns a reader of the installer's output, and a future of the result that may be dropped.
pub(crate) fn queue_install(
    session: Arc<Session>,
    caller: Caller,
    activity: ActivityGuard,
    packages: Vec<String>,
    timeout_s: Option<Seconds>,
) -> Result<(
    Follower<Event>,
    impl Future<Output = Result<Installation>> + use<>,
)> {
    check_requirements(&packages)?;
    let config = &session.services.config;
    let timeout_s = timeout_s.unwrap_or(config.packages.timeout_s);
    check_timeout("timeout_s", timeout_s, config.ceilings.timeout_s)?;
    if !config.packages.enabled || !session.get_settings().package_relay {
        return Err(
            ErrorKind::Forbidden.with_message("installing packages is turned off for this session")
        );
    }
    let supervisor = session.kernels.get(None)?;
    supervisor.check_capacity()?;
    let (acquiring, progress) = (supervisor.acquire(), Arc::new(EventLog::new(MAX_LOG_BYTES)));
    let follower = progress.follow(None);
    let installing = run_detached(async move {
        let _activity = activity;
        let installed = async {
            let mut kernel = acquiring.await?;
            let mut installation =
                install_or_roll_back(&session, &packages, timeout_s, &progress).await?;
            if kernel.is_running() {
                let replaced = kernel.list_replaced_packages().await;
                installation.restart_required = replaced.is_ok_and(|replaced| !replaced.is_empty());
            }
            session.log.publish_event(
                AuditEvent::PackagesInstalled,
                Some(&caller),
                json!({"status": installation.status, "installed": installation.installed}),
            );
            Ok(installation)
        };
        let installed = installed.await;
        progress.close();
        installed
    });
    Ok((follower, installing))
}

/// The installer's output, which is both collected for the result and streamed.
struct InstallLog<'a> {
    collector: Collector,
    progress: &'a EventLog<Event>,
}

impl InstallLog<'_> {
    fn push(&mut self, text: String) {
        let name = StreamName::Stdout;
        if let Some(event) = self.collector.push(Output::Stream { name, text }) {
            self.progress.push(event);
        }
    }
}

async fn install_or_roll_back(
    session: &Session,
    packages: &[String],
    timeout_s: Seconds,
    progress: &EventLog<Event>,
) -> Result<Installation> {
    let live = wake_session(session).await?;
    let collector = Collector::new(MAX_LOG_BYTES);
    let mut log = InstallLog {
        collector,
        progress,
    };
    let exit = run_installer(
        session,
        &live,
        "install",
        packages,
        timeout_s.duration(),
        &mut log,
    );
    let status = match exit.await? {
        Some(Exit::Code(0)) => InstallStatus::Ok,
        Some(Exit::Code(_)) => InstallStatus::Error,
        Some(signal) => {
            let Limits {
                memory_mb, disk_mb, ..
            } = session.get_settings().limits;
            log.push(format!(
                    "The install ended with {signal}; limits.memory_mb is {memory_mb} and limits.disk_mb is {disk_mb}.\n"
                ));
            InstallStatus::Error
        }
        None => {
            log.push(format!(
                "The install ran for more than its timeout of {timeout_s} s.\n"
            ));
            InstallStatus::Timeout
        }
    };
    if status != InstallStatus::Ok {
        let exit = run_installer(
            session,
            &live,
            "roll-back",
            &[],
            ROLL_BACK_TIMEOUT,
            &mut log,
        );
        let outcome = match exit.await? {
            Some(Exit::Code(0)) => "The session's packages are as they were.\n",
            _ => "The earlier packages could not all be put back.\n",
        };
        log.push(outcome.into());
    }
    let log = log.collector.finish().stdout();
    Ok(Installation {
        status,
        installed: match status {
            InstallStatus::Ok => parse_installed_packages(&log),
            _ => Vec::new(),
        },
        restart_required: false,
        log,
    })
}

/// Runs one step of `cellblock_kernel.installer`. Returns `None` if it exceeded `time_limit`.
async fn run_installer(
    session: &Session,
    live: &LiveJail,
    step: &str,
    packages: &[String],
    time_limit: Duration,
    log: &mut InstallLog<'_>,
) -> Result<Option<Exit>> {
    let (mut reader, stdio) = open_output_pipe().context("create the installer's pipe")?;
    let paths = live.jail.paths();
    let python = paths.venv.join("bin/python").display().to_string();
    let argv = [&python, "-Pm", "cellblock_kernel.installer", step].map(String::from);
    let command = Command {
        argv: [&argv, packages].concat(),
        env: live.build_full_env(&session.get_settings()),
        cwd: paths.home.clone(),
        stdio,
        terminal: false,
    };
    let process = live.jail.spawn(command).await?;

    let mut decoder = RedactingDecoder::new(session.state.to_settings_source());
    let reading = async {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            log.push(decoder.decode(&buffer[..length]));
        }
    };
    let waiting = async {
        let exit = process.wait().await;
        // Its remaining children would keep the pipe open.
        process.signal_group(Signal::KILL.as_raw());
        exit
    };
    let exit = timeout(time_limit, async { tokio::join!(reading, waiting).1 }).await;
    process.signal_group(Signal::KILL.as_raw());
    log.push(decoder.finish());
    Ok(exit.ok())
}

fn check_requirements(packages: &[String]) -> Result<()> {
    let invalid = |message: String| Err(ErrorKind::Invalid.with_message(message));
    if !(1..=MAX_PACKAGE_COUNT).contains(&packages.len()) {
        return invalid(format!(
            "packages must list 1 to {MAX_PACKAGE_COUNT} requirements"
        ));
    }
    for package in packages {
        if package.trim_start().starts_with('-') {
            return invalid(format!(
                "packages: {package:.100} starts with -, and options are not taken here"
            ));
        }
        if package.trim().is_empty()
            || package.len() > MAX_REQUIREMENT_BYTES
            || package.contains(char::is_control)
        {
            return invalid(format!(
                "packages: {:?} is not a requirement",
                format!("{package:.100}")
            ));
        }
    }
    Ok(())
}

/// uv ends with a line ` + name==version` for each package that it installed.
fn parse_installed_packages(log: &str) -> Vec<InstalledPackage> {
    let parse = |line: &str| {
        let (name, version) = line
            .strip_prefix(" + ")
            .or(line.strip_prefix(" ~ "))?
            .split_once("==")?;
        Some(InstalledPackage {
            name: name.into(),
            version: version.split_whitespace().next()?.into(),
        })
    };
    log.lines().filter_map(parse).collect()
}
