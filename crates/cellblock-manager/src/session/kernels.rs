//! The kernels of one session.

use std::sync::Arc;

use cellblock_kernel::MAIN_KERNEL;
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::KernelGuard;
use cellblock_kernel::supervisor::PendingNotices;
use cellblock_kernel::supervisor::SupervisorHandle;
use cellblock_model::{ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use super::kernel_host::spawn_kernel;
use super::{Session, SessionState};
use crate::store::Durability;

pub(crate) struct KernelSet {
    supervisors: Mutex<Vec<Arc<SupervisorHandle>>>,
    /// Held while all kernels are acquired. Without it, two such callers could deadlock.
    exclusive_lock: tokio::sync::Mutex<()>,
    state: SessionState,
}

impl KernelSet {
    pub(super) fn new(state: SessionState) -> Self {
        Self {
            supervisors: Mutex::default(),
            exclusive_lock: Default::default(),
            state,
        }
    }

    pub(crate) fn list(&self) -> Vec<Arc<SupervisorHandle>> {
        self.supervisors.lock().clone()
    }

    pub(super) fn count(&self) -> usize {
        self.supervisors.lock().len()
    }

    pub(crate) fn list_info(&self) -> Vec<KernelInfo> {
        self.list()
            .iter()
            .map(|supervisor| supervisor.info())
            .collect()
    }

    /// `None` selects the main kernel.
    pub(crate) fn get(&self, id: Option<&str>) -> Result<Arc<SupervisorHandle>> {
        self.state.check_exists()?;
        let id = id.unwrap_or(MAIN_KERNEL);
        let found = self
            .list()
            .into_iter()
            .find(|supervisor| supervisor.info().id == id);
        found.ok_or_else(|| {
            ErrorKind::NotFound.with_message(format!("this session has no kernel {id:.64}"))
        })
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.list().iter().any(|supervisor| supervisor.is_busy())
    }

    /// Interrupts the running cells, and cancels the queued ones.
    pub(crate) fn stop_cells(&self, reason: &str) {
        for supervisor in self.list() {
            supervisor.interrupt_all(reason);
        }
    }

    /// Acquires every kernel, after each has finished the jobs that are already queued.
    pub(super) async fn acquire_all(&self) -> Result<(MutexGuard<'_, ()>, Vec<KernelGuard>)> {
        // A guard blocks its kernel's queue, so none is kept while another kernel is still busy.
        let supervisors = self.list();
        if supervisors.len() > 1 {
            join_all(
                supervisors
                    .iter()
                    .map(|supervisor| supervisor.acquire().map(drop)),
            )
            .await;
        }
        let exclusive = self.exclusive_lock.lock().await;
        let acquiring: Vec<_> = self
            .list()
            .iter()
            .map(|supervisor| supervisor.acquire())
            .collect();
        // The only error is that the kernel has been removed in the meantime.
        let guards = join_all(acquiring).await.into_iter().flatten().collect();
        self.state.check_exists()?;
        Ok((exclusive, guards))
    }

    pub(super) fn insert(&self, supervisor: Arc<SupervisorHandle>) {
        self.supervisors.lock().push(supervisor);
    }

    fn remove(&self, supervisor: &Arc<SupervisorHandle>) {
        self.supervisors
            .lock()
            .retain(|other| !Arc::ptr_eq(other, supervisor));
    }

    pub(super) fn take_all(&self) -> Vec<Arc<SupervisorHandle>> {
        std::mem::take(&mut self.supervisors.lock())
    }
}

/// Starts another kernel and stores it in the record. This future must not be cancelled.
pub(crate) async fn add_kernel(
    session: &Arc<Session>,
    info: KernelInfo,
) -> Result<Arc<SupervisorHandle>> {
    let limit = session.services.config.capacity.kernels;
    // Without the lock, a hibernation in progress would kill the new kernel without saving it.
    let exclusive = session.kernels.exclusive_lock.lock().await;
    if session.kernels.list().len() >= limit {
        return Err(ErrorKind::AtCapacity
            .with_message(format!("the session has its limit of {limit} kernels")));
    }
    let supervisor = spawn_kernel(session, info, None, PendingNotices::default());
    drop(exclusive);
    let started = async { supervisor.acquire().await?.ensure_running().await }.await;
    let stored = (started.and(session.state.check_exists()))
        .map_err(|error| ErrorKind::Invalid.with_message(error))
        .and_then(|()| session.record.write(session, Durability::Written));
    if let Err(error) = stored {
        session.kernels.remove(&supervisor);
        shut_down_kernel(session, &supervisor).await;
        return Err(error);
    }
    Ok(supervisor)
}

/// If the record cannot be written, the kernel keeps running. This future must not be cancelled.
pub(crate) async fn remove_kernel(
    session: &Session,
    supervisor: &Arc<SupervisorHandle>,
) -> Result<()> {
    let id = supervisor.info().id;
    session.record.commit_change(
        session,
        |record| record.kernels.retain(|info| info.id != id),
        || session.kernels.remove(supervisor),
    )?;
    shut_down_kernel(session, supervisor).await;
    Ok(())
}

async fn shut_down_kernel(session: &Session, supervisor: &SupervisorHandle) {
    supervisor.close("the kernel was shut down");
    supervisor.wait_until_closed().await;
    session
        .directory
        .get_state_files(&supervisor.info().id)
        .remove_all();
}
