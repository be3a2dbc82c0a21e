//! `cellblock prepare`, and the same step in the commands that run without a server.

use std::fs;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use cellblock_manager::Result;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::timeout;

use crate::options::HostFlags;
use crate::stop::Stop;

/// A cancelled build has `CANCEL_ATTEMPTS * CANCEL_INTERVAL` to remove its partial output.
const CANCEL_ATTEMPTS: usize = 15;
const CANCEL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(
    after_help = "Prints the environment's directory. Run it as the user, and with the settings, that the server will have."
)]
pub(crate) struct Arguments {
    #[command(flatten)]
    host: HostFlags,
}

pub(crate) async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let (config, stop) = (arguments.host.resolve()?.manager, Stop::from_signals()?);
    if let Some(environment) = wait_unless_stopped(config.prepare_environment(), &stop).await? {
        println!("{}", environment.virtualenv.display());
    }
    Ok(stop.exit_code().unwrap_or_default())
}

/// Awaits the environment's `build`. If a stop is requested first, sends SIGTERM to the build's
/// subprocesses and returns `None`.
pub(crate) async fn wait_unless_stopped<T>(
    build: impl Future<Output = Result<T>>,
    stop: &Stop,
) -> Result<Option<T>> {
    let mut build = pin!(build);
    tokio::select! {
        built = &mut build => return built.map(Some),
        () = stop.wait_for_request() => {}
    }
    for _ in 0..CANCEL_ATTEMPTS {
        terminate_children();
        if timeout(CANCEL_INTERVAL, &mut build).await.is_ok() {
            break;
        }
    }
    Ok(None)
}

/// Precondition: the manager has not started, so every child process belongs to the build.
fn terminate_children() {
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten();
    for thread in threads.flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        let children = children.split_whitespace();
        for child in children.filter_map(|child| Pid::from_raw(child.parse().ok()?)) {
            let _ = kill_process(child, Signal::TERM);
        }
    }
}
