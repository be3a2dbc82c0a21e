//! The temporary file that a kernel's variables are streamed to. The server never parses it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cellblock_model::settings::MEBIBYTE;
use cellblock_model::{Error, ErrorKind, IoContext, Result};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;

pub(crate) struct SnapshotWriter {
    file: tokio::fs::File,
    path: TempPath,
    /// Whether the disk can take this many more bytes.
    has_disk_capacity: Box<dyn Fn(u64) -> bool + Send + Sync>,
    written_bytes: u64,
    max_bytes: u64,
    first_error: Option<Error>,
}

impl SnapshotWriter {
    pub(crate) fn create(
        directory: &Path,
        max_bytes: u64,
        has_disk_capacity: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let (file, path) = NamedTempFile::new_in(directory)
            .context("create a snapshot file")?
            .into_parts();
        // The jail's user reads it through a read-only mount. The parent directories exclude other users.
        file.set_permissions(Permissions::from_mode(0o444))
            .context("create a snapshot file")?;
        Ok(Self {
            file: file.into(),
            path,
            has_disk_capacity: Box::new(has_disk_capacity),
            written_bytes: 0,
            max_bytes,
            first_error: None,
        })
    }

    /// Defers any error to [`Self::finish`], since the kernel's response must be read to its end.
    pub(super) async fn write(&mut self, bytes: &[u8]) {
        if self.first_error.is_none() {
            self.first_error = self.try_write(bytes).await.err();
        }
    }

    async fn try_write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written_bytes += bytes.len() as u64;
        if self.written_bytes > self.max_bytes {
            let max_mb = self.max_bytes / MEBIBYTE;
            return Err(ErrorKind::TooLarge.with_message(format!(
                "the variables take more than {max_mb} MiB, twice limits.memory_mb"
            )));
        }
        if !(self.has_disk_capacity)(bytes.len() as u64) {
            return Err(ErrorKind::QuotaExceeded
                .with_message("the server's disk has no room for a snapshot"));
        }
        self.file.write_all(bytes).await.context("write a snapshot")
    }

    /// Returns the complete file, which is deleted when the path is dropped.
    pub(crate) async fn finish(mut self) -> Result<TempPath> {
        self.first_error.map_or(Ok(()), Err)?;
        self.file.flush().await.context("write a snapshot")?;
        Ok(self.path)
    }
}
