//! Keeps a kernel's variables across processes, through checkpoints, images and pickles.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Variables;
use cellblock_model::{ErrorKind, Result};

use super::ending::describe_crash;
use super::handle::SupervisorHandle;
use super::lifecycle::{KernelLifecycle, KernelState};
use super::notices::PendingNotices;
use crate::checkpoint::{
    Checkpoint, CheckpointSet, FrozenCheckpoint, ImageStore, MemoryAction, MemoryAllowance,
    ProcessDescription, Recovered, ResumeError, SnapshotStore, WritePriority, load_checkpoint,
};
use crate::connection::{
    CONTROL_TIMEOUT, ControlError, ControlRequest, KernelConnection, Loss, SIGCONT, SIGKILL,
    SIGSTOP,
};
use crate::host::KernelHost;

/// A thawed kernel repeats what its threads did, which may be what killed it. From this many failures
/// without a completed cell, its threads are ended.
const MAX_FAILURES_WITH_THREADS: u32 = 2;
/// After more failures than this, its variables are given up.
const MAX_FAILURES: u32 = 4;
/// A thaw that fails is repeated only within this time of the first attempt.
const THAW_RETRY_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct RecoverableKernel {
    pub(super) host: Arc<dyn KernelHost>,
    pub(super) lifecycle: KernelLifecycle,
    pub(super) checkpoints: CheckpointSet,
    pub(super) images: ImageStore,
    pub(super) snapshots: SnapshotStore,
    pub(super) pending_notices: PendingNotices,
    handle: Arc<SupervisorHandle>,
    allowance: MemoryAllowance,
    /// The failures between cells since the last cell.
    idle_failure_count: u32,
    /// Whether a frontend's message, such as a widget's, has run since the latest checkpoint.
    pub(super) has_served_frontend: bool,
}

impl RecoverableKernel {
    pub(super) fn new(
        host: Arc<dyn KernelHost>,
        handle: Arc<SupervisorHandle>,
        warm_kernel: Option<KernelConnection>,
        pending_notices: PendingNotices,
    ) -> Self {
        let kernel_id = handle.info().id;
        let mut kernel = Self {
            lifecycle: KernelLifecycle::new(host.clone(), handle.clone()),
            checkpoints: CheckpointSet::default(),
            images: ImageStore::new(host.clone(), kernel_id.clone()),
            snapshots: SnapshotStore::new(host.clone(), kernel_id.clone()),
            allowance: MemoryAllowance::new(host.clone(), kernel_id),
            host,
            handle,
            pending_notices,
            idle_failure_count: 0,
            has_served_frontend: false,
        };
        if let Some(connection) = warm_kernel {
            kernel.lifecycle.adopt(connection);
            kernel.checkpoints.latest = kernel
                .are_checkpoints_enabled()
                .then_some(Checkpoint::Empty);
        }
        kernel
    }

    /// Starts a stopped kernel from its saved state, and returns what was not restored.
    /// On success the kernel is running, and is not paused.
    pub(super) async fn ensure_running(&mut self) -> Result<Vec<Loss>> {
        let mut losses = Vec::new();
        self.lifecycle.unpause();
        if self.lifecycle.running().is_none() {
            if let Some(recovered) = self.start_from_saved_state().await? {
                losses = self.pending_notices.record_recovery(recovered);
                self.ensure_checkpoint().await;
            }
        } else if self
            .checkpoints
            .latest
            .take_if(|latest| latest.has_exited())
            .is_some()
        {
            self.take_checkpoint().await;
        }
        match self.lifecycle.running() {
            Some(_) => Ok(losses),
            None => Err(ErrorKind::Internal.with_message("the kernel could not be started again")),
        }
    }

    pub(super) async fn start_empty(&mut self) -> Result<()> {
        // It is the past of a kernel that the new one does not continue.
        self.checkpoints.kill_frozen_undo().await;
        self.allowance.resize(&mut self.checkpoints).await;
        self.lifecycle.launch().await?;
        self.checkpoints.latest = self.are_checkpoints_enabled().then_some(Checkpoint::Empty);
        Ok(())
    }

