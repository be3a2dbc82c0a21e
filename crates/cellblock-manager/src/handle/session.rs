//! The operations on a whole session.

use std::sync::Arc;

use cellblock_kernel::connection::Loss;
use cellblock_kernel::execution::{Execution, ExecutionPage};
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::output::{Event, Follower, SessionEvent};
use cellblock_model::ids::generate_id;
use cellblock_model::settings::{AdapterState, Origin, Seconds, Settings, SettingsRequest};
use cellblock_model::tasks::run_detached;
use cellblock_model::{AuditEvent, ErrorKind, Result};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{CommandHandle, Files, KernelHandle, SessionInfo};
use crate::access::{Caller, Grant};
use crate::command::{CommandRequest, OutputReader};
use crate::session::changes::{change_settings, update_adapter_state};
use crate::session::copying::{fork_session, take_snapshot};
use crate::session::deletion::{DeletionCause, delete_session};
use crate::session::hibernation::{OnSaveError, hibernate_session};
use crate::session::packages::{Installation, queue_install};
use crate::session::{ActivityGuard, Session, add_kernel, open_storage};
use crate::store::{SnapshotInfo, build_cursor};

const MAX_FORK_COUNT: usize = 64;
const MAX_SNAPSHOT_NAME_BYTES: usize = 255;

#[derive(Clone)]
pub struct SessionHandle {
    pub(super) session: Arc<Session>,
    pub(super) caller: Caller,
}

#[derive(Serialize, ToSchema)]
pub struct IssuedToken {
    pub token: String,
    pub read_only: bool,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
}

impl SessionHandle {
    /// `caller` must have access to `session`.
    pub(crate) fn new(session: Arc<Session>, caller: &Caller) -> Self {
        Self {
            session,
            caller: caller.clone(),
        }
    }

    pub fn id(&self) -> &str {
        &self.session.id
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.session.get_settings()
    }

    pub fn adapter_state(&self) -> Arc<AdapterState> {
        self.session.state.lock().adapters.clone()
    }

    /// The session's pagination cursor for [`crate::Manager::list_sessions`].
    pub fn cursor(&self) -> String {
        build_cursor(self.session.created_at, &self.session.id)
    }

    /// This is not activity: it neither wakes the session nor resets its idle timeout.
    pub fn get_info(&self) -> SessionInfo {
        SessionInfo::collect(&self.session)
    }

    /// The size of the files and packages in bytes. Like [`Self::get_info`], this is not activity.
    pub async fn measure_disk_usage(&self) -> Result<u64> {
        Ok(open_storage(&self.session)?.measure_usage().await?.bytes)
    }

    /// Issues a token for this session only, with no more rights or lifetime than the caller's.
    pub fn issue_token(&self, read_only: bool, lifetime: Option<Seconds>) -> Result<IssuedToken> {
        if self.caller.is_read_only() && !read_only {
            return Err(ErrorKind::Forbidden
                .with_message("a read-only token can issue only read-only tokens"));
        }
        let requested = lifetime.map(|lifetime| Timestamp::now() + lifetime.duration());
        let expires_at = match (requested, self.caller.expires_at()) {
            (Some(requested), Some(own)) if requested > own => {
                return Err(ErrorKind::Forbidden.with_message(format!(
                    "expires_in_s outlasts this token, which expires at {own}"
                )));
            }
            (requested, own) => requested.or(own),
        };
        let grant = Grant {
            session: self.session.id.clone(),
            read_only,
            expires_at,
        };
        Ok(IssuedToken {
            token: self.session.services.tokens.issue(&grant),
            read_only,
            expires_at,
        })
    }

    /// Applies the whole request, or none of it.
    pub async fn change_settings(&self, request: SettingsRequest) -> Result<()> {
        let changing = |Self { session, caller }| async move {
            change_settings(&session, &caller, request).await
        };
        self.run_detached(self.begin_write()?, changing).await
    }

