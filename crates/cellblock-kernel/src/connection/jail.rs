//! The operations on processes and on their jail that this crate needs. Unit tests script both.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cellblock_jail::{Exit, Process};
use cellblock_model::Result;
use cellblock_workspace::Changes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::sync::watch;

pub(crate) const SIGCONT: i32 = Signal::CONT.as_raw();
pub(crate) const SIGINT: i32 = Signal::INT.as_raw();
pub(crate) const SIGKILL: i32 = Signal::KILL.as_raw();
pub(crate) const SIGSTOP: i32 = Signal::STOP.as_raw();

pub type SharedProcess = Arc<dyn KernelProcess>;

/// The frozen checkpoints of all kernels in one jail, by PID.
pub type CheckpointProcesses = Mutex<HashMap<u32, SharedProcess>>;

/// A kernel or a checkpoint. Each method has the contract of its counterpart on [`Process`].
pub trait KernelProcess: Send + Sync {
    /// Cancel-safe and repeatable.
    fn wait(&self) -> BoxFuture<'_, Exit>;
    fn signal(&self, signal: i32);
    fn signal_group(&self, signal: i32);
    fn kill_descendants_since(&self, start_time: Instant);
    /// The bytes that its exit would free. Blocks while it walks the page tables.
    fn measure_private_memory(&self) -> Option<u64>;
}

impl KernelProcess for Process {
    fn wait(&self) -> BoxFuture<'_, Exit> {
        Box::pin(Process::wait(self))
    }

    fn signal(&self, signal: i32) {
        Process::signal(self, signal);
    }

    fn signal_group(&self, signal: i32) {
        Process::signal_group(self, signal);
    }

    fn kill_descendants_since(&self, start_time: Instant) {
        Process::kill_descendants_since(self, start_time);
    }

    fn measure_private_memory(&self) -> Option<u64> {
        self.private_memory()
    }
}

/// How often the jail's limits have been enforced since it was created.
#[derive(Clone, Copy, Default)]
pub struct LimitCounters {
    pub oom_kills: u64,
    pub failed_forks: u64,
}

/// The properties of a jail on which its kernels' images depend.
pub struct JailDescription {
    /// The host's record of the jail's environment and paths. An image resumes only where it is equal.
    pub environment: serde_json::Value,
    /// Mapped files below this path last as long as the environment, so an image has no copy of them.
    pub lasting_directory: String,
    /// False if `/dev/shm` is the host's.
    pub has_private_dev_shm: bool,
}

/// The running jail of a session.
pub trait KernelJail: Send + Sync {
    /// The directory in which kernels bind their sockets, as a path inside the jail.
    fn socket_directory(&self) -> &Path;
    /// The same directory, opened from outside the jail without following a symlink.
    fn open_socket_directory(&self) -> Result<OwnedFd>;
    /// The read-only mount of the session's snapshot files, as a path inside the jail.
    fn snapshot_directory(&self) -> &Path;

    /// The UID and GID of the jail's user, if they differ from the server's.
    fn get_owner(&self) -> Option<(u32, u32)>;
    /// Gives the jail's next process or thread this id, and returns the one that it would have had.
    /// `None` if the jail cannot choose ids.
    fn set_next_pid(&self, pid: u32) -> BoxFuture<'_, Option<u32>>;
    fn describe_for_images(&self) -> JailDescription;

    /// Returns a handle to a process that a kernel has forked.
    fn watch_process(&self, pid: u32) -> BoxFuture<'_, Result<SharedProcess>>;
    fn checkpoint_processes(&self) -> &CheckpointProcesses;
    /// Returns the current time, for [`KernelProcess::kill_descendants_since`].
    fn mark_time(&self) -> Instant;
    /// Kills orphans and the descendants of `kernel`, except kernels and their checkpoints.
    fn kill_background_processes(&self, kernel: &dyn KernelProcess);

    /// The latest reading. Where limits are polled, it may be one interval old.
    fn get_memory_bytes(&self) -> u64;
    /// A fresh reading.
    fn measure_memory_bytes(&self) -> BoxFuture<'_, Option<u64>>;
    fn clear_shared_memory(&self) -> BoxFuture<'_, ()>;
    /// Raises the memory limit by `bytes` for the checkpoints of `kernel_id`.
    fn set_checkpoint_allowance<'a>(&'a self, kernel_id: &'a str, bytes: u64) -> BoxFuture<'a, ()>;

    fn get_limit_counters(&self) -> Option<LimitCounters>;
    /// Updates the counters where limits are polled.
    fn refresh_limit_counters(&self) -> BoxFuture<'_, ()>;

    /// Yields a description each time that the session writes past its disk quota.
    fn subscribe_to_quota_violations(&self) -> watch::Receiver<String>;
    /// Measures disk usage now, and describes the quota violation if there is one.
    fn check_disk_quota(&self) -> BoxFuture<'_, Option<String>>;
    /// Starts tracking the workspace. The inner future lists the changes up to its first poll.
    fn track_file_changes(&self) -> BoxFuture<'_, BoxFuture<'_, Changes>>;
}
