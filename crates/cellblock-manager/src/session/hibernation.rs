//! Saves a session's variables and destroys its jail.

use std::sync::Arc;

use cellblock_kernel::connection::Loss;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{AuditEvent, Error, ErrorKind, Result};
use serde_json::json;

use super::jail::destroy_jail;
use super::{Session, State};
use crate::access::Caller;
use crate::store::Durability;

/// What to do when a kernel's variables cannot be saved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnSaveError {
    Abort,
    /// Disk space may be freed later. Any other error would recur.
    AbortIfDiskFull,
    Continue,
}

impl OnSaveError {
    fn should_abort(self, kind: ErrorKind) -> bool {
        match self {
            Self::Abort => true,
            Self::AbortIfDiskFull => kind == ErrorKind::QuotaExceeded,
            Self::Continue => false,
        }
    }
}

#[derive(Default)]
pub(crate) struct Hibernation {
    /// The variables that the snapshot omits.
    pub(crate) skipped: Vec<Loss>,
    /// Why a kernel was stopped without a new snapshot.
    pub(crate) save_error: Option<Error>,
}

pub(crate) async fn hibernate_session(
    session: &Arc<Session>,
    caller: Option<&Caller>,
    on_save_error: OnSaveError,
) -> Result<Hibernation> {
    hibernate_session_if(session, caller, on_save_error, |_| true).await
}

/// `is_due` is evaluated again before each step, because a call may arrive during the save.
pub(super) async fn hibernate_session_if(
    session: &Arc<Session>,
    caller: Option<&Caller>,
    on_save_error: OnSaveError,
    is_due: impl Fn(&State) -> bool,
) -> Result<Hibernation> {
    let (_exclusive, mut kernels) = session.kernels.acquire_all().await?;
    let mut hibernation = Hibernation::default();
    if session.state.get_live_jail().is_none() {
        let _change_guard = session.jail.change_lock.lock().await;
        session.state.lock().clear_elapsed_deadline();
        // Calls that did not wake the session have still advanced `last_active`.
        session.record.write(session, Durability::Written)?;
        return Ok(hibernation);
    }
    let mut saved_kernels = Vec::new();
    for kernel in kernels.iter_mut().filter(|kernel| kernel.is_running()) {
        if !is_due(&session.state.lock()) {
            return Ok(Hibernation::default());
        }
        let save_error = match kernel.save_for_hibernation().await {
            Ok(skipped) => {
                hibernation.skipped.extend(skipped);
                None
            }
            Err(error) if on_save_error.should_abort(error.kind) => return Err(error),
            Err(error) => Some(error),
        };
        saved_kernels.push((kernel, save_error));
    }
    // From here, a call that needs the jail blocks, and then starts a new one.
    let change_guard = session.jail.change_lock.lock().await;
    if !is_due(&session.state.lock()) {
        return Ok(Hibernation::default());
    }
    for (kernel, save_error) in saved_kernels {
        kernel.hibernate(save_error.as_ref()).await;
        hibernation.save_error = hibernation.save_error.or(save_error);
    }
    destroy_jail(session, change_guard).await;
    session.history.evict_finished();
    let mut details = json!({"skipped": hibernation.skipped.len()});
    if let Some(error) = &hibernation.save_error {
        details["save_error"] = json!(error.message);
    }
    session
        .log
        .publish_event(AuditEvent::Hibernated, caller, details);
    let session = session.clone();
    run_blocking(move || session.record.write(&session, Durability::Synced)).await?;
    Ok(hibernation)
}