    /// Applies `edit` atomically. If the result cannot be stored, nothing changes.
    pub async fn update_adapter_state(&self, edit: impl FnOnce(&mut AdapterState)) -> Result<()> {
        let _activity = self.begin_write()?;
        update_adapter_state(&self.session, &self.caller, edit).await
    }

    /// Waits for the queued cells. Returns what will not be restored, such as child processes.
    pub async fn hibernate(&self) -> Result<Vec<Loss>> {
        let activity = self.begin_write()?;
        if self.settings().is_ephemeral() {
            return Err(ErrorKind::Conflict
                .with_message("with a retention_s of 0, hibernating would delete the session"));
        }
        let hibernating = |Self { session, caller }| async move {
            hibernate_session(&session, Some(&caller), OnSaveError::Abort).await
        };
        Ok(self.run_detached(activity, hibernating).await?.skipped)
    }

    /// Waits for the queued cells. The session stays live or hibernated, as it was.
    pub async fn take_snapshot(&self, name: Option<String>) -> Result<SnapshotInfo> {
        self.caller.require_server_token("take snapshots")?;
        if let Some(length) = name.as_ref().map(String::len)
            && !(1..=MAX_SNAPSHOT_NAME_BYTES).contains(&length)
        {
            return Err(ErrorKind::Invalid.with_message(format!(
                "name must have 1 to {MAX_SNAPSHOT_NAME_BYTES} bytes, not {length}"
            )));
        }
        let taking =
            |Self { session, caller }| async move { take_snapshot(&session, &caller, name).await };
        self.run_detached(self.begin_write()?, taking).await
    }

    /// Creates `count` copies of the session, or none. Also returns the variables that they lack.
    pub async fn fork(&self, count: usize) -> Result<(Vec<Self>, Vec<Loss>)> {
        self.fork_with_origin(count, Origin::Native).await
    }

    pub async fn fork_with_origin(
        &self,
        count: usize,
        origin: Origin,
    ) -> Result<(Vec<Self>, Vec<Loss>)> {
        self.caller.require_server_token("create sessions")?;
        if !(1..=MAX_FORK_COUNT).contains(&count) {
            return Err(ErrorKind::Invalid.with_message(format!(
                "count must be from 1 to {MAX_FORK_COUNT}, not {count}"
            )));
        }
        let forking = move |Self { session, caller }| async move {
            fork_session(&session, &caller, count, origin).await
        };
        let (forks, skipped) = self.run_detached(self.begin_write()?, forking).await?;
        Ok((
            forks
                .into_iter()
                .map(|fork| Self::new(fork, &self.caller))
                .collect(),
            skipped,
        ))
    }

    /// Returns after the session's processes and files are gone.
    pub async fn delete(&self) -> Result<()> {
        self.caller.require_write()?;
        let Self { session, caller } = self.clone();
        run_detached(
            async move { delete_session(&session, DeletionCause::Requested(&caller)).await },
        )
        .await;
        Ok(())
    }

    /// Resolves when the session has been deleted or has expired.
    pub async fn wait_until_deleted(&self) {
        self.session.state.wait_until_deleted().await;
    }

    pub fn subscribe_to_events(&self) -> Follower<SessionEvent> {
        self.session.log.events.follow()
    }

    /// `None` selects the main kernel.
    pub fn get_kernel(&self, id: Option<&str>) -> Result<KernelHandle> {
        Ok(KernelHandle {
            handle: self.clone(),
            supervisor: self.session.kernels.get(id)?,
        })
    }

    pub fn list_kernels(&self) -> Vec<KernelInfo> {
        self.session.kernels.list_info()
    }

    /// Starts another kernel in the same jail, with its own variables.
    pub async fn add_kernel(
        &self,
        name: Option<String>,
        cwd: Option<String>,
    ) -> Result<KernelHandle> {
        let activity = self.begin_waking_write()?;
        let kernel = name.unwrap_or_else(|| self.settings().kernel.clone());
        self.session
            .services
            .config
            .get_settings_policy()
            .check_kernel(&kernel)?;
        let info = KernelInfo {
            id: generate_id(),
            kernel,
            cwd,
            execution_count: 0,
        };
        let adding = |handle: Self| async move {
            let details = json!(info);
            let supervisor = add_kernel(&handle.session, info).await?;
            handle.publish_event(AuditEvent::KernelAdded, details);
            Ok(KernelHandle { handle, supervisor })
        };
        self.run_detached(activity, adding).await
    }

