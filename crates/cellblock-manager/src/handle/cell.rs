//! A request to run code in a kernel.

use std::collections::BTreeMap;
use std::sync::Arc;

use cellblock_kernel::execution::{Execution, Report};
use cellblock_kernel::supervisor::{CellJob, CellObserver, Keep};
use cellblock_model::ErrorKind::{Invalid, TooLarge};
use cellblock_model::settings::{
    Ceilings, Metadata, PYTHON_KERNEL, Seconds, Settings, check_metadata, check_timeout,
    check_variables,
};
use cellblock_model::{AuditEvent, Result};
use cellblock_wire::Message;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::SessionHandle;
use crate::session::ActivityGuard;

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

#[derive(Clone, Default)]
pub struct Cell {
    pub code: String,
    pub timeout_s: Option<Seconds>,
    pub keep: Keep,
    pub metadata: Metadata,
    /// Environment variables for this cell only.
    pub env: BTreeMap<String, String>,
    /// A module of `cellblock_kernel` whose `enter_cell(shell)` context is entered for this cell.
    pub adapter: Option<&'static str>,
    /// A second cell with the same key is not run, and returns the first one's execution.
    pub idempotency_key: Option<String>,
    /// The `execute_request` that contained the cell, if a Jupyter frontend sent it.
    pub(super) request: Option<Message>,
    /// That request's `user_expressions`, one on each line. They are checked and audited like `code`.
    pub(super) expressions: String,
}

impl Cell {
    pub fn new(code: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            ..Self::default()
        }
    }

    pub(super) fn validate(
        &self,
        ceilings: &Ceilings,
        settings: &Settings,
        kernel: &str,
    ) -> Result<()> {
        let limit_kb = settings.limits.code_kb;
        let bytes = self.code.len() + self.expressions.len();
        if bytes as u64 > limit_kb * 1024 {
            return Err(TooLarge
                .with_message(format!(
                    "code is {} bytes; limits.code_kb is {limit_kb}",
                    bytes
                ))
                .with_hint("upload data as a file instead of writing it into a cell"));
        }
        if let Some(timeout) = self.timeout_s {
            check_timeout("timeout_s", timeout, ceilings.timeout_s)?;
        }
        let is_python = kernel == PYTHON_KERNEL;
        if self.keep != Keep::Always && !(settings.checkpoints && is_python) {
            return Err(Invalid.with_message(
                "keep: only a python3 kernel with checkpoints can roll a cell back",
            ));
        }
        if !self.env.is_empty() && !is_python {
            return Err(
                Invalid.with_message("env: only a python3 kernel takes variables for one cell")
            );
        }
        if self
            .idempotency_key
            .as_ref()
            .is_some_and(|key| !(1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()))
        {
            return Err(Invalid.with_message(format!(
                "an idempotency key has 1 to {MAX_IDEMPOTENCY_KEY_BYTES} bytes"
            )));
        }
        check_metadata(&self.metadata)?;
        check_variables("env", &self.env)
    }

    pub(super) fn hash_code(&self) -> String {
        hex::encode(Sha256::digest(&self.code))
    }

    /// The job holds `activity` until the cell and its checkpoint have finished.
    pub(super) fn into_job(
        self,
        execution: Arc<Execution>,
        handle: SessionHandle,
        activity: ActivityGuard,
    ) -> CellJob {
        CellJob {
            execution,
            code: self.code,
            timeout: self.timeout_s.map(Seconds::duration),
            keep: self.keep,
            env: self.env,
            adapter: self.adapter,
            frontend_request: self.request,
            observer: Box::new(ResultRecorder {
                handle,
                _activity: activity,
            }),
        }
    }
}

/// Writes a cell's result to the audit log, the metrics and the history.
struct ResultRecorder {
    handle: SessionHandle,
    _activity: ActivityGuard,
}

impl CellObserver for ResultRecorder {
    fn record_result(&self, report: &Report) {
        let details = json!({
            "execution": report.id,
            "status": report.status,
            "variables": report.variables,
            "duration_ms": report.duration_ms,
            "error": report.outputs.error().map(|error| &error.name),
        });
        self.handle
            .audit_event(AuditEvent::ExecutionFinished, details);
        self.handle.session.services.metrics.count_execution(report);
    }

    fn store_result(&self, report: &Report) {
        self.handle.session.history.store(report);
    }
}
