//! The task that hibernates and deletes a session when its timeouts or its deadline elapse.

use std::sync::Arc;
use std::time::Duration;

use cellblock_model::Result;
use jiff::Timestamp;
use tokio::time::sleep;

use super::deletion::{DeletionCause, delete_session_if};
use super::hibernation::{OnSaveError, hibernate_session_if};
use super::state::LifecycleAction;
use super::{Session, State};
use crate::store::Durability;

/// The delay after a failed hibernation doubles from the minimum to the maximum.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// How far the stored `last_active` of a hibernated session may lag behind the actual value.
const MAX_RECORD_LAG: Duration = Duration::from_secs(60);

pub(super) async fn run_reaper(session: Arc<Session>) {
    let mut stored_last_active = session.state.lock().last_active;
    let mut retry_delay = MIN_RETRY_DELAY;
    while !session.state.is_deleted() {
        let now = Timestamp::now();
        let (next_action, last_active, is_hibernated) = {
            let state = session.state.lock();
            (
                state.get_next_action(),
                state.last_active,
                state.live_jail.is_none(),
            )
        };
        if is_hibernated && last_active > stored_last_active + MAX_RECORD_LAG {
            // Otherwise the session would expire early after a crash of the server.
            let _ = session.record.write(&session, Durability::Written);
            stored_last_active = last_active;
        }
        let delay = match next_action {
            None => Duration::MAX,
            Some((at, _)) if at > now => at.duration_since(now).unsigned_abs(),
            // Boxed, so that the task of a hibernated session stays small.
            Some((_, action)) => match Box::pin(perform_action(&session, action)).await {
                Ok(()) => {
                    retry_delay = MIN_RETRY_DELAY;
                    continue;
                }
                Err(error) => {
                    tracing::warn!(session = session.id, %error, "cannot hibernate a session");
                    let doubled = (retry_delay * 2).min(MAX_RETRY_DELAY);
                    std::mem::replace(&mut retry_delay, doubled)
                }
            },
        };
        tokio::select! {
            () = sleep(delay) => {}
            () = session.state.wait_for_schedule_change() => {}
            () = session.state.wait_until_deleted() => {}
        }
    }
}

async fn perform_action(session: &Arc<Session>, action: LifecycleAction) -> Result<()> {
    let is_due = |state: &State| state.is_due(action);
    match action {
        LifecycleAction::Delete => {
            delete_session_if(session, DeletionCause::Expired, is_due).await;
            return Ok(());
        }
        LifecycleAction::HibernateAtDeadline => session
            .kernels
            .stop_cells("the session reached its deadline"),
        LifecycleAction::HibernateWhenIdle => {}
    }
    hibernate_session_if(session, None, OnSaveError::AbortIfDiskFull, is_due)
        .await
        .map(drop)
}
