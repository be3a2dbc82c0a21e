//! The operations on one of a session's kernels.

use std::sync::Arc;
use std::time::Duration;

use cellblock_kernel::execution::{Execution, NotebookKernel, Report, export_notebook};
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::SupervisorHandle;
use cellblock_kernel::{MAIN_KERNEL, Recovered};
use cellblock_model::settings::Profile;
use cellblock_model::tasks::{run_blocking, run_detached};
use cellblock_model::{AuditEvent, ErrorKind, Result};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::frontend::ShutdownPolicy;
use super::{Cell, Frontend, SessionHandle};
use crate::session::{ActivityGuard, remove_kernel};

/// How long a request for variables waits for a running cell.
const INSPECTION_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct KernelHandle {
    pub(super) handle: SessionHandle,
    pub(super) supervisor: Arc<SupervisorHandle>,
}

impl KernelHandle {
    pub fn session(&self) -> &SessionHandle {
        &self.handle
    }

    pub fn get_info(&self) -> KernelInfo {
        self.supervisor.info()
    }

    pub fn is_busy(&self) -> bool {
        self.supervisor.is_busy()
    }

    /// A frontend that reconnects promptly with the same `name` receives the messages that it missed.
    pub fn connect(&self, name: Option<&str>, check_shutdown: ShutdownPolicy) -> Result<Frontend> {
        Frontend::connect(self, name, check_shutdown)
    }

    /// The number of connected frontends.
    pub fn count_connections(&self) -> usize {
        self.supervisor.subscribers().count_connections()
    }

    /// Queues a cell. It runs to completion whether or not anyone waits for it.
    pub async fn execute(&self, cell: Cell) -> Result<Arc<Execution>> {
        let SessionHandle { session, caller } = &self.handle;
        let activity = self.handle.begin_waking_write()?;
        let (config, settings, info) = (
            &session.services.config,
            session.get_settings(),
            self.get_info(),
        );
        cell.validate(&config.ceilings, &settings, &info.kernel)?;
        if caller.session().is_some()
            && settings.profile == Profile::Strict
            && cell.timeout_s > Some(settings.timeout_s)
        {
            return Err(ErrorKind::Forbidden
                .with_message("a strict session's own token cannot widen timeout_s"));
        }
        for code in [&cell.code, &cell.expressions] {
            if settings.precheck && !code.is_empty() {
                self.precheck_code(code).await?;
            }
        }
        let queued = Report::new_queued(
            &info.id,
            &cell.code,
            &cell.metadata,
            cell.idempotency_key.as_deref(),
            settings.secrets.redactor(),
        );
        let submit = |report: Report| {
            let mut details =
                json!({"execution": report.id, "kernel": info.id, "code_sha256": cell.hash_code()});
            if config.audit.code {
                details["code"] = json!(cell.code);
                if !cell.expressions.is_empty() {
                    details["expressions"] = json!(cell.expressions);
                }
            }
            self.handle
                .audit_event(AuditEvent::ExecutionQueued, details);
            let max_stream_bytes = settings.limits.output_kb as usize * 1024;
            let execution = Execution::new(report, max_stream_bytes, session.log.events.clone());
            let job = cell.into_job(execution.clone(), self.handle.clone(), activity);
            self.supervisor.submit_cell(job)?;
            Ok(execution)
        };
        let check_capacity = || self.supervisor.check_capacity();
        session.history.admit(queued, check_capacity, submit).await
    }

    async fn precheck_code(&self, code: &str) -> Result<()> {
        let session = &self.handle.session;
        let spec = session
            .runtime
            .get_kernel_specs()
            .get(&self.get_info().kernel);
        let is_python = spec.is_some_and(|spec| spec.language == "python");
        let (services, code) = (session.services.clone(), code.to_owned());
        let checked = run_blocking(move || services.precheck.check(&code, is_python)).await;
        checked.inspect_err(|error| {
            self.handle.audit_event(
                AuditEvent::ExecutionRefused,
                json!({"reason": error.message}),
            )
        })
    }

    /// Interrupts the running cell, if there is one. Queued cells still run.
    pub fn interrupt(&self) -> Result<()> {
        let _activity = self.handle.begin_write()?;
        self.publish_event(AuditEvent::Interrupted, json!({}));
        self.supervisor.interrupt();
        Ok(())
    }

