//! A content-addressed cache of immutable directories, shared between servers.
//!
//! An entry is built under a temporary name and then renamed, so an existing entry is always
//! complete. Its users hold a shared `flock` on the directory, which prevents its eviction.
//! A pin (see [`pin`]) prevents it persistently.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use crate::error::{Result, map_cache_error};
use crate::pin;

const UNUSED_ENTRY_TTL: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const BUILD_LOCK_FILENAME: &str = ".lock";
const TEMPORARY_PREFIX: &str = ".unfinished-";

/// Returns a hash of `parts`, for use as an entry's name.
pub(crate) fn compute_key<Part: AsRef<[u8]>>(parts: impl IntoIterator<Item = Part>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..10])
}

/// A complete entry, which is not evicted until this value is dropped.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    _lock: File,
}

impl Entry {
    /// Opens `path`, which must be another entry of this entry's store.
    pub(crate) fn open_sibling(&self, path: &Path) -> io::Result<Self> {
        let store = self.path.parent().unwrap_or(&self.path);
        let is_key = |name: &OsStr| !name.as_encoded_bytes().starts_with(b".");
        if path.parent() != Some(store)
            || !path.file_name().is_some_and(is_key)
            || path.is_symlink()
        {
            let message = format!("expected an entry of the cache {}", store.display());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        open_entry(path)
    }

    /// Prevents this entry's eviction by any process for as long as `referrer` exists.
    pub(crate) fn pin(&self, referrer: &Path) -> Result<()> {
        let referrer = fs::canonicalize(referrer).map_err(map_cache_error("resolve", referrer))?;
        let name = compute_key([referrer.as_os_str().as_encoded_bytes()]);
        pin::create_pin(&self.path, &name, &referrer).map_err(map_cache_error("pin", &self.path))
    }
}

/// Returns the entry `key` of `store`. If it is missing, `build` is called with an empty directory.
pub(crate) fn get_or_build(
    store: &Path,
    key: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<Entry> {
    let path = store.join(key);
    if let Ok(entry) = open_entry(&path) {
        return Ok(entry);
    }
    let _build_lock = acquire_build_lock(store).map_err(map_cache_error("write to", store))?;
    if !path.exists() {
        evict_expired_entries(store);
        // Mode 0700 until the build is complete, because build files may hold credentials.
        let build_directory = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(store)
            .map_err(map_cache_error("write to", store))?;
        build(build_directory.path())?;
        fs::set_permissions(&build_directory, Permissions::from_mode(0o755))
            .and_then(|()| fs::rename(&build_directory, &path))
            .map_err(map_cache_error("create", &path))?;
    }
    open_entry(&path).map_err(map_cache_error("open", &path))
}

fn open_entry(path: &Path) -> io::Result<Entry> {
    let directory = File::open(path)?;
    directory.lock_shared()?;
    if directory.metadata()?.ino() != fs::metadata(path)?.ino() {
        // The entry was evicted while `lock_shared` was blocked.
        return Err(io::ErrorKind::NotFound.into());
    }
    // This fails in a read-only cache, where nothing is evicted.
    let _ = directory.set_modified(SystemTime::now());
    Ok(Entry {
        path: path.to_owned(),
        _lock: directory,
    })
}

fn acquire_build_lock(store: &Path) -> io::Result<File> {
    fs::create_dir_all(store)?;
    let lock = File::create(store.join(BUILD_LOCK_FILENAME))?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            eprintln!("Waiting for another build in {}", store.display());
            lock.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(lock)
}

/// Removes interrupted builds and expired entries. The caller must hold the build lock.
fn evict_expired_entries(store: &Path) {
    for entry in fs::read_dir(store).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let outcome = match name.to_string_lossy().as_ref() {
            BUILD_LOCK_FILENAME => continue,
            name if name.starts_with(TEMPORARY_PREFIX) => fs::remove_dir_all(entry.path()),
            name => remove_if_unused(
                &entry.path(),
                &store.join(format!("{TEMPORARY_PREFIX}{name}")),
            ),
        };
        if let Err(error) = outcome {
            tracing::warn!("cannot remove {}: {error}", entry.path().display());
        }
    }
}

fn remove_if_unused(path: &Path, temporary_path: &Path) -> io::Result<()> {
    let directory = File::open(path)?;
    if directory.try_lock().is_err() || pin::is_pinned(path)? {
        return Ok(());
    }
    if directory
        .metadata()?
        .modified()?
        .elapsed()
        .unwrap_or_default()
        > UNUSED_ENTRY_TTL
    {
        // Rename first, so that a partially removed entry is never used.
        fs::rename(path, temporary_path)?;
        fs::remove_dir_all(temporary_path)?;
    }
    Ok(())
}

/// Creates the parent directories, writes the file and calls `fdatasync`.
pub(crate) fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let attempt = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = File::create(path)?;
        file.write_all(contents.as_ref())?;
        file.sync_data()
    };
    attempt().map_err(map_cache_error("write", path))
}

