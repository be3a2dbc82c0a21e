//! Atomic uploads: data is written to an `O_TMPFILE` file, which is linked at its path when
//! complete.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags};
use tokio::task::JoinHandle;

use super::error::{Error, Result, ignore_missing};
use super::handle::{Handle, format_fd_path, get_file_type, set_owner};
use super::info::FileInfo;
use super::path::FilePath;
use super::quota::Reservation;
use super::resolve::{Location, Lookup};
use super::slow_to_drop::SlowToDrop;
use super::storage::Storage;
use cellblock_model::tasks::join;

/// One batch is written to disk while the next is buffered.
const BATCH_BYTES: usize = 1 << 20;
/// `linkat` cannot replace a file, so the upload is linked under this name, which the jail cannot
/// see, and then renamed.
const STAGING_NAME: &str = "upload";

/// An upload in progress. Dropping it discards the data.
pub struct Upload {
    storage: Arc<Storage>,
    path: FilePath,
    expected: Option<u64>,
    received: u64,
    batch: Vec<u8>,
    write_task: Option<JoinHandle<Result<()>>>,
    sink: Arc<Mutex<Sink>>,
}

struct Sink {
    file: SlowToDrop<File>,
    reservation: Reservation,
    written: u64,
}

impl Storage {
    /// Starts an upload. If `expected_len` is set, the quota is checked immediately, and any other
    /// length is an error.
    pub async fn start_upload(
        self: &Arc<Self>,
        path: &FilePath,
        expected_len: Option<u64>,
    ) -> Result<Upload> {
        self.run_blocking(path, move |storage, path| {
            match storage.resolver.resolve(path, Lookup::FOLLOW) {
                Ok(location) => _ = select_mode(&location, path)?,
                // Missing parents are created on commit.
                Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            let reservation = Reservation::new(&storage.quota, expected_len.unwrap_or(0))?;
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            let file = fs::openat(&**storage, ".", flags, Mode::RUSR | Mode::WUSR)?;
            let sink = Sink {
                file: SlowToDrop::new(file.into()),
                reservation,
                written: 0,
            };
            Ok(Upload {
                storage: Arc::clone(storage),
                path: path.clone(),
                expected: expected_len,
                received: 0,
                batch: Vec::new(),
                write_task: None,
                sink: Arc::new(Mutex::new(sink)),
            })
        })
        .await
    }
}

impl Upload {
    /// A write error may be reported by a later call, at the latest by [`Self::commit`].
    pub async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.received += bytes.len() as u64;
        if let Some(expected) = self.expected.filter(|&expected| self.received > expected) {
            let received = self.received;
            return Err(Error::LengthMismatch { expected, received });
        }
        for chunk in bytes.chunks(BATCH_BYTES) {
            if self.batch.len() + chunk.len() > BATCH_BYTES {
                self.finish_writing().await?;
                let batch = std::mem::replace(&mut self.batch, Vec::with_capacity(BATCH_BYTES));
                let (storage, sink) = (Arc::clone(&self.storage), Arc::clone(&self.sink));
                let write = move || sink.lock().append(&storage, &batch);
                self.write_task = Some(tokio::task::spawn_blocking(write));
            }
            self.batch.extend_from_slice(chunk);
        }
        Ok(())
    }

    async fn finish_writing(&mut self) -> Result<()> {
        let Some(write_task) = &mut self.write_task else {
            return Ok(());
        };
        let outcome = join(write_task).await;
        self.write_task = None;
        outcome.map_err(|error| error.with_path(&self.path))
    }

    /// Creates the parents and renames the file to its path. A replaced file's mode is preserved.
    pub async fn commit(mut self) -> Result<FileInfo> {
        self.finish_writing().await?;
        let expected = self.expected.unwrap_or(self.received);
        let (sink, batch) = (self.sink, self.batch);
        let commit = self.storage.run_blocking(&self.path, move |storage, path| {
            let sink = &mut *sink.lock();
            sink.append(storage, &batch)?;
            // This also detects a caller that continued after a failed or cancelled write.
            let received = sink.written;
            if received != expected || self.received != expected {
                return Err(Error::LengthMismatch { expected, received });
            }
            sink.reservation
                .commit(|| publish(storage, &sink.file, path))?;
            Ok(FileInfo::new(path.to_string(), &fs::fstat(&*sink.file)?))
        });
        commit.await
    }
}

impl Sink {
    fn append(&mut self, storage: &Storage, bytes: &[u8]) -> Result<()> {
        let total = self.written + bytes.len() as u64;
        self.reservation.grow_to(total)?;
        storage.quota.check_reserve(bytes.len() as u64)?;
        (&*self.file).write_all(bytes)?;
        self.written = total;
        Ok(())
    }
}

fn publish(storage: &Storage, file: &File, path: &FilePath) -> Result<()> {
    let location = storage
        .resolver
        .resolve(path, Lookup::FOLLOW.with_parent_creation())?;
    fs::fchmod(file, select_mode(&location, path)?)?;
    set_owner(file, storage.owner())?;

    // `flock` on the directory serializes use of `STAGING_NAME`. A mutex would not, because
    // resuming a session opens a second `Storage`.
    let lock_file = Handle::duplicate(storage)?.reopen_for_reading()?;
    lock_file.lock()?;
    // The name remains if a server was killed between `linkat` and `renameat`.
    let clear_staging = || _ = fs::unlinkat(storage, STAGING_NAME, AtFlags::empty());
    clear_staging();
    let follow = AtFlags::SYMLINK_FOLLOW;
    fs::linkat(CWD, format_fd_path(file), storage, STAGING_NAME, follow)?;
    let Location { directory, name } = location;
    let renamed = directory
        .run_with_access(|directory| fs::renameat(storage, STAGING_NAME, directory, &name));
    Ok(renamed.inspect_err(|_| clear_staging())?)
}

/// Returns the mode for a file uploaded to `location`. Fails if the existing entry is not a regular
/// file.
fn select_mode(location: &Location, path: &FilePath) -> Result<Mode> {
    match ignore_missing(location.directory.stat_child(&location.name))? {
        None => Ok(Mode::from_raw_mode(0o644)),
        Some(old) if get_file_type(&old) == FileType::RegularFile => {
            Ok(Mode::from_raw_mode(old.st_mode & 0o777))
        }
        Some(_) => Err(Error::NotAFile(path.to_string())),
    }
}
