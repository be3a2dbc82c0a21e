//! Removes directory trees of any depth and with any modes, while a session may be modifying them.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};

use rustix::fs::{self, AtFlags, FileType};

use super::error::{build_busy_error, ignore_missing};
use super::handle::{Handle, get_file_type};
use super::walk::{Step, Walk};

/// The maximum number of attempts to empty a directory in which the session keeps creating files.
const MAX_ATTEMPTS: usize = 4;

/// Removes `name` recursively, without following symlinks or crossing mounts. Blocks.
pub(super) fn remove_entry(parent: &Handle, name: &OsStr) -> io::Result<()> {
    parent.stat_child(name)?;
    for _ in 0..MAX_ATTEMPTS {
        let flags = match ignore_missing(parent.open_directory(name))? {
            Some(directory) => {
                ignore_missing(remove_contents(directory))?;
                AtFlags::REMOVEDIR
            }
            None => AtFlags::empty(),
        };
        if unlink(parent, name, flags)? {
            return Ok(());
        }
    }
    Err(build_busy_error(
        "files are created in it as fast as they are removed",
    ))
}

fn remove_contents(directory: Handle) -> io::Result<()> {
    let mut walk = Walk::new(directory)?;
    while let Some(step) = walk.step()? {
        match step {
            Step::Found(name, stat) if get_file_type(&stat) == FileType::Directory => {
                walk.enter(&name)?
            }
            Step::Found(name, _) => unlink(walk.directory(), &name, AtFlags::empty())?,
            Step::Left(name, _) => unlink(walk.directory(), &name, AtFlags::REMOVEDIR)?,
        };
    }
    Ok(())
}

/// Returns false if the entry still exists because it changed after it was examined.
fn unlink(directory: &Handle, name: &OsStr, flags: AtFlags) -> io::Result<bool> {
    match directory.run_with_access(|directory| fs::unlinkat(directory, name, flags)) {
        Ok(()) => Ok(true),
        Err(error) => match error.kind() {
            ErrorKind::NotFound => Ok(true),
            ErrorKind::DirectoryNotEmpty | ErrorKind::IsADirectory | ErrorKind::NotADirectory => {
                Ok(false)
            }
            _ => Err(error),
        },
    }
}
