//! The builder: a long-lived helper that forks once for each jail.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::process::{WaitOptions, geteuid, getpid};
use rustix::thread;

use crate::backend::InitPlan;
use crate::cgroup::remove_cgroup_tree;
use crate::error::{Context, Error, Result};
use crate::protocol::{report_failure, report_ready};
use crate::socket;
use crate::sys::{self, SingleThreaded};

/// Runs as the server's user, with all capabilities in `user_namespace`.
pub(super) fn run(
    single_threaded: SingleThreaded,
    server: BorrowedFd<'_>,
    user_namespace: Option<OwnedFd>,
    cgroup_paths: &[PathBuf],
) -> Result<()> {
    if let Some(user_namespace) = user_namespace {
        if geteuid().is_root() {
            thread::set_thread_groups(&[]).context("clear the supplementary groups")?;
        }
        thread::move_into_link_name_space(user_namespace.as_fd(), None)
            .context("enter the user namespace")
            .map_err(Error::with_namespace_hint)?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::process::set_child_subreaper(Some(getpid())).context("become a subreaper")?;
    sys::reset_signals();
    sys::set_automatic_reaping(true);
    report_ready(server, &[])?;

    while let Ok(Some((plan, mut descriptors))) = socket::receive::<InitPlan>(server) {
        let Some(init_socket) = descriptors.pop() else {
            continue;
        };
        let fork_result = single_threaded.fork(|| {
            sys::set_automatic_reaping(false);
            // Replace stdin with `/dev/null`, so that no init holds the builder's socket.
            let result = rustix::stdio::dup2_stdin(std::io::stdout())
                .context("close the builder's socket")
                .and_then(|()| plan.run(single_threaded, init_socket.as_fd()));
            report_failure(&init_socket, result);
        });
        report_failure(
            &init_socket,
            fork_result.map(drop).context("fork the builder"),
        );
    }

    // With SIGCHLD ignored, `wait` blocks until the last init has exited.
    let _ = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()));
    for path in cgroup_paths {
        let _ = remove_cgroup_tree(path);
    }
    Ok(())
}
