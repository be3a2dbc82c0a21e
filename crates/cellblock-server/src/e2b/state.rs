//! The state that E2B's handlers share.

use std::sync::Arc;

use cellblock_manager::Manager;
use serde_json::Value;
use tokio::sync::Mutex;

use super::error::E2bResult;
use super::sandbox::Sandbox;
use super::signers::Signers;

#[derive(Clone)]
pub(crate) struct E2bState {
    pub(super) manager: Manager,
    pub(super) signers: Arc<Signers>,
    /// Serializes creations that have an idempotency key, so that a retry finds the first sandbox.
    pub(super) creation_lock: Arc<Mutex<()>>,
}

impl E2bState {
    pub(crate) fn new(manager: &Manager) -> Self {
        Self {
            manager: manager.clone(),
            signers: Arc::new(Signers::new(manager)),
            creation_lock: Arc::default(),
        }
    }

    /// Returns what the SDK needs to use `sandbox`, and starts accepting URLs signed with its token.
    pub(super) fn connect_sandbox(&self, sandbox: &Sandbox) -> E2bResult<Value> {
        self.signers.add(sandbox.session.id());
        sandbox.describe_connection()
    }
}
