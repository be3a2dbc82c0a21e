//! The guest init, which is PID 1 of a gVisor sandbox.
//!
//! gVisor presents the jail user's files as owned by UID 0, and does not protect PID 1 from
//! signals. Init therefore switches to a UID of its own. Each program runs as the sandbox's UID 0
//! without capabilities, in a user namespace that maps that UID to `USER_ID`.

use std::fs;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::process::{DumpableBehavior, Pid, Uid, set_dumpable_behavior};
use rustix::thread::{self, UnshareFlags};

use super::bridge;
use crate::config::Policy;
use crate::confinement::{ResourceLimit, build_adjustable_rlimits};
use crate::error::{Context, Result};
use crate::init::{self, InitHooks, InitOptions, MemoryCounter};
use crate::privileges::{change_user, clear_bounding_set, write_id_maps};
use crate::procfs::{ProcessStatus, ProcessTable, parse_field};
use crate::sys::SingleThreaded;

const INIT_USER_ID: u32 = 1;

pub(crate) fn run_init(
    single_threaded: SingleThreaded,
    server: BorrowedFd<'_>,
    policy: Policy,
) -> Result<()> {
    // gVisor's `/dev` is owned by UID 0, so programs could write to it outside the disk quota.
    std::os::unix::fs::chown("/dev", Some(INIT_USER_ID), Some(INIT_USER_ID))
        .context("change the owner of /dev")?;
    change_user(INIT_USER_ID).context("switch to the guest init's user")?;
    init::run(
        single_threaded,
        server,
        &GuestHooks,
        InitOptions::with_policy(policy),
    )
}

/// Init has another UID, so `RLIMIT_NPROC` does not count it. The hard limits are unlimited,
/// because a sandbox does not inherit the server's.
pub(super) fn build_guest_rlimits(policy: &Policy) -> Vec<ResourceLimit> {
    let rlimits = build_adjustable_rlimits(policy, 0);
    rlimits
        .into_iter()
        .map(ResourceLimit::without_hard_limit)
        .collect()
}

struct GuestHooks;

impl InitHooks for GuestHooks {
    fn can_send_descriptors(&self) -> bool {
        false
    }

    fn prepare_child(&self, single_threaded: SingleThreaded) -> Result<()> {
        let enter_user_namespace = || {
            change_user(Uid::ROOT.as_raw())?;
            single_threaded.unshare(UnshareFlags::NEWUSER)?;
            set_dumpable_behavior(DumpableBehavior::Dumpable)?;
            // Older gVisor releases have no `setgroups` file and do not require the write.
            let _ = fs::write("/proc/self/setgroups", "deny");
            write_id_maps(Uid::ROOT.as_raw())?;
            clear_bounding_set()?;
            std::io::Result::Ok(thread::set_no_new_privs(true)?)
        };
        enter_user_namespace().context("switch to the sandbox user")
    }

    fn build_rlimits(&self, policy: &Policy) -> Vec<ResourceLimit> {
        build_guest_rlimits(policy)
    }

    /// The guest's boot clock is unrelated to the host's, so only `excluded_pids` is applied.
    fn has_started_after(&self, _process: &ProcessStatus, _host_boot_time: Duration) -> bool {
        true
    }

    fn memory_counter(&self) -> Option<MemoryCounter> {
        Some(read_sandbox_memory_bytes)
    }

    fn fork_bridge(
        &self,
        single_threaded: SingleThreaded,
        listener: OwnedFd,
        server: OwnedFd,
    ) -> Result<Pid> {
        single_threaded
            .fork(|| drop(bridge::serve_guest_side(listener, server)))
            .context("fork a bridge process")
    }
}

/// In gVisor, `AnonPages` is the total for the sandbox and includes its tmpfs files.
fn read_sandbox_memory_bytes(table: &ProcessTable) -> u64 {
    let meminfo = table.read_file("meminfo");
    meminfo
        .and_then(|text| parse_field(&text, "AnonPages:"))
        .unwrap_or(0)
        * 1024
}
