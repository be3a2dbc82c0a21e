//! Resolves a path one component at a time. Symlinks are interpreted as in the jail, and cannot
//! leave the session's storage.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use super::error::{Error, Result};
use super::handle::{Handle, Owner, get_file_type};
use super::path::{Area, FilePath};

/// Linux's `MAXSYMLINKS`.
const MAX_LINKS: usize = 40;
/// Bounds the work for symlink targets with many `..` components.
const MAX_STEPS: usize = 1024;

/// How to handle a final symlink and missing parent directories.
#[derive(Clone, Copy)]
pub(super) struct Lookup {
    pub(super) follow_last_link: bool,
    pub(super) create_parents: bool,
}

impl Lookup {
    /// Follows a final symlink, like `stat`.
    pub(super) const FOLLOW: Self = Self {
        follow_last_link: true,
        create_parents: false,
    };
    /// Does not follow a final symlink, like `lstat`.
    pub(super) const NO_FOLLOW: Self = Self {
        follow_last_link: false,
        create_parents: false,
    };

    pub(super) fn with_parent_creation(mut self) -> Self {
        self.create_parents = true;
        self
    }
}

/// A directory and the name of an entry in it, which need not exist. The name is `.` for a root.
pub(super) struct Location {
    pub(super) directory: Handle,
    pub(super) name: OsString,
}

/// Resolves paths in one session's storage directory.
#[derive(Debug)]
pub(super) struct PathResolver {
    pub(super) storage_directory: Arc<OwnedFd>,
    /// The owner of the parent directories that a lookup creates.
    pub(super) owner: Owner,
}

impl PathResolver {
    pub(super) fn open_area(&self, area: Area) -> io::Result<Handle> {
        Handle::duplicate(&self.storage_directory)?.open_directory(area.directory_name())
    }

    pub(super) fn resolve(&self, path: &FilePath, lookup: Lookup) -> Result<Location> {
        let outside = || Error::OutsideWorkspace(path.to_string());
        let mut area = path.area();
        let mut directory = self.open_area(area)?;
        let mut walked = Vec::new();
        let mut pending: Vec<_> = reverse_components(path.relative()).collect();
        let mut links = 0;

        for _ in 0..MAX_STEPS {
            let Some(name) = pending.pop() else {
                let name = ".".into();
                return Ok(Location { directory, name });
            };
            if name == "." {
                continue;
            }
            if name == ".." {
                // Restart from the root, because the current directory may have been moved.
                walked.pop().ok_or_else(outside)?;
                directory = self.open_area(area)?.descend(&walked)?;
                continue;
            }
            let is_last = pending.is_empty();
            if is_last && !lookup.follow_last_link {
                return Ok(Location { directory, name });
            }
            let child = match directory.open_child(&name) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                Err(_) if is_last => return Ok(Location { directory, name }),
                Err(_) if lookup.create_parents => directory.ensure_directory(&name, self.owner)?,
                other => other?,
            };
            match get_file_type(&child.stat()?) {
                FileType::Symlink if links == MAX_LINKS => break,
                FileType::Symlink => {
                    links += 1;
                    let target = child.read_link()?;
                    let mut rest = target.as_path();
                    if target.is_absolute() {
                        (area, rest) = Area::split_path(&target)
                            .filter(|(area, _)| [Area::Home, path.area()].contains(area))
                            .ok_or_else(outside)?;
                        directory = self.open_area(area)?;
                        walked.clear();
                    }
                    // `Path::iter` drops these suffixes, which require the target to be a
                    // directory.
                    let text = target.as_os_str().as_encoded_bytes();
                    if text.ends_with(b"/") || text.ends_with(b"/.") {
                        pending.push(".".into());
                    }
                    pending.extend(reverse_components(rest));
                }
                _ if is_last => return Ok(Location { directory, name }),
                FileType::Directory => {
                    directory = child;
                    walked.push(name);
                }
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        Err(Error::InvalidPath(format!(
            "{:?} goes through too many symbolic links",
            path.to_string()
        )))
    }

    pub(super) fn resolve_directory(&self, path: &FilePath) -> Result<Handle> {
        let Location { directory, name } = self.resolve(path, Lookup::FOLLOW)?;
        Ok(directory.open_directory(name)?)
    }
}

fn reverse_components(path: &Path) -> impl Iterator<Item = OsString> {
    path.iter().rev().map(OsString::from)
}
