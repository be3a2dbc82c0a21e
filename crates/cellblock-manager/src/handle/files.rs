//! The operations on a session's files. None of them wakes the session.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cellblock_model::{AuditEvent, Result};
use cellblock_workspace::{Entry, FileEvent, FileInfo, FilePath, Opened, Page, Storage, Upload};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use serde_json::json;

use super::SessionHandle;
use crate::session::{ActivityGuard, open_storage};

/// The idle timeout is suspended while a caller with write access holds this, or a transfer from it.
#[derive(Clone)]
pub struct Files {
    handle: SessionHandle,
    storage: Arc<Storage>,
    _activity: Option<Arc<ActivityGuard>>,
}

pub enum Download {
    /// Hold `files` until the file has been read.
    File {
        file: File,
        info: FileInfo,
        files: Files,
    },
    /// A directory, as a zip archive.
    Archive(BoxStream<'static, io::Result<Bytes>>),
}

/// The file appears when the upload is committed. Dropping the upload discards it.
pub struct FileUpload {
    upload: Upload,
    files: Files,
}

impl Files {
    pub(super) fn open(handle: &SessionHandle) -> Result<Self> {
        Ok(Self {
            _activity: handle.begin_read()?.map(Arc::new),
            storage: open_storage(&handle.session)?,
            handle: handle.clone(),
        })
    }

    pub async fn list_files(
        &self,
        directory: Option<FilePath>,
        after: Option<String>,
        limit: usize,
    ) -> Result<Page> {
        Ok(self.storage.list_files(directory, after, limit).await?)
    }

    /// Lists a directory to `depth` levels, including directories and symlinks.
    pub async fn list_entries(&self, path: &FilePath, depth: usize) -> Result<Vec<Entry>> {
        Ok(self.storage.list_entries(path, depth).await?)
    }

    pub async fn stat(&self, path: &FilePath) -> Result<Entry> {
        Ok(self.storage.stat(path).await?)
    }

    pub async fn download(&self, path: &FilePath) -> Result<Download> {
        let files = self.clone();
        let download = match self.storage.open_file(path).await? {
            Opened::File { file, info } => Download::File { file, info, files },
            Opened::Directory => {
                let chunks = self.storage.stream_archive(path).await?;
                // The walk skips deleted files, so a truncated archive would otherwise appear complete.
                let fail_if_deleted = move |chunk| {
                    files
                        .handle
                        .session
                        .state
                        .check_exists()
                        .map_err(io::Error::other)
                        .and(chunk)
                };
                Download::Archive(chunks.map(fail_if_deleted).boxed())
            }
        };
        self.handle.audit_event(
            AuditEvent::FileDownloaded,
            json!({"path": path.to_string()}),
        );
        Ok(download)
    }

    /// Changes beneath a directory. The stream does not suspend the idle timeout.
    pub async fn watch(
        &self,
        path: &FilePath,
        recursive: bool,
    ) -> Result<impl Stream<Item = Result<FileEvent>> + Send + use<>> {
        Ok(self
            .storage
            .watch(path, recursive)
            .await?
            .map(|event| Ok(event?)))
    }

    pub async fn start_upload(&self, path: &FilePath, length: Option<u64>) -> Result<FileUpload> {
        self.handle.caller.require_write()?;
        Ok(FileUpload {
            upload: self.storage.start_upload(path, length).await?,
            files: self.clone(),
        })
    }

    /// Removes a file, or a directory recursively.
    pub async fn remove(&self, path: &FilePath) -> Result<()> {
        self.handle.caller.require_write()?;
        self.storage.remove(path).await?;
        self.handle
            .publish_event(AuditEvent::FileRemoved, json!({"path": path.to_string()}));
        Ok(())
    }

    pub async fn rename(&self, from: &FilePath, to: &FilePath) -> Result<Entry> {
        self.handle.caller.require_write()?;
        let entry = self.storage.rename(from, to).await?;
        self.handle.publish_event(
            AuditEvent::FileRenamed,
            json!({"from": from.to_string(), "path": to.to_string()}),
        );
        Ok(entry)
    }

    pub async fn create_directory(&self, path: &FilePath) -> Result<Entry> {
        self.handle.caller.require_write()?;
        let entry = self.storage.create_directory(path).await?;
        self.handle.publish_event(
            AuditEvent::DirectoryCreated,
            json!({"path": path.to_string()}),
        );
        Ok(entry)
    }
}

impl FileUpload {
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        Ok(self.upload.write(bytes).await?)
    }

    pub async fn commit(self) -> Result<FileInfo> {
        let info = self.upload.commit().await?;
        self.files.handle.publish_event(
            AuditEvent::FileUploaded,
            json!({"path": info.path, "size": info.size}),
        );
        Ok(info)
    }
}
