//! Writes a session's events to the audit log and to its event stream.

use std::sync::Arc;

use cellblock_kernel::output::SessionEvents;
use cellblock_model::AuditEvent;
use serde_json::Value;

use super::SessionState;
use crate::access::Caller;
use crate::audit::{AuditEntry, AuditLog, sanitize_details};

/// In both methods, a `caller` of `None` means that the server acted on its own.
pub(crate) struct SessionLog {
    pub(crate) events: Arc<SessionEvents>,
    audit: Arc<AuditLog>,
    state: SessionState,
}

impl SessionLog {
    pub(super) fn new(audit: Arc<AuditLog>, state: SessionState) -> Self {
        Self {
            events: Arc::default(),
            audit,
            state,
        }
    }

    /// Writes to the audit log only.
    pub(crate) fn audit_event(
        &self,
        event: AuditEvent,
        caller: Option<&Caller>,
        mut details: Value,
    ) {
        sanitize_details(&mut details, &self.state.get_settings().secrets);
        self.write_entry(event, caller, &details);
    }

    /// Writes to the audit log and to the event stream.
    pub(crate) fn publish_event(
        &self,
        event: AuditEvent,
        caller: Option<&Caller>,
        mut details: Value,
    ) {
        sanitize_details(&mut details, &self.state.get_settings().secrets);
        self.events.publish(event.as_str(), None, || &details);
        self.write_entry(event, caller, &details);
    }

    fn write_entry(&self, event: AuditEvent, caller: Option<&Caller>, details: &Value) {
        self.audit.record(AuditEntry {
            event,
            caller: caller.map_or("server", Caller::name),
            session: Some(self.state.get_session_id()),
            details,
        });
    }
}
