//! The interface through which a backend adapts init.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::process::Pid;

use crate::config::Policy;
use crate::confinement::{ResourceLimit, build_host_rlimits};
use crate::error::{Error, Result};
use crate::procfs::{ProcessStatus, ProcessTable};
use crate::sys::SingleThreaded;

/// Reads the memory usage of the whole jail, in bytes.
pub(crate) type MemoryCounter = fn(&ProcessTable) -> u64;

/// The defaults are for an init that is PID 1 of a PID namespace on the host kernel.
pub(crate) trait InitHooks {
    /// Whether `SCM_RIGHTS` works from init to the server. If not, the server gets no descriptor
    /// of the jail's `/proc`, and init sends `Event::PidsChanged` instead.
    fn can_send_descriptors(&self) -> bool {
        true
    }

    /// Whether `/dev/shm` belongs to this jail, so that init may delete its contents.
    fn has_private_dev_shm(&self) -> bool {
        true
    }

    /// Whether init has a PID namespace of its own and may write its `ns_last_pid`.
    fn can_set_next_pid(&self) -> bool {
        false
    }

    /// Runs in each child of init, after it has joined the cgroups and before it is confined.
    fn prepare_child(&self, _single_threaded: SingleThreaded) -> Result<()> {
        Ok(())
    }

    /// The rlimits to set on running processes when `policy.limits` changes.
    fn build_rlimits(&self, policy: &Policy) -> Vec<ResourceLimit> {
        build_host_rlimits(policy)
    }

    /// Whether `process` may have started after `host_boot_time` on the host's `CLOCK_BOOTTIME`.
    fn has_started_after(&self, process: &ProcessStatus, host_boot_time: Duration) -> bool {
        let tick = Duration::from_secs(1) / rustix::param::clock_ticks_per_second() as u32;
        process.start_time + tick > host_boot_time
    }

    /// `None` makes the watchdog sum the memory of the individual processes.
    fn memory_counter(&self) -> Option<MemoryCounter> {
        None
    }

    /// Forks a process that forwards the connections of `listener` through the socket `server`.
    fn fork_bridge(
        &self,
        _single_threaded: SingleThreaded,
        _listener: OwnedFd,
        _server: OwnedFd,
    ) -> Result<Pid> {
        Err(Error::Unsupported(
            "a network bridge on the host kernel".into(),
        ))
    }

    /// Runs just before init exits. The kernel kills a PID namespace when its PID 1 exits.
    fn terminate_processes(&self, _table: &ProcessTable) {}
}
