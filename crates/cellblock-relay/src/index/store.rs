//! The on-disk LRU cache: one flat directory. Its capacity includes entries that are being written.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use hyper::StatusCode;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};
use tokio::task::{JoinError, spawn_blocking};

use crate::http::HttpError;

const ENTRY_PREFIX: &str = "entry-";
const PENDING_PREFIX: &str = "draft-";
/// Sizes are rounded up to blocks, so that the capacity also bounds the number of entries.
const BLOCK_BYTES: u64 = 4096;
const MAX_CHUNKS_PER_WRITE: usize = 16;

/// A cache key. It is a digest, so that no text from a jail or an index becomes part of a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub(super) fn from_parts(parts: &[&str]) -> Self {
        Self(Sha256::digest(parts.join("\0")).into())
    }

    fn filename(self) -> String {
        format!("{ENTRY_PREFIX}{}", hex::encode(self.0))
    }
}

pub(super) struct Entry {
    pub(super) file: Arc<File>,
    pub(super) length: u64,
    pub(super) modified_at: SystemTime,
}

/// The entries on disk, ordered by last use.
#[derive(Default)]
struct LruIndex {
    entries: HashMap<String, (u64, u64)>,
    names_by_use: BTreeMap<u64, String>,
    use_count: u64,
    entry_bytes: u64,
    pending_bytes: u64,
}

impl LruIndex {
    fn record_use(&mut self, name: String, length: u64) {
        self.remove_entry(&name);
        let bytes = round_up_to_blocks(length);
        self.use_count += 1;
        self.entry_bytes += bytes;
        self.names_by_use.insert(self.use_count, name.clone());
        self.entries.insert(name, (self.use_count, bytes));
    }

    fn remove_entry(&mut self, name: &str) {
        if let Some((last_use, bytes)) = self.entries.remove(name) {
            self.names_by_use.remove(&last_use);
            self.entry_bytes -= bytes;
        }
    }
}

fn round_up_to_blocks(length: u64) -> u64 {
    length
        .max(1)
        .div_ceil(BLOCK_BYTES)
        .saturating_mul(BLOCK_BYTES)
}

/// Every method blocks on the disk, except those that are `async`.
pub(super) struct Store {
    directory: PathBuf,
    capacity_bytes: u64,
    lru: Mutex<LruIndex>,
}

impl Store {
    /// Temporary files left by a crash are counted as entries, and are eventually evicted.
    pub(super) fn new(directory: &Path, capacity_bytes: u64) -> io::Result<Arc<Self>> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let mut existing_entries = Vec::new();
        for item in fs::read_dir(directory)? {
            let item = item?;
            if let (Ok(name), Ok(metadata)) = (item.file_name().into_string(), item.metadata())
                && (name.starts_with(ENTRY_PREFIX) || name.starts_with(PENDING_PREFIX))
            {
                existing_entries.push((metadata.atime(), name, metadata.len()));
            }
        }
        existing_entries.sort_unstable();
        let mut lru = LruIndex::default();
        for (_, name, length) in existing_entries {
            lru.record_use(name, length);
        }
        Ok(Arc::new(Self {
            directory: directory.to_owned(),
            capacity_bytes,
            lru: Mutex::new(lru),
        }))
    }

    pub(super) async fn open_entry(self: &Arc<Self>, key: Key) -> Result<Option<Entry>, HttpError> {
        let store = self.clone();
        spawn_blocking(move || {
            let name = key.filename();
            // The lock prevents opening an entry while it is being evicted.
            let mut lru = store.lru.lock();
            let file = match File::open(store.directory.join(&name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                opened => opened?,
            };
            let metadata = file.metadata()?;
            lru.record_use(name, metadata.len());
            Ok(Some(Entry {
                file: Arc::new(file),
                length: metadata.len(),
                modified_at: metadata.modified()?,
            }))
        })
        .await?
    }

    pub(super) async fn remove(self: &Arc<Self>, key: Key) -> Result<(), HttpError> {
        let store = self.clone();
        Ok(spawn_blocking(move || store.evict(&mut store.lru.lock(), &key.filename())).await?)
    }

    pub(super) async fn create_entry(self: &Arc<Self>) -> Result<PendingEntry, HttpError> {
        let store = self.clone();
        spawn_blocking(move || {
            let (file, path) = NamedTempFile::with_prefix_in(PENDING_PREFIX, &store.directory)
                // The original message contains a host path, which a jail must not see.
                .map_err(|error| io::Error::from(error.kind()))?
                .into_parts();
            Ok(PendingEntry {
                store,
                file: Arc::new(file),
                path: Some(path),
                length: 0,
                reserved: 0,
                hasher: Sha256::new(),
            })
        })
        .await?
    }

    pub(super) fn check_fits(&self, bytes: u64) -> Result<(), HttpError> {
        if bytes <= self.capacity_bytes {
            return Ok(());
        }
        let cause = format!(
            "the package cache holds {} bytes, and downloads need {bytes}",
            self.capacity_bytes
        );
        Err(HttpError::new(StatusCode::INSUFFICIENT_STORAGE, cause))
    }

    fn reserve(&self, bytes: u64) -> Result<(), HttpError> {
        let mut lru = self.lru.lock();
        self.check_fits(lru.pending_bytes + bytes)?;
        lru.pending_bytes += bytes;
        while lru.entry_bytes + lru.pending_bytes > self.capacity_bytes
            && let Some((_, oldest)) = lru.names_by_use.pop_first()
        {
            self.evict(&mut lru, &oldest);
        }
        Ok(())
    }

    /// Also truncates the file. Otherwise a slow reader would keep its blocks allocated beyond the
    /// capacity.
    fn evict(&self, lru: &mut LruIndex, name: &str) {
        lru.remove_entry(name);
        let path = self.directory.join(name);
        let result = File::options().write(true).open(&path).and_then(|file| {
            fs::remove_file(&path)?;
            file.set_len(0)
        });
        if let Err(error) = result
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%error, path = %path.display(), "cannot evict from the package cache");
        }
    }
}