    /// Cancels every cell and starts an empty kernel. Files and packages are kept.
    pub async fn restart(&self) -> Result<()> {
        let (activity, kernel) = (self.handle.begin_waking_write()?, self.clone());
        self.supervisor.abort_all("the kernel was restarted");
        let acquiring = self.supervisor.acquire();
        let restarting = |_| async move {
            acquiring.await?.restart().await?;
            kernel.publish_event(AuditEvent::Restarted, json!({}));
            Ok(())
        };
        self.handle.run_detached(activity, restarting).await
    }

    /// Restores the variables to their state before the last cell, and returns that cell's id.
    pub async fn undo(&self, execution_id: Option<String>) -> Result<(String, Recovered)> {
        let (activity, kernel) = (self.handle.begin_write()?, self.clone());
        self.supervisor.check_capacity()?;
        let acquiring = self.supervisor.acquire();
        let undoing = |_| async move {
            let (id, recovered) = acquiring.await?.undo(execution_id.as_deref()).await?;
            kernel.publish_event(
                AuditEvent::Undone,
                json!({"execution_id": id, "variables": recovered.variables}),
            );
            Ok((id, recovered))
        };
        self.handle.run_detached(activity, undoing).await
    }

    /// A JSON list of `{name, type, summary, bytes}`.
    pub async fn list_variables(&self) -> Result<Box<RawValue>> {
        self.inspect_variables(None).await
    }

    /// One variable's entry and, for a table, its schema and a page of rows.
    pub async fn read_variable(
        &self,
        name: String,
        offset: u64,
        limit: u64,
    ) -> Result<Box<RawValue>> {
        self.inspect_variables(Some((name, offset, limit))).await
    }

    async fn inspect_variables(&self, page: Option<(String, u64, u64)>) -> Result<Box<RawValue>> {
        let SessionHandle { session, caller } = &self.handle;
        let activity = (!caller.is_read_only())
            .then(|| ActivityGuard::begin_waking(session))
            .transpose()?;
        let acquiring = self.supervisor.acquire();
        let mut kernel = match self.is_busy() {
            true => timeout(INSPECTION_WAIT_TIMEOUT, acquiring)
                .await
                .map_err(|_| {
                    ErrorKind::Conflict
                        .with_message("a cell is running")
                        .with_hint("retry when it has finished")
                })??,
            false => acquiring.await?,
        };
        // The session cannot hibernate while the guard is held.
        if caller.is_read_only() && session.state.get_live_jail().is_none() {
            return Err(ErrorKind::Conflict
                .with_message("the session is hibernated, and a read-only token cannot wake it"));
        }
        run_detached(async move {
            let _activity = activity;
            match page {
                Some((name, offset, limit)) => kernel.read_variable(&name, offset, limit).await,
                None => kernel.list_variables().await,
            }
        })
        .await
    }

    /// The cells that this kernel has run, with their outputs, as an `.ipynb` file.
    pub async fn export_notebook(&self) -> Result<Vec<u8>> {
        let (session, info) = (&self.handle.session, self.get_info());
        session
            .services
            .config
            .get_settings_policy()
            .check_kernel(&info.kernel)?;
        let spec = &session.runtime.get_kernel_specs()[&info.kernel];
        let kernel = NotebookKernel {
            id: &info.id,
            name: &info.kernel,
            display_name: &spec.display_name,
            language: &spec.language,
        };
        export_notebook(&session.history, kernel).await
    }

    /// Shuts down a kernel that was added to the session.
    pub async fn remove(&self) -> Result<()> {
        let (activity, kernel) = (self.handle.begin_write()?, self.clone());
        if self.get_info().id == MAIN_KERNEL {
            return Err(ErrorKind::Conflict.with_message("the main kernel ends with its session"));
        }
        let removing = |SessionHandle { session, .. }| async move {
            remove_kernel(&session, &kernel.supervisor).await?;
            kernel.publish_event(AuditEvent::KernelRemoved, json!({}));
            Ok(())
        };
        self.handle.run_detached(activity, removing).await
    }

    fn publish_event(&self, event: AuditEvent, mut details: Value) {
        details["kernel_id"] = self.get_info().id.into();
        self.handle.publish_event(event, details);
    }
}
