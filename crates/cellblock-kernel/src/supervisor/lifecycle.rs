//! The state machine of a kernel's process.
//!
//! ```text
//!            launch             terminate               take_terminated
//! Stopped ──────────▶ Running ────────────▶ Terminated ─────────────────▶ Stopped
//!    ▲       adopt       │                      │
//!    └────── stop ───────┴──────── stop ────────┘
//! ```

use std::sync::Arc;

use cellblock_jail::Exit;
use cellblock_model::Result;
use tokio::sync::watch;

use super::handle::SupervisorHandle;
use crate::checkpoint::KernelPause;
use crate::connection::{KernelConnection, KernelExit, LimitCounters, SIGKILL};
use crate::host::KernelHost;

pub(super) enum KernelState {
    /// There is no process: it has not started, is hibernated, or could not be replaced.
    Stopped,
    Running(Box<RunningKernel>),
    /// The process has exited, and its variables have yet to be recovered.
    Terminated(Box<TerminatedKernel>),
}

pub(super) struct RunningKernel {
    pub(super) connection: KernelConnection,
    pub(super) quota_violations: watch::Receiver<String>,
    /// The jail's counters when they were last reported.
    pub(super) limit_counters: LimitCounters,
    /// Set while the kernel is saved, so that its threads do nothing that its image lacks.
    pub(super) pause: Option<KernelPause>,
}

pub(super) struct TerminatedKernel {
    pub(super) exit: KernelExit,
    /// Whether the memory limit was enforced on any process of the jail since the last report.
    pub(super) hit_memory_limit: bool,
}

/// A failure that occurs while no request is running.
pub(super) enum IdleFault {
    KernelFailed,
    QuotaViolation(String),
}

pub(super) struct KernelLifecycle {
    host: Arc<dyn KernelHost>,
    handle: Arc<SupervisorHandle>,
    state: KernelState,
}

impl KernelLifecycle {
    pub(super) fn new(host: Arc<dyn KernelHost>, handle: Arc<SupervisorHandle>) -> Self {
        Self {
            host,
            handle,
            state: KernelState::Stopped,
        }
    }

    pub(super) fn state(&self) -> &KernelState {
        &self.state
    }

    pub(super) fn running(&self) -> Option<&RunningKernel> {
        match &self.state {
            KernelState::Running(running) => Some(running),
            _ => None,
        }
    }

    pub(super) fn running_mut(&mut self) -> Option<&mut RunningKernel> {
        match &mut self.state {
            KernelState::Running(running) => Some(running),
            _ => None,
        }
    }

    /// Starts a kernel that has no variables. Requires that none is running.
    pub(super) async fn launch(&mut self) -> Result<()> {
        let (info, router) = (self.handle.info(), self.handle.router.clone());
        let connection = self.host.launch_kernel(&info, router).await?;
        self.adopt(connection);
        Ok(())
    }

    /// Enters `Running` with a kernel that is already connected. Requires that none is running.
    pub(super) fn adopt(&mut self, connection: KernelConnection) {
        debug_assert!(self.running().is_none(), "a kernel is already running");
        let mut quota_violations = connection.jail.subscribe_to_quota_violations();
        quota_violations.mark_unchanged();
        self.transition(KernelState::Running(Box::new(RunningKernel {
            limit_counters: connection.jail.get_limit_counters().unwrap_or_default(),
            quota_violations,
            connection,
            pause: None,
        })));
    }

    /// Kills the kernel and enters `Terminated`. Does nothing unless it is running.
    /// `is_over_memory_limit` says that the server itself found the session over its limit.
    pub(super) async fn terminate(&mut self, is_over_memory_limit: bool) {
        let running = match self.transition(KernelState::Stopped) {
            KernelState::Running(running) => running,
            other => return self.state = other,
        };
        let jail = running.connection.jail.clone();
        let exit = running.connection.kill().await;
        let oom_kills = jail.get_limit_counters().map(|counters| counters.oom_kills);
        let hit_memory_limit =
            is_over_memory_limit || oom_kills > Some(running.limit_counters.oom_kills);
        let threshold = self.host.get_kernel_settings().memory_bytes() / 10 * 9;
        if hit_memory_limit && jail.measure_memory_bytes().await > Some(threshold) {
            // The kernel's exit freed little, so a new one would not have the memory to start.
            jail.clear_shared_memory().await;
        }
        self.transition(KernelState::Terminated(Box::new(TerminatedKernel {
            exit,
            hit_memory_limit,
        })));
    }

    /// Leaves `Terminated` for `Stopped`. Does nothing in another state.
    pub(super) fn take_terminated(&mut self) -> Option<Box<TerminatedKernel>> {
        match std::mem::replace(&mut self.state, KernelState::Stopped) {
            KernelState::Terminated(terminated) => Some(terminated),
            other => {
                self.state = other;
                None
            }
        }
    }

    /// Enters `Stopped` from any state, and kills the kernel if it is running.
    pub(super) async fn stop(&mut self) {
        if let KernelState::Running(running) = self.transition(KernelState::Stopped) {
            running.connection.kill().await;
        }
    }

    pub(super) fn unpause(&mut self) {
        if let Some(running) = self.running_mut() {
            running.pause = None;
        }
    }

    /// Never resolves unless the kernel is running. Cancel-safe.
    pub(super) async fn wait_for_idle_fault(&mut self) -> IdleFault {
        let Some(running) = self.running_mut() else {
            return std::future::pending().await;
        };
        tokio::select! {
            () = running.connection.wait_for_failure() => IdleFault::KernelFailed,
            Ok(()) = running.quota_violations.changed() => {
                IdleFault::QuotaViolation(running.quota_violations.borrow().clone())
            }
        }
    }

    /// Publishes the connection of `next` to the handle, and returns the previous state.
    fn transition(&mut self, next: KernelState) -> KernelState {
        let previous = std::mem::replace(&mut self.state, next);
        let connection = self.running().map(|running| &running.connection);
        let mut published = self.handle.published.lock();
        published.sender = connection.map(|connection| connection.sender.clone());
        if let Some(connection) = connection {
            published.kernel_info_reply = Some(connection.info.clone());
        }
        previous
    }
}

impl RunningKernel {
    pub(super) fn kill_background_processes(&self) {
        let KernelConnection { jail, process, .. } = &self.connection;
        jail.kill_background_processes(&**process);
    }
}

impl TerminatedKernel {
    pub(super) fn was_killed_for_memory(&self) -> bool {
        self.hit_memory_limit && self.exit.status == Exit::Signal(SIGKILL)
    }
}