    /// Kills the kernel and its checkpoints.
    pub(super) async fn stop(&mut self) {
        self.handle.published.lock().undelivered_notices = self.pending_notices.clone();
        self.images.forget_process();
        self.checkpoints.kill_all().await;
        self.lifecycle.stop().await;
        self.allowance.resize(&mut self.checkpoints).await;
    }

    /// Kills the kernel alone, so that [`Self::recover`] can use its checkpoints.
    pub(super) async fn terminate(&mut self) {
        let is_over_memory_limit = self.allowance.take_limit_exceeded();
        self.lifecycle.terminate(is_over_memory_limit).await;
    }

    pub(super) fn are_checkpoints_enabled(&self) -> bool {
        let running = self.lifecycle.running();
        running.is_some_and(|running| running.connection.control.is_some())
            && self.host.get_kernel_settings().checkpoints
    }

    pub(super) async fn ensure_checkpoint(&mut self) {
        if self.checkpoints.latest.is_none() {
            self.take_checkpoint().await;
        }
    }

    /// Records that the kernel may differ from its image and its pickle from now on.
    pub(super) fn mark_changed(&mut self) {
        self.images.mark_stale();
        self.snapshots.mark_stale();
    }

    pub(super) fn record_completed_cell(&mut self, execution_id: &str) {
        self.idle_failure_count = 0;
        self.checkpoints.move_latest_to_undo(execution_id);
    }

    /// Whether code has run since the latest checkpoint, which must be frozen for this to be known.
    pub(super) async fn has_changed_since_checkpoint(&mut self) -> bool {
        let may_have_changed =
            |frozen: &FrozenCheckpoint| frozen.has_background_work() || self.has_served_frontend;
        let may_have_changed = self
            .checkpoints
            .get_frozen_latest()
            .is_some_and(may_have_changed);
        let Some(running) = self
            .lifecycle
            .running_mut()
            .filter(|running| may_have_changed && running.pause.is_none())
        else {
            return false;
        };
        match running
            .connection
            .send_control_request(&ControlRequest::HasChanged, None, CONTROL_TIMEOUT)
            .await
        {
            Err(ControlError::Broken(cause)) => {
                Box::pin(self.replace_between_cells(Some(&cause))).await;
                false
            }
            response => response.unwrap_or(true),
        }
    }

    /// Takes the checkpoint again if code has run since, which a rollback would otherwise repeat.
    pub(super) async fn refresh_checkpoint(&mut self) {
        if self.has_changed_since_checkpoint().await {
            self.mark_changed();
            self.take_checkpoint().await;
        }
    }

    /// An existing latest checkpoint must have the current variables. It is used if the fork fails.
    pub(super) async fn take_checkpoint(&mut self) {
        let is_enabled = self.are_checkpoints_enabled();
        let result = match self.lifecycle.running_mut().filter(|_| is_enabled) {
            Some(running) => FrozenCheckpoint::take(&mut running.connection, false)
                .await
                .map(Some),
            None => Ok(None),
        };
        self.has_served_frontend = false;
        match result {
            Ok(frozen) => {
                self.checkpoints.latest = frozen.map(|(frozen, _)| Checkpoint::Frozen(frozen))
            }
            Err(ControlError::Broken(cause)) if self.checkpoints.latest.is_some() => {
                return Box::pin(self.replace_between_cells(Some(&cause))).await;
            }
            Err(ControlError::Broken(cause)) => {
                return Box::pin(self.recover_without_last_cell(&cause)).await;
            }
            Err(error) => {
                self.checkpoints.latest = None;
                let message = format!(
                    "No checkpoint was taken before this cell, so it could not have been rolled back: {error}."
                );
                self.pending_notices
                    .push(Notice::new(NoticeCode::CheckpointFailed, message));
            }
        }
        self.allowance.resize(&mut self.checkpoints).await;
    }

    pub(super) async fn release_undo_checkpoint(&mut self) {
        if self.allowance.is_large() && self.checkpoints.kill_frozen_undo().await {
            self.allowance.resize(&mut self.checkpoints).await;
        }
        self.checkpoints.release_undo();
    }

    pub(super) fn get_first_memory_poll_delay(&self) -> Option<Duration> {
        self.are_checkpoints_enabled()
            .then(|| self.allowance.get_first_poll_delay())?
    }

