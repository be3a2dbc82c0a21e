//! Drains and saves the sessions when the server stops.

use std::sync::Arc;
use std::time::Duration;

use cellblock_model::{Error, ErrorKind};
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::session::Session;
use crate::session::deletion::{DeletionCause, delete_session};
use crate::session::hibernation::{OnSaveError, hibernate_session};

const MAX_CONCURRENT_HIBERNATIONS: usize = 16;
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) async fn wait_until_idle(mut sessions: Vec<Arc<Session>>) {
    loop {
        sessions.retain(|session| session.kernels.is_busy());
        if sessions.is_empty() {
            return;
        }
        sleep(DRAIN_POLL_INTERVAL).await;
    }
}

/// Deletes the ephemeral sessions and hibernates the others. Returns how many could not be saved.
pub(super) async fn hibernate_all(sessions: Vec<Arc<Session>>) -> usize {
    for session in &sessions {
        session.kernels.stop_cells("the server is shutting down");
    }
    let first_attempts = stream::iter(sessions).map(async |session| {
        if session.get_settings().is_ephemeral() {
            delete_session(&session, DeletionCause::Expired).await;
            return None;
        }
        let error = save_session(&session, OnSaveError::AbortIfDiskFull).await?;
        Some((session, error))
    });
    let failures: Vec<_> = first_attempts
        .buffer_unordered(MAX_CONCURRENT_HIBERNATIONS)
        .collect()
        .await;
    let mut unsaved_count = 0;
    // Concurrent writes can all fail on a disk that has space for some of them, so retry serially.
    for (session, first_error) in failures.into_iter().flatten() {
        let error = match session.state.get_live_jail() {
            Some(_) => save_session(&session, OnSaveError::Continue).await,
            None => Some(first_error),
        };
        if let Some(mut error) = error {
            session.get_settings().secrets.redact(&mut error.message);
            tracing::error!(session = session.id, %error, "cannot save a session at shutdown");
            unsaved_count += 1;
        }
    }
    unsaved_count
}

/// Returns the error if the session has unsaved state.
async fn save_session(session: &Arc<Session>, on_save_error: OnSaveError) -> Option<Error> {
    let was_live = session.state.get_live_jail().is_some();
    match hibernate_session(session, None, on_save_error).await {
        Ok(hibernation) => hibernation.save_error,
        // A session that was already hibernated or has been deleted loses nothing.
        Err(error) => (was_live && error.kind != ErrorKind::NotFound).then_some(error),
    }
}
