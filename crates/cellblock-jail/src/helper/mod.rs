//! The entry point of the helper processes. A helper is the server's own binary, started with
//! `argv[0]` set to `HELPER_NAME`, an empty environment, and its socket to the server as stdin.

mod builder;

use std::os::fd::BorrowedFd;

use rustix::thread::UnshareFlags;

use crate::backend::InitPlan;
use crate::error::{Context, Error, Result};
use crate::protocol::{HELPER_NAME, HelperRole, report_failure, report_ready};
use crate::socket;
use crate::sys::{self, SingleThreaded};

/// Must be the first call in `main`. Does not return in a process that was started as a helper.
pub fn run_helper_if_requested() {
    if std::env::args_os()
        .next()
        .is_none_or(|name| name != HELPER_NAME)
    {
        return;
    }
    let single_threaded = SingleThreaded::at_start_of_main();
    let _ = rustix::thread::set_name(c"cellblock-jail");
    // Leave the server's session: SIGINT from its terminal must not kill a helper before cleanup.
    let _ = sys::start_session();
    let server = rustix::stdio::stdin();
    report_failure(server, run_role(single_threaded, server));
    sys::exit(0)
}

fn run_role(single_threaded: SingleThreaded, server: BorrowedFd<'_>) -> Result<()> {
    let close_result = sys::close_inherited_descriptors(single_threaded)
        .context("close inherited descriptors")
        .map_err(Error::with_namespace_hint);
    let message = socket::receive::<HelperRole<InitPlan>>(server);
    let Some((role, mut descriptors)) = message.context("receive the helper's role")? else {
        return Ok(());
    };
    match role {
        // A guest kernel may lack `close_range`, and its init inherits only stdio.
        HelperRole::GuestInit(plan) => plan.run(single_threaded, server),
        HelperRole::UserNamespace => {
            close_result?;
            hold_user_namespace(single_threaded, server)
        }
        HelperRole::Builder { cgroup_paths } => {
            close_result?;
            builder::run(single_threaded, server, descriptors.pop(), &cgroup_paths)
        }
    }
}

/// Creates a user namespace, and stays in it until the server closes the socket.
fn hold_user_namespace(single_threaded: SingleThreaded, server: BorrowedFd<'_>) -> Result<()> {
    single_threaded
        .unshare(UnshareFlags::NEWUSER)
        .context("create a user namespace")
        .map_err(Error::with_namespace_hint)?;
    report_ready(server, &[])?;
    socket::receive::<()>(server)
        .map(drop)
        .context("wait for the server")
}