    /// Enforces the memory limit during a request. Returns the delay until the next poll, if any.
    pub(super) async fn poll_memory(&mut self) -> Option<Duration> {
        match self.allowance.poll(&mut self.checkpoints).await {
            MemoryAction::PollAfter(delay) => return Some(delay),
            MemoryAction::KillKernel => {
                self.lifecycle.running()?.connection.process.signal(SIGKILL)
            }
            MemoryAction::SpillCheckpoint => {
                if let Some(Checkpoint::Frozen(frozen)) = self.checkpoints.latest.take() {
                    self.checkpoints.latest = self.spill(frozen).await;
                    self.allowance.resize(&mut self.checkpoints).await;
                }
            }
        }
        None
    }

    pub(super) async fn check_memory_limit_exceeded(&mut self) -> bool {
        self.are_checkpoints_enabled()
            && self
                .allowance
                .check_limit_exceeded(&mut self.checkpoints)
                .await
    }

    /// Replaces a terminated kernel from the latest checkpoint, or else as well as possible.
    /// The caller takes the next checkpoint, after it has sent its response.
    pub(super) async fn recover(&mut self) -> Recovered {
        if self.lifecycle.take_terminated().is_none() {
            return Recovered::lost("the kernel had ended");
        }
        let result = match self.checkpoints.latest.take() {
            _ if self.idle_failure_count > MAX_FAILURES => {
                Err("it kept failing between cells".into())
            }
            Some(Checkpoint::Empty) => {
                self.images.remove_restorable();
                self.snapshots.get_files().remove_restorable();
                self.start_empty()
                    .await
                    .map(|()| Vec::new())
                    .map_err(|error| error.message)
            }
            Some(checkpoint) if checkpoint.has_exited() => {
                Err("its checkpoint was killed too".into())
            }
            Some(Checkpoint::Frozen(frozen)) => self.thaw(frozen).await,
            Some(Checkpoint::Spilled(image)) => {
                match load_checkpoint(&*self.host, image.get_path().to_owned()).await {
                    Ok((frozen, _)) => self.thaw(frozen).await,
                    Err(ResumeError::Unusable(cause)) => Err(format!(
                        "its checkpoint could not be loaded from disk ({cause})"
                    )),
                    Err(ResumeError::Unavailable(error)) => Err(error.message),
                }
            }
            None => Err("there was no checkpoint".into()),
        };
        match result {
            Ok(losses) => Recovered::rolled_back(losses),
            Err(cause) => match self.retry_saved_state().await {
                Some(recovered) => recovered,
                None => self.recover_empty(cause).await,
            },
        }
    }

    /// Replaces a healthy kernel from the latest checkpoint, unless there is no usable one.
    pub(super) async fn roll_back(&mut self) -> Recovered {
        if self.checkpoints.latest.is_none() {
            return Recovered::not_rolled_back("there was no checkpoint to go back to");
        }
        if self
            .checkpoints
            .latest
            .take_if(|latest| latest.has_exited())
            .is_some()
        {
            return Recovered::not_rolled_back("its checkpoint was killed");
        }
        self.terminate().await;
        self.recover().await
    }

    /// Restores the variables from before the last cell, and returns that cell's id.
    pub(super) async fn undo(&mut self, expected_id: Option<&str>) -> Result<(String, Recovered)> {
        let Some((execution_id, checkpoint)) = self.checkpoints.take_undo(expected_id)? else {
            return Err(ErrorKind::Conflict.with_message(match self.host.get_kernel_settings().checkpoints {
                true => "there is no checkpoint from before the last cell: it was already undone or rolled back, the checkpoint gave up its memory or was killed, or the kernel has started since",
                false => "this session takes no checkpoints",
            }));
        };
        self.mark_changed();
        self.checkpoints.latest = Some(checkpoint);
        self.terminate().await;
        let recovered = self.recover().await;
        self.ensure_checkpoint().await;
        Ok((execution_id, recovered))
    }

    /// Replaces the kernel and records notices for the next cell. `cause` defaults to its exit status.
    pub(super) async fn replace_between_cells(&mut self, cause: Option<&str>) {
        self.idle_failure_count += 1;
        self.terminate().await;
        let KernelState::Terminated(terminated) = self.lifecycle.state() else {
            return;
        };
        let describe_exit = || describe_crash(terminated, &self.host.get_kernel_settings());
        let cause = cause.map_or_else(describe_exit, str::to_owned);
        let message = format!("The kernel was replaced between cells: {cause}");
        self.pending_notices
            .push(Notice::new(NoticeCode::KernelReplaced, message));
        let recovered = self.recover().await;
        self.host
            .record_kernel_replacement(&cause, recovered.variables);
        self.pending_notices.record_recovery(recovered);
        self.ensure_checkpoint().await;
    }

