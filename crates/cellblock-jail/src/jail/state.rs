//! The state that a [`super::Jail`] shares with its [`super::Process`] handles and its cleanup
//! task.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::backend::{Backend, JailHandles};
use crate::cgroup::{CgroupGuard, CgroupSet};
use crate::config::{Paths, Policy, Usage};
use crate::confinement::Confinement;
use crate::error::{Error, Result};
use crate::procfs::ProcessTable;
use crate::protocol::Request;
use crate::task::run_blocking;

pub(super) struct JailState {
    pub backend: Arc<dyn Backend>,
    pub handles: JailHandles,
    pub uses_current_environment: bool,
    pub meets_min_monotonic_time: bool,
    pub paths: Paths,
    pub storage: Arc<OwnedFd>,
    pub policy: Mutex<Policy>,
    pub seccomp_filter: Vec<u64>,
    /// The time of the last `Jail::snapshot_pids`, and the PIDs that existed then.
    pub pid_snapshot: Mutex<Option<(Instant, Vec<u32>)>>,
    /// Set just before the cgroups are removed.
    pub final_usage: Mutex<Option<Usage>>,
    pub terminated: watch::Sender<bool>,
}

impl JailState {
    /// Waits until init disconnects or the jailer shuts down, then removes the cgroups.
    /// `Jailer::shutdown` waits for `shutdown` to be dropped.
    pub(super) async fn clean_up_after_exit(
        self: Arc<Self>,
        host_init_pidfd: AsyncFd<OwnedFd>,
        cgroup_guard: CgroupGuard,
        mut shutdown: watch::Receiver<bool>,
    ) {
        tokio::select! {
            () = self.handles.init.wait_until_closed() => {}
            _ = shutdown.wait_for(|requested| *requested) => self.handles.init.close(),
        }
        self.handles.host_init.close();
        // The host init exits after all other processes of the jail.
        let _ = host_init_pidfd.readable().await;
        let state = Arc::clone(&self);
        run_blocking(move || {
            let usage = state.read_usage(CgroupSet::read_usage).unwrap_or_default();
            *state.final_usage.lock() = Some(Usage {
                memory_bytes: 0,
                processes: 0,
                ..usage
            });
            drop(cgroup_guard);
        })
        .await;
        self.terminated.send_replace(true);
    }

    pub(super) fn process_table(&self) -> Option<&ProcessTable> {
        self.backend.process_table(&self.handles)
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.final_usage
            .lock()
            .map_or(Ok(()), |_| Err(Error::JailTerminated))
    }

    /// Returns the confinement of a new process, and the cgroup files through which it joins.
    pub(super) fn prepare_process(&self) -> Result<(Confinement, Vec<OwnedFd>)> {
        let procs_files = self.backend.open_procs_files(&self.handles);
        // Checked second, so that `Error::JailTerminated` takes precedence over ENOENT from a removed
        // cgroup.
        self.check_running()?;
        let filter = self.seccomp_filter.clone();
        Ok((
            self.backend.build_confinement(&self.policy.lock(), filter),
            procs_files?,
        ))
    }

    /// Starts from the polled usage, in which `read_cgroups` overwrites the fields that it reads.
    pub(super) fn read_usage(
        &self,
        read_cgroups: fn(&CgroupSet, &mut Usage) -> Result<()>,
    ) -> Result<Usage> {
        let mut host_usage = self.handles.host_init.polled_usage();
        let result = read_cgroups(&self.handles.cgroups, &mut host_usage);
        let usage = self.backend.compute_usage(&self.handles, host_usage);
        self.final_usage.lock().map_or(result.map(|()| usage), Ok)
    }

    pub(super) async fn refresh_usage(&self) {
        if self.policy.lock().needs_polling {
            let _ = self.handles.init.call(Request::MeasureUsage).await;
        }
    }

    /// Returns the PIDs that are known to have existed at or before `instant`.
    pub(super) fn list_pids_before(&self, instant: Instant) -> Vec<u32> {
        match &*self.pid_snapshot.lock() {
            Some((snapshot_time, pids)) if *snapshot_time <= instant => pids.clone(),
            _ => Vec::new(),
        }
    }
}
