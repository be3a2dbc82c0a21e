//! Deletes a session, its processes and its files.

use cellblock_model::AuditEvent;
use futures_util::future::join_all;
use serde_json::json;

use super::jail::destroy_jail;
use super::{Session, State};
use crate::access::Caller;

#[derive(Clone, Copy)]
pub(crate) enum DeletionCause<'a> {
    Requested(&'a Caller),
    /// Later requests for the session get 410.
    Expired,
    CreationFailed,
}

pub(crate) async fn delete_session(session: &Session, cause: DeletionCause<'_>) {
    delete_session_if(session, cause, |_| true).await;
}

/// No call can begin between the evaluation of `is_due` and the deletion.
pub(super) async fn delete_session_if(
    session: &Session,
    cause: DeletionCause<'_>,
    is_due: impl FnOnce(&State) -> bool,
) {
    if !session.state.mark_deleted_if(is_due) {
        return;
    }
    let (event, caller) = match cause {
        DeletionCause::Requested(caller) => (AuditEvent::Deleted, Some(caller)),
        DeletionCause::Expired => (AuditEvent::Expired, None),
        DeletionCause::CreationFailed => (AuditEvent::Deleted, None),
    };
    let supervisors = session.kernels.take_all();
    session
        .services
        .registry
        .remove(session, event == AuditEvent::Expired);
    // If the server crashes from here on, its next start deletes the directory.
    session.record.remove(session);
    for supervisor in &supervisors {
        supervisor.close("the session was deleted");
    }
    destroy_jail(session, session.jail.change_lock.lock().await).await;
    // A cell that was running still writes its result to the history.
    join_all(
        supervisors
            .iter()
            .map(|supervisor| supervisor.wait_until_closed()),
    )
    .await;
    session.log.publish_event(event, caller, json!({}));
    session.log.events.close();
    session.directory.clone().remove().await;
}