    /// As [`Self::replace_between_cells`], when the server's own request was the cause.
    pub(super) async fn replace_after_pickling(&mut self, cause: &str) {
        self.idle_failure_count = 0;
        self.replace_between_cells(Some(cause)).await;
        self.idle_failure_count = 0;
    }

    /// As [`Self::replace_between_cells`], when a thread is the likely cause.
    pub(super) async fn replace_without_threads(&mut self, cause: &str) {
        self.idle_failure_count = self.idle_failure_count.max(MAX_FAILURES_WITH_THREADS - 1);
        self.replace_between_cells(Some(cause)).await;
    }

    /// The kernel failed after a cell but before its checkpoint, so only the undo checkpoint is left.
    async fn recover_without_last_cell(&mut self, cause: &str) {
        self.checkpoints.move_undo_to_latest();
        self.terminate().await;
        let mut recovered = self.recover().await;
        let message = format!(
            "The kernel failed before the previous cell was checkpointed ({cause}), so what that cell did to variables is gone."
        );
        self.pending_notices
            .push(Notice::new(NoticeCode::KernelReplaced, message));
        // `kept`, `rolled_back` and these notices would all claim that the last cell's changes remain.
        recovered.variables = recovered.variables.max(Variables::Restored);
        recovered
            .notices
            .retain(|notice| !matches!(notice.code, NoticeCode::RolledBack | NoticeCode::Restored));
        let is_lost = recovered.variables == Variables::Lost;
        self.pending_notices.record_recovery(recovered);
        if !is_lost {
            self.ensure_checkpoint().await;
        }
    }

    /// Starts the kernel from `frozen`, which remains its latest checkpoint. Returns what is lost.
    async fn thaw(&mut self, frozen: FrozenCheckpoint) -> Result<Vec<Loss>, String> {
        let (start_time, mut failure_count) = (Instant::now(), self.idle_failure_count);
        let losses = loop {
            match self
                .connect_thawed(&frozen, failure_count >= MAX_FAILURES_WITH_THREADS)
                .await
            {
                Ok(losses) => break losses,
                // A thread may have crashed the new kernel before it had connected.
                Err(_)
                    if failure_count < MAX_FAILURES
                        && start_time.elapsed() < THAW_RETRY_PERIOD
                        && !frozen.has_exited() =>
                {
                    failure_count += 1
                }
                Err(error) => return Err(error.message),
            }
        };
        // After a loss the caller takes a new checkpoint, so that the loss is reported once.
        if losses.is_empty() && self.are_checkpoints_enabled() {
            self.checkpoints.latest = Some(Checkpoint::Frozen(frozen));
        } else {
            frozen.kill().await;
        }
        self.allowance.resize(&mut self.checkpoints).await;
        Ok(losses)
    }

    async fn connect_thawed(
        &mut self,
        frozen: &FrozenCheckpoint,
        end_threads: bool,
    ) -> Result<Vec<Loss>> {
        let (connection, losses) = frozen.thaw(self.handle.router.clone(), end_threads).await?;
        // The session's settings may have changed since the checkpoint.
        let configuration = self.host.get_kernel_configuration().unwrap_or_default();
        self.lifecycle
            .adopt(connection.configure_or_kill(&configuration).await?);
        Ok(losses)
    }

    /// Starts an empty kernel after the variables could not be recovered because of `cause`.
    async fn recover_empty(&mut self, cause: impl Display) -> Recovered {
        // `NotFound` means that the session is being deleted.
        if let Err(error) = self.start_empty().await
            && error.kind != ErrorKind::NotFound
        {
            tracing::warn!(session = self.host.session_id(), %error, "cannot replace a kernel");
        }
        self.idle_failure_count = 0;
        self.images.set_aside();
        let mut recovered = Recovered::lost(cause);
        recovered.notices.extend(self.snapshots.invalidate());
        recovered
    }