/// An entry that is being written. It is deleted on drop unless it is committed.
pub(super) struct PendingEntry {
    pub(super) file: Arc<File>,
    pub(super) length: u64,
    store: Arc<Store>,
    path: Option<TempPath>,
    reserved: u64,
    hasher: Sha256,
}

impl PendingEntry {
    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), HttpError> {
        let length = self.length + bytes.len() as u64;
        self.store
            .reserve(round_up_to_blocks(length) - self.reserved)?;
        self.reserved = round_up_to_blocks(length);
        self.file.write_all(bytes)?;
        self.hasher.update(bytes);
        self.length = length;
        Ok(())
    }

    /// Appends `body`. `on_write` is called after each write, and its error aborts the download.
    pub(super) async fn download(
        mut self,
        body: impl Stream<Item = Result<Bytes, HttpError>> + Unpin,
        on_write: impl Fn(&Self) -> Result<(), HttpError>,
    ) -> Result<Self, HttpError> {
        let mut batches = body.ready_chunks(MAX_CHUNKS_PER_WRITE);
        while let Some(chunks) = batches.next().await {
            self = spawn_blocking(move || {
                chunks
                    .into_iter()
                    .try_for_each(|chunk| self.append(&chunk?))
                    .map(|()| self)
            })
            .await??;
            on_write(&self)?;
        }
        Ok(self)
    }

    pub(super) fn compute_sha256(&self) -> String {
        hex::encode(self.hasher.clone().finalize())
    }

    /// Atomically and durably stores this entry under `key`.
    pub(super) fn commit(mut self, key: Key) -> Result<(), HttpError> {
        let Some(path) = self.path.take() else {
            return Ok(());
        };
        self.file.sync_data()?;
        let mut lru = self.store.lru.lock();
        path.persist(self.store.directory.join(key.filename()))
            .map_err(|failed| failed.error)?;
        lru.record_use(key.filename(), self.length);
        lru.pending_bytes -= std::mem::take(&mut self.reserved);
        Ok(())
    }
}

impl Drop for PendingEntry {
    fn drop(&mut self) {
        if self.path.is_some() {
            // Truncate as in `evict`. On failure, the blocks are freed when the last reader closes
            // the file.
            let _ = self.file.set_len(0);
        }
        self.store.lru.lock().pending_bytes -= self.reserved;
    }
}

impl From<io::Error> for HttpError {
    fn from(error: io::Error) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("the package cache failed: {error}"),
        )
    }
}

impl From<JoinError> for HttpError {
    fn from(error: JoinError) -> Self {
        io::Error::from(error).into()
    }
}
