//! The last known state of a workspace, and the scan that updates it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{FileType, Stat};

use super::log::{Change, ChangeLog};
use super::watcher::Subscription;
use crate::error::ignore_missing;
use crate::handle::{Handle, get_file_type};
use crate::info::get_size;
use crate::path::{Area, is_within_path_limits};
use crate::storage::Storage;

/// Tools' cache directories, which are not tracked.
const IGNORED_DIRECTORIES: [&str; 7] = [
    "__pycache__",
    ".cache",
    ".ipynb_checkpoints",
    ".ipython",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
];
/// The index's memory limit for each inode of the quota. Only long names reach it.
const BYTES_PER_INODE: u64 = 384;
const BYTES_PER_ENTRY: u64 = 96;
/// The coarsest resolution of file timestamps: one jiffy at `HZ=100`.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_millis(10);

pub(super) struct FileIndex {
    storage: Arc<Storage>,
    subscription: Subscription,
    /// In path order, each directory is followed by all its descendants.
    directories: BTreeMap<PathBuf, IndexedDirectory>,
    watched: HashMap<i32, PathBuf>,
    /// Directories that must be read in full on every scan.
    unwatched: HashSet<PathBuf>,
    logs: Vec<Weak<Mutex<ChangeLog>>>,
    bytes: u64,
    has_found_change: bool,
}

#[derive(Default)]
struct IndexedDirectory {
    watch: Option<i32>,
    files: HashMap<OsString, Version>,
    subdirectories: HashSet<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
struct Version {
    inode: u64,
    size: u64,
    modified: (i64, u32),
}

impl Version {
    fn from_stat(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: get_size(stat),
            modified: (stat.st_mtime, stat.st_mtime_nsec as u32),
        }
    }
}

/// The names to scan, each with whether its content is known to have changed.
type PendingNames = HashMap<OsString, bool>;
/// The directories to scan. Parents are ordered before their children.
type PendingScans = BTreeMap<PathBuf, PendingNames>;

impl FileIndex {
    pub(super) fn new(storage: Arc<Storage>, subscription: Subscription) -> Self {
        Self {
            storage,
            subscription,
            directories: BTreeMap::from([(PathBuf::new(), IndexedDirectory::default())]),
            watched: HashMap::new(),
            unwatched: HashSet::from([PathBuf::new()]),
            logs: Vec::new(),
            bytes: 0,
            has_found_change: false,
        }
    }

    /// Starts a log that receives every change found from now on.
    pub(super) fn open_log(&mut self) -> Arc<Mutex<ChangeLog>> {
        let log = Arc::default();
        self.logs.retain(|log| log.strong_count() > 0);
        self.logs.push(Arc::downgrade(&log));
        log
    }

    pub(super) fn is_current(&self) -> bool {
        self.unwatched.is_empty() && !self.subscription.has_events()
    }

    /// Rescans the entries that may have changed. Blocks.
    pub(super) fn refresh(&mut self) {
        let events = self.subscription.take_events();
        let mut pending_scans: PendingScans = (events.touched.into_iter())
            .filter_map(|(watch, names)| Some((self.watched.get(&watch)?.clone(), names)))
            .collect();
        let lost = events
            .lost
            .iter()
            .filter_map(|lost| self.watched.remove(lost));
        self.unwatched.extend(lost);
        if events.overflowed {
            self.unwatched.extend(self.directories.keys().cloned());
        }
        for path in &self.unwatched {
            pending_scans.entry(path.clone()).or_default();
        }

        self.has_found_change = false;
        while let Some((path, names)) = pending_scans.pop_first() {
            if self.directories.contains_key(&path)
                && let Err(error) = self.scan_directory(&path, names, &mut pending_scans)
            {
                tracing::debug!(%error, "cannot read a directory of a workspace");
                self.unwatched.insert(path);
            }
        }
        // A scan detects a rewrite only by its mtime, so the next write must get a later timestamp.
        if self.has_found_change && !self.unwatched.is_empty() {
            std::thread::sleep(TIMESTAMP_RESOLUTION);
        }
    }

    fn scan_directory(
        &mut self,
        path: &Path,
        mut names: PendingNames,
        pending_scans: &mut PendingScans,
    ) -> io::Result<()> {
        let Some(handle) =
            ignore_missing(self.storage.resolver.open_area(Area::Home)?.descend(path))?
        else {
            self.remove_directory(path);
            return Ok(());
        };
        // Add the watch before reading the directory, so that no change in between is missed.
        if !self.renew_watch(path, &handle) {
            let known = &self.directories[path];
            let known = known.files.keys().chain(&known.subdirectories).cloned();
            let present = ignore_missing(handle.list_names())?.unwrap_or_default();
            for name in known.chain(present) {
                names.entry(name).or_default();
            }
        }
        for (name, is_known_changed) in names {
            let child = path.join(&name);
            let stat =
                ignore_missing(handle.stat_child(&name))?.filter(|_| is_within_path_limits(&child));
            let of_kind = |kind| stat.as_ref().filter(|stat| get_file_type(stat) == kind);
            let version = of_kind(FileType::RegularFile).map(Version::from_stat);
            self.update_file(path, &name, version, is_known_changed);
            if of_kind(FileType::Directory).is_some()
                && !IGNORED_DIRECTORIES.iter().any(|cache| name == *cache)
            {
                self.add_directory(path, name);
                pending_scans.entry(child).or_default();
            } else if self.directories[path].subdirectories.contains(&name) {
                self.remove_directory(&child);
            }
        }
        Ok(())
    }

