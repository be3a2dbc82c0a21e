//! Redacts everything that a kernel sends, as it is read and before it is routed or truncated.

use std::sync::Arc;

use cellblock_model::redaction::Redactor;
use cellblock_wire::Message;
use parking_lot::Mutex;

/// Deeper keys are user data, such as those of a JSON display.
const CONTENT_SCHEMA_DEPTH: usize = 1;
/// The depth of the keys of a traceback's descriptions.
const METADATA_SCHEMA_DEPTH: usize = 4;

/// The session's current redactor, shared by the readers of one kernel's connections.
#[derive(Clone, Default)]
pub(crate) struct SharedRedactor(Arc<Mutex<Option<Redactor>>>);

impl SharedRedactor {
    /// `None` while the session has no secrets.
    pub(crate) fn get(&self) -> Option<Redactor> {
        self.0.lock().clone()
    }

    pub(crate) fn set(&self, redactor: Option<&Redactor>) {
        *self.0.lock() = redactor.cloned();
    }

    pub(crate) fn redact_text(&self, mut text: String) -> String {
        if let Some(redactor) = self.get() {
            redactor.redact_text(&mut text);
        }
        text
    }
}

/// Redacts the content, metadata and buffers, except the keys that belong to the protocol.
pub(super) fn redact_message(redactor: &Redactor, message: &mut Message) {
    let parts = [
        (&mut message.content, CONTENT_SCHEMA_DEPTH),
        (&mut message.metadata, METADATA_SCHEMA_DEPTH),
    ];
    for (json, schema_depth) in parts {
        if let Some(redacted) = redactor.redact_json(json, schema_depth) {
            *json = redacted;
        }
    }
    for buffer in &mut message.buffers {
        if let Some(redacted) = redactor.redact_bytes(buffer) {
            *buffer = redacted.into();
        }
    }
}
