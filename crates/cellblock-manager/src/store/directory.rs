//! The directory of one session or one snapshot. Both have the same layout.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cellblock_kernel::execution::JournalFiles;
use cellblock_kernel::host::{SnapshotFiles, StateFiles};
use cellblock_model::tasks::run_blocking;
use cellblock_model::{IoContext, Result};

use super::files::{create_private_directory, remove_tree_or_warn};

/// The upper layer of the virtualenv's overlay, relative to the storage directory.
pub(crate) const PACKAGE_OVERLAY: &str = "venv/upper";
/// The parts of the storage directory that outlive a session's processes.
pub(super) const PERSISTENT_TREES: [&str; 3] = ["home", "tmp", PACKAGE_OVERLAY];

#[derive(Clone)]
pub(crate) struct StateDirectory(PathBuf);

impl StateDirectory {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(crate) fn as_path(&self) -> &Path {
        &self.0
    }

    /// Creates the directory with mode 0700. Of its subdirectories, the jail reads the one with pickles.
    pub(crate) fn create(&self) -> Result<()> {
        let variables = self.get_variables_path();
        create_private_directory(&variables)
            .and_then(|()| fs::set_permissions(&variables, Permissions::from_mode(0o755)))
            .and_then(|()| create_private_directory(&self.get_images_path()))
            .context("create a session's or a snapshot's directory")
    }

    pub(crate) async fn remove(self) {
        run_blocking(move || remove_tree_or_warn(&self.0)).await;
    }

    pub(super) fn get_storage_path(&self) -> PathBuf {
        self.0.join("storage")
    }

    pub(crate) fn has_storage(&self) -> bool {
        self.get_storage_path().exists()
    }

    pub(crate) fn open_storage(&self) -> Result<File> {
        File::open(self.get_storage_path()).context("open the session's files")
    }

    pub(super) fn get_variables_path(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub(super) fn get_images_path(&self) -> PathBuf {
        self.0.join("images")
    }

    pub(crate) fn get_state_files(&self, kernel_id: &str) -> StateFiles {
        let build_files = |directory: PathBuf, current_extension| {
            let build_path = |extension| directory.join(format!("{kernel_id}.{extension}"));
            SnapshotFiles {
                current: build_path(current_extension),
                stale: build_path("stale"),
                backup: build_path("aside"),
            }
        };
        StateFiles {
            image: build_files(self.get_images_path(), "image"),
            pickle: build_files(self.get_variables_path(), "variables"),
        }
    }

    /// Every kernel's images, including those that were set aside. Format 1 has none.
    pub(crate) fn list_images(&self) -> impl Iterator<Item = PathBuf> {
        list_entries(self.get_images_path()).filter(|path| !is_temporary(path))
    }

    pub(crate) fn get_journal_files(&self) -> JournalFiles {
        JournalFiles {
            current: self.0.join("history.jsonl"),
            previous: self.0.join("history.1.jsonl"),
        }
    }

    /// Removes the temporary files of images and pickles that a crash of the server interrupted.
    pub(crate) fn remove_unfinished_state(&self) {
        let entries =
            list_entries(self.get_variables_path()).chain(list_entries(self.get_images_path()));
        entries
            .filter(|path| is_temporary(path))
            .for_each(|path| remove_tree_or_warn(&path));
    }
}

fn list_entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn is_temporary(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b".tmp"))
}
