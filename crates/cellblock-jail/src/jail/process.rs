//! The server's handle to one process of a jail.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::state::JailState;
use crate::channel::ExitWatch;
use crate::exit::Exit;
use crate::protocol::Request;

/// Dropping it leaves the process running.
#[derive(Clone)]
pub struct Process {
    jail: Arc<JailState>,
    pid: u32,
    exit_watch: Arc<ExitWatch>,
}

impl Process {
    pub(super) fn new(jail: &Arc<JailState>, pid: u32, exit_watch: ExitWatch) -> Self {
        Self {
            jail: Arc::clone(jail),
            pid,
            exit_watch: Arc::new(exit_watch),
        }
    }

    /// The PID in the jail's PID namespace.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Cancel-safe, and may be called repeatedly. After an OOM kill, `Usage::oom_kills` is up to
    /// date when this returns.
    ///
    /// Before Linux 6.15, the status of a watched process is lost if its parent reaps it first. It
    /// is then reported as SIGKILL.
    pub async fn wait(&self) -> Exit {
        let exit = self.exit_watch.wait().await;
        if exit == Exit::KILLED {
            // The template's init reports a fork's exit, possibly before the jail's init reports
            // the OOM kill.
            self.jail.refresh_usage().await;
        }
        exit
    }

    pub fn signal(&self, signal: i32) {
        if !self.exit_watch.has_exited() {
            self.jail.handles.init.notify(Request::Signal {
                pid: self.pid,
                signal,
                to_group: false,
            });
        }
    }

    /// Signals the process's group or, after its exit, the group whose ID is its PID.
    pub fn signal_group(&self, signal: i32) {
        self.jail.handles.init.notify(Request::Signal {
            pid: self.pid,
            signal,
            to_group: true,
        });
    }

    /// Kills the process's descendants and session members that started after `started`. Processes
    /// that have a [`Process`] handle are excluded.
    ///
    /// Process start times have a resolution of 10 ms. Take `started` from [`crate::Jail::snapshot_pids`],
    /// or a process that started just before it may also be killed.
    pub fn kill_descendants_since(&self, started: Instant) {
        let excluded_pids = self.jail.list_pids_before(started);
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let started_after = since_boot.saturating_sub(started.elapsed());
        self.jail.handles.init.notify(Request::KillDescendants {
            pid: self.pid,
            started_after,
            excluded_pids,
        });
    }

    /// The bytes that the process's exit would free. Takes a few milliseconds per mapped gigabyte.
    pub fn private_memory(&self) -> Option<u64> {
        let table = self
            .jail
            .process_table()
            .filter(|_| !self.exit_watch.has_exited())?;
        Some(
            table
                .read_memory(&table.read_status(self.pid)?)?
                .private_bytes,
        )
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Process")
            .field("pid", &self.pid)
            .finish_non_exhaustive()
    }
}