/// Recursively sets mode 0755 or 0644, regardless of the umask, and changes the owner to `owner`.
pub(crate) fn set_shared_permissions(path: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let metadata = fs::symlink_metadata(path).map_err(map_cache_error("read", path))?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path).map_err(map_cache_error("read", path))? {
            set_shared_permissions(&entry.map_err(map_cache_error("read", path))?.path(), owner)?;
        }
    }
    if !metadata.is_symlink() {
        let is_executable = metadata.mode() & 0o100 != 0;
        let mode = if is_executable { 0o755 } else { 0o644 };
        fs::set_permissions(path, Permissions::from_mode(mode))
            .map_err(map_cache_error("set the permissions of", path))?;
    }
    if let Some((user, group)) = owner {
        std::os::unix::fs::lchown(path, Some(user), Some(group))
            .map_err(map_cache_error("change the owner of", path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::Error;

    fn create_entry(store: &Path, key: &str) -> Entry {
        get_or_build(store, key, |directory| {
            write_file(&directory.join("file"), key)
        })
        .unwrap()
    }

    fn expire_entry(path: &Path) {
        let long_ago = SystemTime::now() - 2 * UNUSED_ENTRY_TTL;
        File::open(path).unwrap().set_modified(long_ago).unwrap();
    }

    #[test]
    fn concurrent_callers_share_one_build() {
        let store = tempfile::tempdir().unwrap();
        let builds = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = get_or_build(store.path(), "key", |directory| {
                        builds.fetch_add(1, Ordering::Relaxed);
                        write_file(&directory.join("file"), "whole")
                    });
                    assert_eq!(
                        fs::read(entry.unwrap().path.join("file")).unwrap(),
                        b"whole"
                    );
                });
            }
        });
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn a_failed_build_leaves_no_entry() {
        let store = tempfile::tempdir().unwrap();
        let failed = get_or_build(store.path(), "key", |directory| {
            write_file(&directory.join("half"), "")?;
            Err(Error::NoCacheDirectory)
        });
        assert!(failed.is_err());
        assert!(!create_entry(store.path(), "key").path.join("half").exists());
    }

    #[test]
    fn build_evicts_only_expired_and_interrupted_entries() {
        let store = tempfile::tempdir().unwrap();
        let recent = create_entry(store.path(), "recent").path;
        let in_use = create_entry(store.path(), "in-use");
        let unused = create_entry(store.path(), "unused").path;
        let interrupted = store.path().join(format!("{TEMPORARY_PREFIX}build"));
        write_file(&interrupted.join("half"), "").unwrap();
        expire_entry(&in_use.path);
        expire_entry(&unused);

        create_entry(store.path(), "new");

        assert!(recent.exists() && in_use.path.exists());
        assert!(!unused.exists() && !interrupted.exists());
    }

    #[test]
    fn a_pin_prevents_eviction_while_its_referrer_exists() {
        let store = tempfile::tempdir().unwrap();
        let referrers = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let entry = create_entry(store.path(), "pinned");
        for referrer in referrers.iter().chain(&referrers) {
            entry.pin(referrer.path()).unwrap();
        }
        let path = entry.path.clone();
        drop(entry);
        expire_entry(&path);

        for referrer in referrers {
            evict_expired_entries(store.path());
            assert!(path.exists());
            referrer.close().unwrap();
        }
        evict_expired_entries(store.path());
        assert!(!path.exists());
    }

    #[test]
    fn an_opened_sibling_is_not_evicted() {
        let store = tempfile::tempdir().unwrap();
        let path = create_entry(store.path(), "earlier").path;
        let _sibling = create_entry(store.path(), "current")
            .open_sibling(&path)
            .unwrap();
        expire_entry(&path);
        evict_expired_entries(store.path());
        assert!(path.exists());
    }

    #[test]
    fn key_depends_on_part_boundaries() {
        assert_ne!(compute_key(["ab", "c"]), compute_key(["a", "bc"]));
    }
}
