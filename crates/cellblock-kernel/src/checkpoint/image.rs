//! A kernel's image on disk: whether it is current, and when to write the next.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellblock_image::{PendingImage, link_image, read_metadata};
use cellblock_model::notice::NoticeCode;
use cellblock_model::status::Variables;
use cellblock_model::tasks::join;
use cellblock_model::{IoContext, Result};
use jiff::Timestamp;
use tokio::time::{Instant, sleep_until};

use super::image_writer::{
    ImageError, ImageMetadata, ImageWrite, ProcessDescription, WritePriority, WriteRequest,
    convert_error,
};
use super::{FrozenCheckpoint, Recovered};
use crate::connection::Loss;
use crate::host::{KernelHost, SnapshotFiles};

/// A write starts this long after the last request, so that it is on disk within 10 s.
const IDLE_DELAY: Duration = Duration::from_secs(4);
/// How often to look for changes by threads and tasks, and to retry after a full disk.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
const MAX_LISTED_EXECUTIONS: usize = 50;

pub(crate) enum ImageEvent {
    /// The kernel has been idle for long enough, and may differ from its image.
    WriteDue,
    Written(Result<PendingImage, ImageError>, Vec<Loss>),
}

enum Schedule {
    Nothing,
    /// The kernel has changed. The delay starts when the supervisor is next idle.
    AfterIdleDelay,
    At(Instant),
    /// Also holds the checkpoint if it was taken for this write alone.
    Writing(ImageWrite, Option<FrozenCheckpoint>),
}

pub(crate) struct ImageStore {
    host: Arc<dyn KernelHost>,
    kernel_id: String,
    /// What the image on disk lacks. `Some` only while no request has run since its checkpoint.
    current_losses: Option<Vec<Loss>>,
    schedule: Schedule,
    /// Stays true for the life of the process, because memory keeps copies of a removed secret.
    may_hold_secrets: bool,
}

impl ImageStore {
    pub(crate) fn new(host: Arc<dyn KernelHost>, kernel_id: String) -> Self {
        Self {
            host,
            kernel_id,
            current_losses: None,
            schedule: Schedule::Nothing,
            may_hold_secrets: false,
        }
    }

    pub(crate) fn get_files(&self) -> SnapshotFiles {
        self.host.get_state_files(&self.kernel_id).image
    }

    pub(crate) fn get_current_losses(&self) -> Option<&[Loss]> {
        self.current_losses.as_deref()
    }

    pub(crate) fn may_hold_secrets(&self) -> bool {
        self.may_hold_secrets || self.host.has_had_secrets()
    }

    /// Records that the kernel may differ from its image from now on.
    pub(crate) fn mark_stale(&mut self) {
        self.schedule = Schedule::AfterIdleDelay;
        if self.current_losses.take().is_some() {
            self.get_files().mark_stale();
        }
    }

    /// Also cancels a write in progress.
    pub(crate) fn clear_schedule(&mut self) {
        self.schedule = Schedule::Nothing;
    }

    pub(crate) fn schedule_recheck(&mut self) {
        self.schedule = Schedule::At(Instant::now() + RECHECK_INTERVAL);
    }

    /// Cancel-safe.
    pub(crate) async fn wait_for_event(&mut self) -> ImageEvent {
        if let Schedule::AfterIdleDelay = self.schedule {
            self.schedule = Schedule::At(Instant::now() + IDLE_DELAY);
        }
        let event = match &mut self.schedule {
            Schedule::At(time) => {
                sleep_until(*time).await;
                ImageEvent::WriteDue
            }
            Schedule::Writing(write, _checkpoint) => {
                ImageEvent::Written(write.finish().await, write.take_external_losses())
            }
            Schedule::Nothing | Schedule::AfterIdleDelay => std::future::pending().await,
        };
        self.schedule = Schedule::Nothing;
        event
    }

    /// Starts to write `checkpoint` beside `destination`, and cancels any background write.
    pub(crate) fn start_write(
        &mut self,
        checkpoint: &FrozenCheckpoint,
        process: ProcessDescription,
        destination: &SnapshotFiles,
        priority: WritePriority,
    ) -> ImageWrite {
        if let Schedule::Writing(..) = self.schedule {
            self.schedule = Schedule::AfterIdleDelay;
        }
        let request = WriteRequest {
            parent_directory: destination.directory().to_owned(),
            previous: self.get_files().find_newest().map(Path::to_owned),
            may_hold_secrets: self.may_hold_secrets(),
            process,
            priority,
        };
        ImageWrite::start(self.host.clone(), checkpoint, request)
    }

    /// [`Self::wait_for_event`] reports the end of `write`.
    pub(crate) fn continue_in_background(
        &mut self,
        write: ImageWrite,
        temporary_checkpoint: Option<FrozenCheckpoint>,
    ) {
        self.schedule = Schedule::Writing(write, temporary_checkpoint);
    }

