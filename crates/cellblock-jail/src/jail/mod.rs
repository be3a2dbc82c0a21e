//! The server's handle to one jail.

mod process;
mod state;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::process::Process;
use self::state::JailState;
use crate::backend::{Backend, JailHandles, JailPlan};
use crate::cgroup::{CgroupGuard, CgroupSet};
use crate::channel::Channel;
use crate::config::{Command, LimitEvents, Limits, Paths, ResumeSpec, Stdio, Usage};
use crate::error::{Context, Error, Result};
use crate::launcher::StartedInit;
use crate::procfs::ProcessTable;
use crate::protocol::Request;
use crate::sys;
use crate::task::run_blocking;
use crate::template::Template;

/// Keeps `Request::KillDescendants` within the maximum request size.
const MAX_SNAPSHOT_PIDS: usize = 16 * 1024;
/// PID 1 is init, and the upper bound is Linux's `PID_MAX_LIMIT`.
const SELECTABLE_PIDS: RangeInclusive<u32> = 2..=1 << 22;

/// Dropping it terminates the jail in the background.
pub struct Jail(Arc<JailState>);

impl Jail {
    pub(crate) async fn start(
        backend: Arc<dyn Backend>,
        plan: JailPlan,
        resume: &ResumeSpec,
        started_init: StartedInit,
        storage: OwnedFd,
        cgroup_guard: CgroupGuard,
        shutdown: watch::Receiver<bool>,
    ) -> Result<Self> {
        let pidfd =
            sys::register_with_tokio(started_init.pidfd).context("watch the jail's init")?;
        let host_init = Channel::new(started_init.socket);
        let cgroups = cgroup_guard.cgroups().clone();
        let guest_init = backend
            .start_guest_init(&plan, &host_init, &cgroups)
            .await?;
        let handles = JailHandles {
            init: guest_init.unwrap_or_else(|| Arc::clone(&host_init)),
            host_init,
            host_processes: ProcessTable::new(started_init.proc_directory, started_init.pid),
            cgroups,
        };
        let meets_min_monotonic_time = backend
            .meets_min_monotonic_time(&handles, resume.min_monotonic_time)
            .await;
        let state = Arc::new(JailState {
            backend,
            handles,
            uses_current_environment: resume.environment.is_none(),
            meets_min_monotonic_time,
            paths: plan.paths,
            storage: Arc::new(storage),
            policy: Mutex::new(plan.policy),
            seccomp_filter: plan.seccomp_filter,
            pid_snapshot: Mutex::default(),
            final_usage: Mutex::default(),
            terminated: watch::Sender::new(false),
        });
        tokio::spawn(Arc::clone(&state).clean_up_after_exit(pidfd, cgroup_guard, shutdown));
        Ok(Self(state))
    }

    fn init(&self) -> &Arc<Channel> {
        &self.0.handles.init
    }

    pub fn paths(&self) -> &Paths {
        &self.0.paths
    }

    /// The directory or tmpfs that contains `home`, `tmp`, `run` and `venv`.
    pub fn storage(&self) -> &Arc<OwnedFd> {
        &self.0.storage
    }

    /// Whether the base virtualenv and the interpreter are those of the jailer and its templates.
    /// If not, a fork of a template would import modules from two environments.
    pub fn uses_current_environment(&self) -> bool {
        self.0.uses_current_environment
    }

    /// Whether the jail's clocks are at least [`ResumeSpec::min_monotonic_time`].
    pub fn meets_min_monotonic_time(&self) -> bool {
        self.0.meets_min_monotonic_time
    }

    /// Whether the jail has its own network namespace, so that [`Self::listen`] can use a fixed
    /// port without a conflict with another jail or the host.
    pub fn has_private_network(&self) -> bool {
        self.0.backend.is_isolated()
    }

    /// Makes `pid` the ID of the jail's next process or thread. If that ID is in use, Linux assigns
    /// the next free one. `pid` may be untrusted: a value below 2 or above `pid_max` is an error.
    ///
    /// Returns the previous value, with which the caller can restore the sequence. Returns `None`,
    /// and changes nothing, if the backend or the host's Linux cannot select PIDs.
    pub async fn set_next_pid(&self, pid: u32) -> Result<Option<u32>> {
        if !SELECTABLE_PIDS.contains(&pid) {
            let (min, max) = SELECTABLE_PIDS.into_inner();
            return Err(Error::failed(
                format!("set the next PID to {pid}"),
                format!("expected a PID from {min} to {max}"),
            ));
        }
        let (previous, _) = self.init().call(Request::SetNextPid(pid)).await?;
        Ok((previous != 0).then_some(previous))
    }