    /// Starts from the saved state again if no request has run since it was written or loaded. A pickle
    /// gets only one retry, since it may itself crash the kernel.
    async fn retry_saved_state(&mut self) -> Option<Recovered> {
        let has_current_image =
            self.images.get_current_losses().is_some() && self.idle_failure_count <= MAX_FAILURES;
        if !self.snapshots.take_is_unchanged() && !has_current_image {
            return None;
        }
        let recovered = self.start_from_saved_state().await.ok()?;
        self.snapshots.take_is_unchanged();
        recovered
    }

    /// Resumes the newest image, or else rebuilds the variables from the newest pickle, or else starts
    /// an empty kernel and returns `None`.
    async fn start_from_saved_state(&mut self) -> Result<Option<Recovered>> {
        let (images, pickles) = (self.images.get_files(), self.snapshots.get_files());
        let image_failure = match images.find_newest() {
            None => None,
            Some(path) if path == images.stale && pickles.current.exists() => {
                Some("it is older than the pickle".into())
            }
            Some(path) => match self.resume_image(path).await {
                Ok(recovered) => return Ok(Some(recovered)),
                Err(ResumeError::Unavailable(error)) => return Err(error),
                Err(ResumeError::Unusable(cause)) => Some(cause),
            },
        };
        self.start_empty().await?;
        let image_failure = image_failure.map(|cause: String| {
            self.images.set_aside();
            tracing::warn!(
                session = self.host.session_id(),
                cause,
                "cannot resume an image"
            );
            format!("the session's image could not be resumed ({cause:.300})")
        });
        let Some(pickle) = pickles.find_newest() else {
            return Ok(image_failure.map(Recovered::lost));
        };
        Ok(Some(match self.restore_file(pickle).await {
            Ok(recovered) => {
                let cause = image_failure
                    .as_deref()
                    .unwrap_or("the session has no image");
                let message = format!(
                    "Variables were rebuilt from a pickle and may differ, because {cause}. Modules were imported again, without the state that cells gave them."
                );
                self.snapshots
                    .record_restore(recovered)
                    .with_first_notice(NoticeCode::Restored, message)
            }
            Err(error) => {
                let causes: Vec<_> = image_failure.into_iter().chain([error.message]).collect();
                self.recover_empty(causes.join(", and ")).await
            }
        }))
    }

    async fn resume_image(&mut self, path: &Path) -> Result<Recovered, ResumeError> {
        let (frozen, metadata) = load_checkpoint(&*self.host, path.to_owned()).await?;
        let losses = self.thaw(frozen).await.map_err(ResumeError::Unusable)?;
        if self.snapshots.get_files().current.exists() {
            self.snapshots.mark_current();
        }
        Ok(self.images.record_resume(metadata, losses).await)
    }

    /// Requires a running, empty kernel, which is killed on failure.
    async fn restore_file(&mut self, file: &Path) -> Result<Recovered> {
        let running = self.lifecycle.running_mut().expect("the kernel is running");
        self.checkpoints.latest = None;
        let error = match self.snapshots.restore(&mut running.connection, file).await {
            Ok(recovered) => return Ok(recovered),
            Err(error) => error,
        };
        self.terminate().await;
        let cause = match self.lifecycle.take_terminated() {
            Some(terminated) if terminated.hit_memory_limit => {
                let memory_mb = self.host.get_kernel_settings().memory_mb;
                format!("limits.memory_mb of {memory_mb} is too little")
            }
            _ => error.to_string(),
        };
        Err(ErrorKind::Conflict
            .with_message(format!("their snapshot could not be loaded ({cause})")))
    }

    /// Writes `frozen` to disk and kills it. The kernel is stopped meanwhile, so that it takes no more memory.
    async fn spill(&mut self, frozen: FrozenCheckpoint) -> Option<Checkpoint> {
        let kernel = self.lifecycle.running()?.connection.process.clone();
        kernel.signal_group(SIGSTOP);
        let files = self.images.get_files();
        let image = self
            .images
            .start_write(
                &frozen,
                ProcessDescription::default(),
                &files,
                WritePriority::Temporary,
            )
            .finish()
            .await;
        frozen.kill().await;
        kernel.signal_group(SIGCONT);
        image.ok().map(Checkpoint::Spilled)
    }
}