    /// Makes `image` the current one of `destination`. The previous one is whole until then.
    ///
    /// Only a durable write waits for the directory to be synced and the previous image to be removed.
    pub(crate) async fn install(
        image: PendingImage,
        destination: SnapshotFiles,
        priority: WritePriority,
    ) -> Result<(), ImageError> {
        let path = destination.find_newest().unwrap_or(&destination.current);
        let previous = image.install(path).map_err(convert_error)?;
        std::fs::rename(path, &destination.current)
            .context("store an image")
            .map_err(ImageError::Failed)?;
        let cleanup = tokio::task::spawn_blocking(move || {
            let synced = if priority == WritePriority::Temporary {
                Ok(())
            } else {
                destination.sync_directory()
            };
            drop(previous);
            synced
        });
        if priority == WritePriority::Durable {
            join(cleanup)
                .await
                .context("sync an image")
                .map_err(ImageError::Failed)?;
        }
        Ok(())
    }

    /// Records that the image on disk matches the kernel.
    pub(crate) fn mark_current(&mut self, losses: Vec<Loss>) {
        self.current_losses = Some(losses);
        self.schedule = Schedule::Nothing;
    }

    /// Records that the kernel was resumed from the newest image, and describes the outcome.
    pub(crate) async fn record_resume(
        &mut self,
        metadata: ImageMetadata,
        mut losses: Vec<Loss>,
    ) -> Recovered {
        self.may_hold_secrets = metadata.may_hold_secrets;
        let unnamed: Vec<_> = metadata
            .process
            .external
            .into_iter()
            .filter(|loss| losses.iter().all(|known| known.name != loss.name))
            .collect();
        losses.extend(unnamed);
        if self.get_files().current.exists() {
            self.mark_current(losses.clone());
            return Recovered::new(Variables::Kept, losses);
        }
        let message = format!(
            "{} Files are as they were last written.",
            self.describe_lost_work(metadata.origin.taken_at).await
        );
        Recovered::new(Variables::Restored, losses)
            .with_first_notice(NoticeCode::StaleSnapshot, message)
    }

    async fn describe_lost_work(&self, taken_at: Timestamp) -> String {
        let executions = self
            .host
            .list_executions_since(&self.kernel_id, taken_at)
            .await;
        let mut names: Vec<_> = executions
            .iter()
            .take(MAX_LISTED_EXECUTIONS)
            .map(|(count, id)| format!("{count} ({id})"))
            .collect();
        if let [.., (last_count, _)] = executions[names.len()..] {
            names.push(format!("and all up to {last_count}"));
        }
        let lost = match names.is_empty() {
            true => "No execution finished after that, but one that was running or undone is not reflected.".into(),
            false => format!("The changes of these executions are lost, with those of any cell that was running: {}.", names.join(", ")),
        };
        format!(
            "Variables are exactly as in {}. {lost}",
            super::snapshot::describe_snapshot_age(taken_at)
        )
    }

    /// Whether the newest image may hold secrets. False if there is none.
    pub(crate) fn is_newest_secret(&self) -> bool {
        self.read_newest_metadata().is_some_and(|metadata| {
            metadata
                .ok()
                .is_none_or(|metadata| metadata.may_hold_secrets)
        })
    }

    fn read_newest_metadata(&self) -> Option<cellblock_image::Result<ImageMetadata>> {
        Some(read_metadata(
            self.get_files().find_newest()?,
            &self.host.get_image_policy().key,
        ))
    }

    /// Hard-links the newest image into `destination`, and returns what it lacks. `None` if there is
    /// no image that can be read.
    pub(crate) async fn link_newest(
        &self,
        destination: &SnapshotFiles,
    ) -> Result<Option<Vec<Loss>>> {
        let files = self.get_files();
        let Some((path, Ok(metadata))) = files.find_newest().zip(self.read_newest_metadata())
        else {
            return Ok(None);
        };
        link_image(path, &destination.current).context("copy an image")?;
        let mut losses = metadata.process.external;
        if path == files.stale {
            let name = format!("later changes in kernel {}", self.kernel_id);
            losses.push(Loss::new(
                name,
                self.describe_lost_work(metadata.origin.taken_at).await,
            ));
        }
        Ok(Some(losses))
    }

    /// Keeps the image only as a backup, so that it is neither resumed nor overwritten.
    pub(crate) fn set_aside(&mut self) {
        self.forget_process();
        self.get_files().move_newest_to_backup();
    }

    pub(crate) fn remove_restorable(&mut self) {
        self.current_losses = None;
        self.clear_schedule();
        self.get_files().remove_restorable();
    }

    pub(crate) fn remove_all(&mut self) {
        self.forget_process();
        self.get_files().remove_all();
    }

    /// Call it when the kernel and its checkpoints have ended.
    pub(crate) fn forget_process(&mut self) {
        (self.current_losses, self.may_hold_secrets) = (None, false);
        self.clear_schedule();
    }
}
