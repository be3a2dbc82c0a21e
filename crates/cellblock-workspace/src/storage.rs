//! A session's storage directory, and the operations on a single path in it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FileType};
use rustix::io::Errno;
use tokio::sync::Semaphore;

use super::error::{Error, Result};
use super::handle::{Handle, Owner, get_file_type};
use super::info::{Entry, FileInfo};
use super::path::{Area, FilePath};
use super::quota::Quota;
use super::remove::remove_entry;
use super::resolve::{Location, Lookup, PathResolver};
use super::usage::Usage;
use cellblock_model::tasks::run_blocking;

pub const MAX_WATCHES_PER_SESSION: usize = 8;

/// The directory that holds a session's `home`, `tmp`, `run` and `venv`.
#[derive(Debug)]
pub struct Storage {
    directory: Arc<OwnedFd>,
    owner: Owner,
    pub(super) resolver: PathResolver,
    pub(super) quota: Arc<Quota>,
    pub(super) watch_permits: Arc<Semaphore>,
}

#[derive(Debug)]
pub enum Opened {
    /// The session can still change the file: send at most `info.size` bytes of it.
    File {
        file: File,
        info: FileInfo,
    },
    Directory,
}

impl AsFd for Storage {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Storage {
    /// Creates `home` and `tmp` in `directory` if they are missing. The quota is initially
    /// unlimited.
    pub fn open(directory: Arc<OwnedFd>, owner: Option<(u32, u32)>) -> Result<Arc<Self>> {
        for area in [Area::Home, Area::Temporary] {
            Handle::duplicate(&directory)?
                .ensure_directory(OsStr::new(area.directory_name()), owner)?;
        }
        Ok(Arc::new(Self {
            resolver: PathResolver {
                storage_directory: Arc::clone(&directory),
                owner,
            },
            quota: Arc::new(Quota::unlimited(Arc::clone(&directory))),
            directory,
            owner,
            watch_permits: Arc::new(Semaphore::new(MAX_WATCHES_PER_SESSION)),
        }))
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    pub fn set_quota(&self, bytes: u64) {
        self.quota.set_limit(bytes);
    }

    /// Measures `home`, `tmp`, `run` and `venv` by walking them.
    pub async fn measure_usage(self: &Arc<Self>) -> Result<Usage> {
        let storage = Arc::clone(self);
        let measured = run_blocking(move || Usage::measure(&*storage)).await;
        measured.map_err(|error| Error::from(error).with_path("the session's storage"))
    }

    /// Runs `work` on a blocking thread, and adds `path` to its error.
    pub(super) async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        path: &FilePath,
        work: impl FnOnce(&Arc<Self>, &FilePath) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (storage, path) = (Arc::clone(self), path.clone());
        run_blocking(move || work(&storage, &path).map_err(|error| error.with_path(&path))).await
    }

    /// Opens a regular file for reading, or reports that `path` is a directory.
    pub async fn open_file(self: &Arc<Self>, path: &FilePath) -> Result<Opened> {
        self.run_blocking(path, |storage, path| {
            let Location { directory, name } = storage.resolver.resolve(path, Lookup::FOLLOW)?;
            let found = directory.open_child(&name)?;
            let stat = found.stat()?;
            match get_file_type(&stat) {
                FileType::Directory => Ok(Opened::Directory),
                FileType::RegularFile => Ok(Opened::File {
                    file: found.reopen_for_reading()?,
                    info: FileInfo::new(path.to_string(), &stat),
                }),
                _ => Err(Error::NotAFile(path.to_string())),
            }
        })
        .await
    }

    /// Returns the metadata of `path`. A final symlink is not followed.
    pub async fn stat(self: &Arc<Self>, path: &FilePath) -> Result<Entry> {
        self.run_blocking(path, |storage, path| {
            let Location { directory, name } = storage.resolver.resolve(path, Lookup::NO_FOLLOW)?;
            Ok(Entry::read(path.to_string(), &directory, &name)?)
        })
        .await
    }

    /// Removes a file, a symlink, or a directory and its contents.
    pub async fn remove(self: &Arc<Self>, path: &FilePath) -> Result<()> {
        reject_root(path)?;
        self.run_blocking(path, |storage, path| {
            let Location { directory, name } = storage.resolver.resolve(path, Lookup::NO_FOLLOW)?;
            Ok(remove_entry(&directory, &name)?)
        })
        .await
    }

    /// Renames `from` to `to`, creating missing parents and replacing a file or an empty directory.
    pub async fn rename(self: &Arc<Self>, from: &FilePath, to: &FilePath) -> Result<Entry> {
        reject_root(from)?;
        reject_root(to)?;
        let source = self.run_blocking(from, |storage, from| {
            let source = storage.resolver.resolve(from, Lookup::NO_FOLLOW)?;
            source.directory.stat_child(&source.name)?;
            Ok(source)
        });
        let source = source.await?;
        self.run_blocking(to, move |storage, to| {
            storage.quota.check_inode_available()?;
            let Location { directory, name } = storage
                .resolver
                .resolve(to, Lookup::NO_FOLLOW.with_parent_creation())?;
            let rename = || fs::renameat(&source.directory, &source.name, &directory, &name);
            match rename() {
                Err(Errno::INVAL) => {
                    let reason = "a directory cannot be moved into itself";
                    return Err(Error::InvalidPath(reason.into()));
                }
                Err(Errno::ACCESS) => {
                    source.directory.grant_owner_access()?;
                    let moved = source.directory.open_child(&source.name)?;
                    moved.grant_owner_access()?;
                    directory.run_with_access(|_| rename())?;
                }
                other => other?,
            }
            Ok(Entry::read(to.to_string(), &directory, &name)?)
        })
        .await
    }

    /// Creates a directory and its parents. Fails with [`Error::Exists`] if it already exists.
    pub async fn create_directory(self: &Arc<Self>, path: &FilePath) -> Result<Entry> {
        self.run_blocking(path, |storage, path| {
            storage.quota.check_inode_available()?;
            let Location { directory, name } = storage
                .resolver
                .resolve(path, Lookup::FOLLOW.with_parent_creation())?;
            if directory.stat_child(&name).is_ok() {
                // Fails with `ENOTDIR` instead of `EEXIST` if the existing entry is not a
                // directory.
                directory.open_directory(&name)?;
            }
            directory.create_directory(&name, storage.owner)?;
            Ok(Entry::read(path.to_string(), &directory, &name)?)
        })
        .await
    }
}

fn reject_root(path: &FilePath) -> Result<()> {
    if path.is_root() {
        return Err(Error::InvalidPath(format!(
            "{} itself cannot be removed or replaced",
            path.to_jail_path()
        )));
    }
    Ok(())
}
