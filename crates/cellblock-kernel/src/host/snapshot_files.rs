//! The paths that hold one kernel's state.
//!
//! A file's name records whether it is up to date. Changing that is a `rename(2)`, which needs no
//! free disk space.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use tempfile::TempPath;

#[derive(Clone)]
pub struct StateFiles {
    /// Each path is a directory.
    pub image: SnapshotFiles,
    pub pickle: SnapshotFiles,
}

impl StateFiles {
    pub fn has_saved_state(&self) -> bool {
        self.image
            .find_newest()
            .or(self.pickle.find_newest())
            .is_some()
    }

    pub fn remove_all(&self) {
        self.image.remove_all();
        self.pickle.remove_all();
    }
}

/// The host chooses the paths, which must all be in one directory.
#[derive(Clone)]
pub struct SnapshotFiles {
    /// Matches the kernel's variables.
    pub current: PathBuf,
    /// The name of `current` once a request has run since it was written.
    pub stale: PathBuf,
    /// The last snapshot that could not be loaded completely. Only the user reads it.
    pub backup: PathBuf,
}

impl SnapshotFiles {
    pub fn find_newest(&self) -> Option<&Path> {
        let paths = [self.current.as_path(), self.stale.as_path()];
        paths.into_iter().find(|path| path.exists())
    }

    pub fn remove_all(&self) {
        self.remove_restorable();
        remove_path(&self.backup);
    }

    pub(crate) fn directory(&self) -> &Path {
        self.current
            .parent()
            .expect("a file has a parent directory")
    }

    /// The modification time of the newest snapshot, if that one is stale.
    pub(crate) fn get_stale_time(&self) -> Option<Timestamp> {
        let path = self.find_newest().filter(|path| *path == self.stale)?;
        path.metadata().ok()?.modified().ok()?.try_into().ok()
    }

    /// Atomically makes `file` the current snapshot. Blocks.
    pub(crate) fn install(&self, file: TempPath, should_sync: bool) -> io::Result<()> {
        if should_sync {
            File::open(&file)?.sync_all()?;
        }
        file.persist(&self.current)?;
        if should_sync {
            self.sync_directory()?;
        }
        remove_path(&self.stale);
        Ok(())
    }

    pub(crate) fn mark_stale(self) {
        if fs::rename(&self.current, &self.stale).is_ok() {
            tokio::task::spawn_blocking(move || self.sync_directory());
        }
    }

    /// Hard-links the newest snapshot to `backup`, and returns whether that succeeded.
    pub(crate) fn back_up_newest(&self) -> bool {
        self.find_newest().is_some_and(|newest| {
            let _ = fs::remove_file(&self.backup);
            fs::hard_link(newest, &self.backup).is_ok()
        })
    }

    pub(crate) fn move_newest_to_backup(&self) {
        if let Some(newest) = self.find_newest() {
            remove_path(&self.backup);
            if fs::rename(newest, &self.backup).is_ok() {
                self.remove_restorable();
            }
        }
    }

    /// Removes the files that a new kernel would be restored from.
    pub(crate) fn remove_restorable(&self) {
        for path in [&self.stale, &self.current] {
            remove_path(path);
        }
    }

    pub(crate) fn sync_directory(&self) -> io::Result<()> {
        File::open(self.directory())?.sync_all()
    }
}

fn remove_path(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}
