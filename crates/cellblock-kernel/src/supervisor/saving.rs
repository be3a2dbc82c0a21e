//! Writes a kernel's state to disk: as an image, with a pickle for when the image cannot be resumed.

use cellblock_image::PendingImage;
use cellblock_model::notice::NoticeCode;
use cellblock_model::status::Variables;
use cellblock_model::{ErrorKind, Result};

use super::recovery::RecoverableKernel;
use crate::checkpoint::{
    Checkpoint, FrozenCheckpoint, ImageError, ImageEvent, ImageStore, ImageWrite, PickleRole,
    ProcessDescription, SnapshotStore, WritePriority,
};
use crate::connection::{CONTROL_TIMEOUT, ControlError, ControlRequest, Loss};
use crate::host::{SnapshotFiles, StateFiles};

#[derive(Clone, Copy, PartialEq)]
pub enum CopyPurpose {
    /// The copy is resumed at once, on this server, by a session that has the same secrets.
    Fork,
    /// The copy is kept, and starts sessions that have no secrets.
    NamedSnapshot,
}

/// Requires the built-in Python kernel. Each save returns what it does not hold.
pub(super) struct StateSaver<'a>(pub(super) &'a mut RecoverableKernel);

impl StateSaver<'_> {
    /// Saves the state durably as the kernel's own. A kernel with threads is left paused.
    pub(super) async fn save_for_hibernation(&mut self) -> Result<Vec<Loss>> {
        if self.is_empty() {
            return Ok(Vec::new());
        }
        if self.0.has_changed_since_checkpoint().await {
            self.0.mark_changed();
        }
        if let Some(losses) = self.0.snapshots.get_restore_losses() {
            return Ok(losses.to_vec());
        }
        let files = StateFiles {
            image: self.0.images.get_files(),
            pickle: self.0.snapshots.get_files(),
        };
        let mut pickled = None;
        if !self.0.snapshots.is_current() {
            pickled = self
                .save_pickle(&files.pickle, PickleRole::Fallback, true)
                .await
                .ok();
            pickled.iter().for_each(|_| self.0.snapshots.mark_current());
        }
        if let Some(losses) = self.get_reusable_image_losses() {
            return Ok(losses);
        }
        match self.save_image(&files.image, WritePriority::Durable).await {
            Ok(losses) => {
                self.0.images.mark_current(losses.clone());
                Ok(losses)
            }
            Err(ImageError::Failed(error)) => Err(error),
            Err(ImageError::Unsupported(cause)) => {
                let losses = self
                    .complete_pickle(pickled, &files.pickle, &cause, true)
                    .await?;
                self.0.snapshots.mark_current();
                self.0.images.remove_restorable();
                Ok(losses)
            }
        }
    }

    /// Copies the state to `destination`. A stopped kernel is started only if its saved state will not do.
    pub(super) async fn copy_state(
        &mut self,
        destination: &StateFiles,
        purpose: CopyPurpose,
    ) -> Result<Vec<Loss>> {
        let kernel = &mut *self.0;
        // Memory keeps copies of secrets, which the sessions of a named snapshot must not get.
        let would_leak = purpose == CopyPurpose::NamedSnapshot
            && (kernel.images.may_hold_secrets() || kernel.images.is_newest_secret());
        let may_copy_image = kernel.host.get_image_policy().are_images_portable && !would_leak;
        if !may_copy_image
            && kernel.images.get_files().find_newest().is_some()
            && !kernel.snapshots.get_files().current.exists()
        {
            kernel.ensure_running().await?;
        }
        if kernel.lifecycle.running().is_none() || kernel.snapshots.get_restore_losses().is_some() {
            let pickle_losses = kernel.snapshots.link_newest(&destination.pickle)?;
            let image_losses = if may_copy_image {
                kernel.images.link_newest(&destination.image).await?
            } else {
                None
            };
            return Ok(image_losses.unwrap_or(pickle_losses));
        }
        if self.is_empty() {
            return Ok(Vec::new());
        }
        if !may_copy_image {
            return self
                .save_pickle(&destination.pickle, PickleRole::OnlyCopy, false)
                .await;
        }
        let mut pickled = None;
        if purpose == CopyPurpose::NamedSnapshot {
            pickled = self
                .save_pickle(&destination.pickle, PickleRole::Fallback, false)
                .await
                .ok();
        }
        if !self.0.has_changed_since_checkpoint().await
            && self.get_reusable_image_losses().is_some()
            && let Some(losses) = self.0.images.link_newest(&destination.image).await?
        {
            return Ok(losses);
        }
        match self
            .save_image(&destination.image, WritePriority::Temporary)
            .await
        {
            Ok(losses) => Ok(losses),
            Err(ImageError::Failed(error)) => Err(error),
            Err(ImageError::Unsupported(cause)) => {
                self.complete_pickle(pickled, &destination.pickle, &cause, false)
                    .await
            }
        }
    }

    /// Keeps the image of an idle kernel up to date.
    pub(super) async fn handle_image_event(&mut self, event: ImageEvent) {
        let result = match event {
            ImageEvent::WriteDue => self.start_background_write().await,
            ImageEvent::Written(image, losses) => self.finish_background_write(image, losses).await,
        };
        match result {
            Ok(()) => {}
            Err(ImageError::Unsupported(cause)) => {
                tracing::info!(
                    session = self.0.host.session_id(),
                    cause,
                    "an idle kernel cannot be saved as an image"
                );
            }
            Err(ImageError::Failed(error)) => {
                tracing::warn!(session = self.0.host.session_id(), %error, "cannot write the image of an idle kernel");
                self.0.images.schedule_recheck();
            }
        }
    }

    async fn start_background_write(&mut self) -> Result<(), ImageError> {
        let has_python_kernel = self
            .0
            .lifecycle
            .running()
            .is_some_and(|running| running.connection.control.is_some());
        if !has_python_kernel
            || self.is_empty()
            || !self.0.host.get_image_policy().is_session_stored
        {
            return Ok(());
        }
        if self.0.has_changed_since_checkpoint().await {
            self.0.snapshots.mark_stale();
            self.0.take_checkpoint().await;
        } else if self.0.images.get_current_losses().is_some() {
            self.0.images.schedule_recheck();
            return Ok(());
        }
        let (write, temporary_checkpoint) = self
            .start_write(&self.0.images.get_files(), WritePriority::Background)
            .await?;
        self.0
            .images
            .continue_in_background(write, temporary_checkpoint);
        Ok(())
    }

    async fn finish_background_write(
        &mut self,
        image: Result<PendingImage, ImageError>,
        losses: Vec<Loss>,
    ) -> Result<(), ImageError> {
        ImageStore::install(image?, self.0.images.get_files(), WritePriority::Background).await?;
        self.0.host.request_disk_sync();
        self.0.images.mark_current(losses);
        if self.has_background_work() {
            self.0.images.schedule_recheck();
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        matches!(self.0.checkpoints.latest, Some(Checkpoint::Empty))
    }

    /// True if there is no frozen checkpoint that says otherwise.
    fn has_background_work(&self) -> bool {
        self.0
            .checkpoints
            .get_frozen_latest()
            .is_none_or(FrozenCheckpoint::has_background_work)
    }

    /// `Some` if the kernel's own image has its present state, and nothing can change that.
    fn get_reusable_image_losses(&self) -> Option<Vec<Loss>> {
        self.0
            .images
            .get_current_losses()
            .filter(|_| !self.has_background_work())
            .map(<[Loss]>::to_vec)
    }

    async fn save_image(
        &mut self,
        destination: &SnapshotFiles,
        priority: WritePriority,
    ) -> Result<Vec<Loss>, ImageError> {
        let (mut write, _temporary_checkpoint) = self.start_write(destination, priority).await?;
        ImageStore::install(write.finish().await?, destination.clone(), priority).await?;
        Ok(write.take_external_losses())
    }

    /// Writes the latest checkpoint if the kernel still equals it, or else one that is also returned.
    async fn start_write(
        &mut self,
        destination: &SnapshotFiles,
        priority: WritePriority,
    ) -> Result<(ImageWrite, Option<FrozenCheckpoint>), ImageError> {
        self.0.ensure_running().await.map_err(ImageError::Failed)?;
        // Until the caller has ended the kernel or copied its files, no thread may run ahead of the image.
        let should_pause = priority != WritePriority::Background
            && (self.has_background_work() || self.0.has_served_frontend);
        let kernel = &mut *self.0;
        let running = kernel
            .lifecycle
            .running_mut()
            .expect("the kernel is running");
        let latest = kernel
            .checkpoints
            .get_frozen_latest()
            .filter(|_| !should_pause);
        let prepare = async {
            let process: ProcessDescription = running
                .connection
                .send_control_request(&ControlRequest::DescribeProcess, None, CONTROL_TIMEOUT)
                .await?;
            if let Some(latest) = latest {
                return Ok((
                    kernel
                        .images
                        .start_write(latest, process, destination, priority),
                    None,
                ));
            }
            let temporary;
            (temporary, running.pause) =
                FrozenCheckpoint::take(&mut running.connection, should_pause).await?;
            Ok((
                kernel
                    .images
                    .start_write(&temporary, process, destination, priority),
                Some(temporary),
            ))
        };
        match prepare.await {
            Ok(started) => Ok(started),
            Err(ControlError::Broken(cause)) => {
                kernel.replace_between_cells(Some(&cause)).await;
                Err(ImageError::Failed(ErrorKind::Conflict.with_message(
                    format!("the kernel had to be replaced: {cause}"),
                )))
            }
            Err(error) => Err(ImageError::Unsupported(error.to_string())),
        }
    }

    /// Writes the pickle that stands in for an image, unless `pickled` says that it has been written.
    async fn complete_pickle(
        &mut self,
        pickled: Option<Vec<Loss>>,
        destination: &SnapshotFiles,
        image_failure: &str,
        should_sync: bool,
    ) -> Result<Vec<Loss>> {
        tracing::warn!(
            session = self.0.host.session_id(),
            cause = image_failure,
            "cannot write an image; only a pickle is saved"
        );
        match pickled {
            Some(losses) => Ok(losses),
            None => {
                self.save_pickle(destination, PickleRole::OnlyCopy, should_sync)
                    .await
            }
        }
    }

    async fn save_pickle(
        &mut self,
        destination: &SnapshotFiles,
        role: PickleRole,
        should_sync: bool,
    ) -> Result<Vec<Loss>> {
        let kernel = &mut *self.0;
        let mut is_isolated = false;
        kernel.refresh_checkpoint().await;
        loop {
            kernel.ensure_running().await?;
            let running = kernel
                .lifecycle
                .running_mut()
                .expect("the kernel is running");
            if kernel.checkpoints.latest.is_none() {
                // A reducer may crash the kernel, which must not cost a session without checkpoints its state.
                let taken = FrozenCheckpoint::take(&mut running.connection, false).await;
                kernel.checkpoints.latest =
                    taken.ok().map(|(frozen, _)| Checkpoint::Frozen(frozen));
            }
            let (response, writer) = kernel
                .snapshots
                .save_kernel(&mut running.connection, role, is_isolated)
                .await?;
            if !matches!(response, Err(ControlError::Broken(_)))
                && !kernel.are_checkpoints_enabled()
            {
                kernel.checkpoints.latest = None;
            }
            let cause = match response {
                Ok(losses) => {
                    return SnapshotStore::install(writer, destination.clone(), should_sync)
                        .await
                        .map(|()| losses);
                }
                Err(ControlError::Broken(cause)) => cause,
                Err(error) => {
                    return Err(
                        ErrorKind::Conflict.with_message(format!("the kernel raised {error}"))
                    );
                }
            };
            // One variable crashed or hung the kernel. After an exact rollback the others can be saved.
            kernel.replace_after_pickling(&cause).await;
            if kernel.pending_notices.variables == Variables::Kept {
                kernel.pending_notices.notices.retain(|notice| {
                    !matches!(
                        notice.code,
                        NoticeCode::KernelReplaced | NoticeCode::RolledBack
                    )
                });
            }
            if std::mem::replace(&mut is_isolated, true)
                || kernel.pending_notices.variables == Variables::Lost
            {
                return Err(ErrorKind::Conflict
                    .with_message(format!("the kernel had to be replaced: {cause}")));
            }
        }
    }
}