    /// Returns whether this inode has been watched at `path` continuously since the last scan.
    fn renew_watch(&mut self, path: &Path, handle: &Handle) -> bool {
        let watch = self.subscription.watch(handle);
        let was_unwatched = self.unwatched.remove(path);
        let old = std::mem::replace(&mut self.get_directory_mut(path).watch, watch);
        if old != watch {
            self.release_watch(old, path);
        }
        let Some(watch) = watch else {
            self.unwatched.insert(path.to_owned());
            return false;
        };
        let watched_at = self.watched.insert(watch, path.to_owned());
        !was_unwatched && watched_at.as_deref() == Some(path)
    }

    /// A watch follows its inode across renames, so it may now belong to another path.
    fn release_watch(&mut self, watch: Option<i32>, path: &Path) {
        if let Some(watch) = watch
            && self.watched.get(&watch).is_some_and(|at| at == path)
        {
            self.watched.remove(&watch);
            self.subscription.unwatch(watch);
        }
    }

    fn get_directory_mut(&mut self, path: &Path) -> &mut IndexedDirectory {
        let directory = self.directories.get_mut(path);
        directory.expect("only indexed directories are scanned")
    }

    fn update_file(
        &mut self,
        path: &Path,
        name: &OsStr,
        now: Option<Version>,
        is_known_changed: bool,
    ) {
        let before = self.get_directory_mut(path).files.get(name).copied();
        let change = match (before, now) {
            (None, Some(_)) if self.try_reserve_memory(estimate_file_bytes(name)) => {
                Change::Created
            }
            (Some(before), Some(now)) if is_known_changed || before != now => Change::Modified,
            (Some(_), None) => Change::Deleted,
            _ => return,
        };
        if let Some(now) = now {
            self.get_directory_mut(path)
                .files
                .insert(name.to_owned(), now);
        } else {
            self.get_directory_mut(path).files.remove(name);
            self.bytes -= estimate_file_bytes(name);
        }
        self.record(&path.join(name), change, now.map_or(0, |now| now.size));
    }

    fn add_directory(&mut self, parent: &Path, name: OsString) {
        let path = parent.join(&name);
        if !self.directories.contains_key(&path)
            && self.try_reserve_memory(estimate_directory_bytes(&path))
        {
            self.get_directory_mut(parent).subdirectories.insert(name);
            self.directories.insert(path, IndexedDirectory::default());
        }
    }

    /// Removes `root` and its descendants from the index, and records their files as deleted.
    fn remove_directory(&mut self, root: &Path) {
        let (Some(parent), Some(name)) = (root.parent(), root.file_name()) else {
            return;
        };
        self.get_directory_mut(parent).subdirectories.remove(name);
        let range = (Bound::Included(root), Bound::Unbounded);
        let descendants: Vec<_> = (self.directories.range::<Path, _>(range))
            .map(|(path, _)| path.clone())
            .take_while(|path| path.starts_with(root))
            .collect();
        for path in descendants {
            let directory = self.directories.remove(&path).unwrap_or_default();
            self.release_watch(directory.watch, &path);
            self.unwatched.remove(&path);
            self.bytes -= estimate_directory_bytes(&path);
            for name in directory.files.into_keys() {
                self.bytes -= estimate_file_bytes(&name);
                self.record(&path.join(name), Change::Deleted, 0);
            }
        }
    }

    fn try_reserve_memory(&mut self, bytes: u64) -> bool {
        let limit = self.storage.quota.limit().inodes;
        let fits = self.bytes + bytes <= limit.saturating_mul(BYTES_PER_INODE);
        if fits {
            self.bytes += bytes;
        }
        fits
    }

    fn record(&mut self, path: &Path, change: Change, size: u64) {
        self.has_found_change = true;
        for log in self.logs.iter().filter_map(Weak::upgrade) {
            log.lock().record(path, change, size);
        }
    }
}

impl Drop for FileIndex {
    fn drop(&mut self) {
        for &watch in self.watched.keys() {
            self.subscription.unwatch(watch);
        }
    }
}

fn estimate_file_bytes(name: &OsStr) -> u64 {
    BYTES_PER_ENTRY + name.len() as u64
}

/// A directory's path is stored in three collections.
fn estimate_directory_bytes(path: &Path) -> u64 {
    3 * estimate_file_bytes(path.as_os_str())
}