    pub async fn get_execution(&self, id: &str) -> Result<Arc<Execution>> {
        let _activity = self.begin_read()?;
        self.session.history.find(id).await
    }

    /// In the order of submission.
    pub async fn list_executions(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<ExecutionPage> {
        self.session.history.read_page(after, limit).await
    }

    /// Removes a queued cell, or interrupts a running one. A finished one is unaffected.
    pub async fn cancel(&self, id: &str) -> Result<Arc<Execution>> {
        let _activity = self.begin_write()?;
        let execution = self.session.history.find(id).await?;
        self.audit_event(AuditEvent::Cancelled, json!({"execution": id}));
        for supervisor in self.session.kernels.list() {
            supervisor.cancel_queued_cells("it was cancelled", |job| job.execution.id() == id);
        }
        execution.interrupt();
        Ok(execution)
    }

    /// Validates the request and queues it behind the main kernel's cells. The log is streamed as
    /// `stdout` events, which end when the future resolves. Dropping the future cancels nothing.
    pub fn install(
        &self,
        packages: Vec<String>,
        timeout_s: Option<Seconds>,
    ) -> Result<(
        Follower<Event>,
        impl Future<Output = Result<Installation>> + use<>,
    )> {
        let activity = self.begin_waking_write()?;
        queue_install(
            self.session.clone(),
            self.caller.clone(),
            activity,
            packages,
            timeout_s,
        )
    }

    pub fn open_files(&self) -> Result<Files> {
        Files::open(self)
    }

    /// Returns after the program has started, with a reader of its output from the first byte.
    pub async fn run_command(
        &self,
        request: CommandRequest,
    ) -> Result<(CommandHandle, OutputReader)> {
        CommandHandle::start(self, request).await
    }

    /// The running and recently finished commands, in the order in which they started.
    pub fn list_commands(&self) -> Result<Vec<CommandHandle>> {
        let commands = self.session.commands.list().into_iter();
        commands
            .map(|command| CommandHandle::open(self, command))
            .collect()
    }

    pub fn get_command(&self, id: &str) -> Result<CommandHandle> {
        match self
            .session
            .commands
            .list()
            .into_iter()
            .find(|command| command.id == id)
        {
            Some(command) => CommandHandle::open(self, command),
            None => {
                Err(ErrorKind::NotFound
                    .with_message(format!("this session has no command {id:.64}")))
            }
        }
    }

    /// A read-only token's calls are not activity: they do not postpone hibernation or expiry.
    pub(super) fn begin_read(&self) -> Result<Option<ActivityGuard>> {
        match self.caller.is_read_only() {
            true => self.session.state.check_exists().map(|()| None),
            false => ActivityGuard::begin(&self.session).map(Some),
        }
    }

    pub(super) fn begin_write(&self) -> Result<ActivityGuard> {
        self.caller.require_write()?;
        ActivityGuard::begin(&self.session)
    }

    pub(super) fn begin_waking_write(&self) -> Result<ActivityGuard> {
        self.caller.require_write()?;
        ActivityGuard::begin_waking(&self.session)
    }

    /// Runs `operation` to completion, holding `activity`, even if the caller's future is dropped.
    pub(super) async fn run_detached<F>(
        &self,
        activity: ActivityGuard,
        operation: impl FnOnce(Self) -> F,
    ) -> F::Output
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let running = operation(self.clone());
        run_detached(async move {
            let _activity = activity;
            running.await
        })
        .await
    }

    pub(super) fn audit_event(&self, event: AuditEvent, details: Value) {
        self.session
            .log
            .audit_event(event, Some(&self.caller), details);
    }

    pub(super) fn publish_event(&self, event: AuditEvent, details: Value) {
        self.session
            .log
            .publish_event(event, Some(&self.caller), details);
    }
}
