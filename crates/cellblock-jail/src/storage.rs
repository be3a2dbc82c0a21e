//! A jail's writable directories. Their contents may come from a previous jail and are untrusted.

use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::config::Owner;
use crate::error::{Context, Result};

const PERSISTENT_DIRECTORIES: [&str; 4] = ["home", "tmp", "venv", "venv/upper"];
const TEMPORARY_DIRECTORIES: [&str; 2] = ["run", "venv/work"];

/// Creates the missing directories in `storage`, and clears the temporary ones.
pub(crate) fn prepare_directories(storage: &Path, owner: Option<Owner>) -> Result<()> {
    for name in PERSISTENT_DIRECTORIES
        .into_iter()
        .chain(TEMPORARY_DIRECTORIES)
    {
        let path = storage.join(name);
        let prepare_directory = || {
            if TEMPORARY_DIRECTORIES.contains(&name) {
                remove_tree(&path)?;
            }
            DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(&path)?;
            if let Some(Owner { uid, gid }) = owner {
                std::os::unix::fs::lchown(&path, Some(uid), Some(gid))?;
            }
            // A previous jail may have removed the owner's permissions.
            io::Result::Ok(rustix::fs::chmod(&path, Mode::from_raw_mode(0o755))?)
        };
        prepare_directory().context(format_args!("prepare {}", path.display()))?;
    }
    Ok(())
}

pub(crate) fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("create {}", path.display()))
}

pub(crate) fn canonicalize_path(path: &Path) -> Result<PathBuf> {
    fs::canonicalize(path).context(format_args!("resolve {}", path.display()))
}

pub(crate) fn open_directory(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .context(format_args!("open {}", path.display()))
}

/// Removes a directory tree that a terminated jail could write to. Ignores ENOENT.
///
/// Unlike `std::fs::remove_dir_all`, it handles directories with mode 000 (overlayfs always leaves
/// one) and any depth: it renames nested directories into the root instead of recursing.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    if remove_leaf(CWD, &path)? {
        return Ok(());
    }
    let root = open_with_owner_access(CWD, &path)?;
    let mut rename_count = 0u64;
    while !remove_leaf(CWD, &path)? {
        for name in list_names(&root)? {
            if remove_leaf(&root, &name)? {
                continue;
            }
            let directory = open_with_owner_access(&root, &name)?;
            for child in list_names(&directory)? {
                if remove_leaf(&directory, &child)? {
                    continue;
                }
                open_with_owner_access(&directory, &child)?;
                loop {
                    rename_count += 1;
                    let flags = RenameFlags::NOREPLACE;
                    match rustix::fs::renameat_with(
                        &directory,
                        &child,
                        &root,
                        rename_count.to_string(),
                        flags,
                    ) {
                        Err(Errno::EXIST) => {}
                        result => break result?,
                    }
                }
            }
        }
    }
    Ok(())
}

/// Removes a file or an empty directory. Returns false for a non-empty directory.
fn remove_leaf(parent: impl AsFd, name: &CStr) -> io::Result<bool> {
    let removed = match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
        result => result,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Grants the directory's owner `rwx` if necessary, and opens it without following a symlink.
fn open_with_owner_access(parent: impl AsFd, name: &CStr) -> io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = rustix::fs::openat(parent, name, flags | OFlags::PATH, Mode::empty())?;
    if !Mode::from_raw_mode(rustix::fs::fstat(&directory)?.st_mode).contains(Mode::RWXU) {
        rustix::fs::chmod(format_descriptor_path(&directory), Mode::RWXU)?;
    }
    Ok(rustix::fs::openat(directory, c".", flags, Mode::empty())?)
}

fn list_names(directory: &OwnedFd) -> io::Result<Vec<CString>> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_owned()));
    names
        .filter(|name| {
            !name
                .as_deref()
                .is_ok_and(|name| name == c"." || name == c"..")
        })
        .collect()
}

/// Returns the `/proc/self/fd` path of `descriptor`.
pub(crate) fn format_descriptor_path(descriptor: &OwnedFd) -> String {
    format!(
        "/proc/self/fd/{}",
        std::os::fd::AsRawFd::as_raw_fd(descriptor)
    )
}