    /// Runs `command` as the leader of a new session. Succeeds even at the process limit.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        self.0.backend.check_command(&command)?;
        let (confinement, procs_files) = self.0.prepare_process()?;
        let (pid, exit) = self
            .init()
            .spawn(command, None, confinement, &procs_files)
            .await?;
        Ok(Process::new(&self.0, pid, exit))
    }

    /// Forks `template` into this jail. In the new process, `serve_forks()` returns.
    pub async fn fork(&self, template: &Template, stdio: Stdio) -> Result<Process> {
        let (confinement, procs_files) = self.0.prepare_process()?;
        let inherited_bytes = template.anonymous_bytes().await?;
        let (_, namespaces) = self
            .init()
            .call(Request::OpenNamespaces { inherited_bytes })
            .await?;
        let cwd = &self.0.paths.home;
        let (pid, exit) = template
            .fork(&stdio, &namespaces, &procs_files, &confinement, cwd)
            .await?;
        Ok(Process::new(&self.0, pid, exit))
    }

    /// Returns a handle to the process with `pid` in the jail's PID namespace. `pid` may be
    /// untrusted: any other value than a PID of the jail gives `Error::NoSuchProcess`.
    pub async fn watch_process(&self, pid: u32) -> Result<Process> {
        let (pid, exit) = self
            .init()
            .call_and_watch(Request::Watch { pid }, &[])
            .await?;
        Ok(Process::new(&self.0, pid, exit))
    }

    /// Returns the current time for [`Process::kill_descendants_since`], and records the existing
    /// PIDs so that that call excludes them. Under gVisor it records only the PIDs reported by the
    /// last poll, [`Self::watch_process`] or [`Self::measure_usage`].
    pub fn snapshot_pids(&self) -> Instant {
        let table = self.0.process_table();
        let mut pids = table.map_or_else(|| self.init().reported_pids(), ProcessTable::list_pids);
        pids.truncate(MAX_SNAPSHOT_PIDS);
        let now = Instant::now();
        *self.0.pid_snapshot.lock() = Some((now, pids));
        now
    }

    /// Kills the processes that were reparented to init, such as daemons, and their descendants.
    /// Processes that have a [`Process`] handle are excluded.
    pub fn kill_orphans(&self) {
        self.init().notify(Request::KillOrphans);
    }

    /// Deletes the files in `/dev/shm`, whose memory is not freed by killing processes.
    pub async fn clear_shared_memory(&self) -> Result<()> {
        self.init().call(Request::ClearSharedMemory).await.map(drop)
    }

    /// Listens on the jail's loopback interface.
    pub async fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        let JailState {
            backend, handles, ..
        } = &*self.0;
        let (_, mut descriptors) = handles.host_init.call(Request::Listen(address)).await?;
        let socket = descriptors.pop().ok_or(rustix::io::Errno::MFILE.into());
        let listener = socket
            .and_then(|socket| TcpListener::from_std(socket.into()))
            .context("receive a listening socket")?;
        let bound_address = listener
            .local_addr()
            .context("read the listener's address")?;
        backend.expose_listener(handles, bound_address).await?;
        Ok(listener)
    }

    /// Applies `limits` to new and running processes. A memory limit below the current usage fails
    /// with EBUSY under cgroups, and kills the largest process under polling.
    pub async fn set_limits(&self, limits: Limits) -> Result<()> {
        if self.0.policy.lock().limits == limits {
            return Ok(());
        }
        self.0.check_running()?;
        let host_limits = self.0.backend.compute_host_limits(limits);
        let state = Arc::clone(&self.0);
        run_blocking(move || state.handles.cgroups.set_limits(&host_limits)).await?;
        self.0
            .backend
            .send_host_limits(&self.0.handles, host_limits)
            .await?;
        self.0.policy.lock().limits = limits;
        self.init().call(Request::SetLimits(limits)).await.map(drop)
    }

    /// Polled fields are up to one second old. A terminated jail returns its final usage.
    pub fn usage(&self) -> Result<Usage> {
        self.0.read_usage(CgroupSet::read_usage)
    }

    /// Reads only [`Usage::memory_bytes`], which is faster than [`Self::usage`]. 0 on failure.
    pub fn memory_bytes(&self) -> u64 {
        let usage = self.0.read_usage(CgroupSet::read_memory_usage);
        usage.map_or(0, |usage| usage.memory_bytes)
    }

    /// Reads only the limit event counters, which is faster than [`Self::usage`].
    pub fn read_limit_events(&self) -> Result<LimitEvents> {
        let usage = self.0.read_usage(CgroupSet::read_limit_events)?;
        Ok(LimitEvents {
            oom_kills: usage.oom_kills,
            failed_forks: usage.failed_forks,
        })
    }

    /// Calls [`Self::refresh_usage`], then [`Self::usage`].
    pub async fn measure_usage(&self) -> Result<Usage> {
        self.refresh_usage().await;
        self.usage()
    }

    /// Updates the polled fields of [`Usage`].
    pub async fn refresh_usage(&self) {
        self.0.refresh_usage().await;
    }

    /// The disk usage of unlinked files that the jail's processes still have open or mapped.
    pub async fn unlinked_bytes(&self) -> u64 {
        let state = Arc::clone(&self.0);
        run_blocking(move || {
            let processes = &state.handles.host_processes;
            rustix::fs::fstat(&state.storage).map_or(0, |stat| {
                processes.sum_unlinked_bytes(stat.st_dev, &state.paths.venv)
            })
        })
        .await
    }

    /// Resolves when the jail has terminated, for any reason, and all its processes have exited.
    pub async fn wait_until_terminated(&self) {
        let _ = self
            .0
            .terminated
            .subscribe()
            .wait_for(|terminated| *terminated)
            .await;
    }

    /// Kills all processes of the jail and removes its cgroups. Its directory is kept.
    pub async fn destroy(&self) {
        self.init().close();
        self.wait_until_terminated().await;
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        self.init().close();
    }
}
