//! Writes one checkpoint to disk as an image.

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cellblock_image::{CaptureOptions, Image, PendingImage, capture_image};
use cellblock_model::settings::MEBIBYTE;
use cellblock_model::tasks::{join, run_blocking};
use cellblock_model::{Error, ErrorKind, IoContext};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::frozen::{CheckpointOrigin, FrozenCheckpoint};
use crate::connection::{JailDescription, Loss, SIGCONT};
use crate::host::KernelHost;

/// What a kernel shares with its template, which its memory limit does not count.
const MAX_SHARED_BYTES: u64 = 2048 * MEBIBYTE;
/// A longer write continues, but no longer keeps other sessions' writes from starting.
const MAX_PERMIT_DURATION: Duration = Duration::from_secs(2);
/// The disk's free space is checked again after this many bytes.
const CAPACITY_CHECK_BYTES: u64 = 4 * MEBIBYTE;

/// Stored in an image's manifest, so its fields are part of the on-disk format.
#[derive(Clone, Deserialize, Serialize)]
pub struct ImageMetadata {
    /// [`JailDescription::environment`].
    pub environment: serde_json::Value,
    pub(super) process: ProcessDescription,
    pub(super) origin: CheckpointOrigin,
    /// No process or thread that the kernel knows of has a higher id.
    pub(super) checkpoint_pid: u32,
    pub(super) may_hold_secrets: bool,
}

impl ImageMetadata {
    /// The kernel's monotonic clock, which must not go backwards when the image is resumed.
    pub fn get_monotonic_time(&self) -> Duration {
        Duration::from_nanos(self.process.monotonic_ns)
    }
}

/// The response to `ControlRequest::DescribeProcess`.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct ProcessDescription {
    /// What lies outside the process, and so is not in its image.
    pub(crate) external: Vec<Loss>,
    monotonic_ns: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WritePriority {
    /// Within the server's bandwidth limit, and synced to disk.
    Background,
    /// At full speed, and synced to disk.
    Durable,
    /// At full speed.
    Temporary,
}

pub(crate) enum ImageError {
    /// This process cannot become an image, or not here, so only a pickle can save it.
    Unsupported(String),
    /// Another attempt may succeed, as after a full disk.
    Failed(Error),
}

/// A write in progress. Dropping it cancels the write, and the checkpoint is free within milliseconds.
pub(crate) struct ImageWrite {
    task: JoinHandle<Result<PendingImage, ImageError>>,
    external: Vec<Loss>,
    _cancel: DropGuard,
}

pub(super) struct WriteRequest {
    pub(super) parent_directory: PathBuf,
    /// The image whose layers may be reused.
    pub(super) previous: Option<PathBuf>,
    pub(super) process: ProcessDescription,
    pub(super) may_hold_secrets: bool,
    pub(super) priority: WritePriority,
}

impl ImageWrite {
    pub(super) fn start(
        host: Arc<dyn KernelHost>,
        checkpoint: &FrozenCheckpoint,
        request: WriteRequest,
    ) -> Self {
        let (cancellation, external) = (CancellationToken::new(), request.process.external.clone());
        let description = checkpoint
            .jail
            .upgrade()
            .map(|jail| jail.describe_for_images());
        let (channel, origin, checkpoint_pid) = (
            checkpoint.channel.clone(),
            checkpoint.origin,
            checkpoint.pid,
        );
        // A cell may have stopped it.
        checkpoint.process.signal(SIGCONT);
        let cancel = cancellation.clone().drop_guard();
        let task = tokio::spawn(async move {
            let Some(JailDescription {
                environment,
                lasting_directory,
                has_private_dev_shm,
            }) = description
            else {
                return Err(ImageError::Failed(
                    ErrorKind::Conflict.with_message("the session's jail has ended"),
                ));
            };
            let WriteRequest {
                parent_directory,
                previous,
                process,
                may_hold_secrets,
                priority,
            } = request;
            let policy = host.get_image_policy();
            let permit = match priority {
                WritePriority::Background => {
                    cancellation
                        .run_until_cancelled(policy.write_limiter.acquire())
                        .await
                }
                _ => None,
            };
            let base = cancellation
                .run_until_cancelled(host.get_base_image())
                .await;
            let base = base.ok_or_else(|| convert_error(cellblock_image::Error::Cancelled))?;
            let mut channel = channel.lock_owned().await;
            let metadata = ImageMetadata {
                environment,
                process,
                origin,
                checkpoint_pid,
                may_hold_secrets,
            };
            let write = move || {
                // An image that cannot be read only costs its pages being written again.
                let previous = previous.and_then(|path| Image::open(&path, &policy.key).ok());
                let options = CaptureOptions {
                    parent_directory: &parent_directory,
                    base: base.as_deref(),
                    previous: previous.as_ref(),
                    key: may_hold_secrets.then_some(&policy.key),
                    lasting_directory: &lasting_directory,
                    save_dev_shm: has_private_dev_shm,
                    max_bytes: 2 * host.get_kernel_settings().memory_bytes() + MAX_SHARED_BYTES,
                    metadata: serde_json::value::to_raw_value(&metadata)
                        .expect("the metadata is JSON"),
                };
                let (mut unchecked_bytes, mut is_disk_full) = (CAPACITY_CHECK_BYTES, false);
                let report_progress = |bytes| {
                    if priority == WritePriority::Background {
                        std::thread::sleep(policy.write_limiter.reserve(bytes));
                    }
                    unchecked_bytes += bytes;
                    if unchecked_bytes >= CAPACITY_CHECK_BYTES {
                        is_disk_full =
                            !host.has_disk_capacity(std::mem::take(&mut unchecked_bytes));
                    }
                    if is_disk_full || cancellation.is_cancelled() {
                        ControlFlow::Break(())
                    } else {
                        ControlFlow::Continue(())
                    }
                };
                let image = capture_image(&mut channel, options, report_progress);
                drop(channel);
                if is_disk_full {
                    return Err(ImageError::Failed(
                        ErrorKind::QuotaExceeded
                            .with_message("the server's disk has no room for a snapshot"),
                    ));
                }
                let image = image.map_err(convert_error)?;
                if priority != WritePriority::Temporary {
                    image.sync().map_err(convert_error)?;
                }
                Ok(image)
            };
            let mut writing = pin!(run_blocking(write));
            if let Ok(result) = timeout(MAX_PERMIT_DURATION, &mut writing).await {
                return result;
            }
            drop(permit);
            writing.await
        });
        Self {
            task,
            external,
            _cancel: cancel,
        }
    }

    /// What the image does not hold.
    pub(crate) fn take_external_losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.external)
    }

    /// Cancel-safe. Do not call it again after it has returned.
    pub(crate) async fn finish(&mut self) -> Result<PendingImage, ImageError> {
        join(&mut self.task).await
    }
}

pub(super) fn convert_error(error: cellblock_image::Error) -> ImageError {
    match error {
        cellblock_image::Error::Io { step, source } => {
            ImageError::Failed(io::Result::<()>::Err(source).context(step).unwrap_err())
        }
        cellblock_image::Error::Cancelled => {
            ImageError::Failed(ErrorKind::Conflict.with_message(error))
        }
        error => ImageError::Unsupported(error.to_string()),
    }
}
