//! Pins, which prevent the eviction of a cache entry while no process has it open.
//!
//! A pin is a symlink in the entry's `.pins` directory. It is in effect for as long as its target
//! exists, so deleting a data directory also releases its pins.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;

const DIRECTORY_NAME: &str = ".pins";

/// Durably creates the pin `name`, unless it exists. `target` must be absolute.
pub(crate) fn create_pin(entry: &Path, name: &str, target: &Path) -> io::Result<()> {
    let directory = entry.join(DIRECTORY_NAME);
    let result =
        fs::create_dir_all(&directory).and_then(|()| symlink(target, directory.join(name)));
    match result.as_ref().map_err(io::Error::kind) {
        Ok(()) => [&directory, entry]
            .into_iter()
            .try_for_each(|path| File::open(path)?.sync_all()),
        Err(ErrorKind::AlreadyExists) => Ok(()),
        // Nothing is evicted from a read-only cache.
        Err(ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied) => Ok(()),
        Err(_) => result,
    }
}

/// A target that cannot be checked, as in another user's data directory, counts as existing.
pub(crate) fn is_pinned(entry: &Path) -> io::Result<bool> {
    let pins = match fs::read_dir(entry.join(DIRECTORY_NAME)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        result => result?,
    };
    for pin in pins {
        if fs::exists(pin?.path()).unwrap_or(true) {
            return Ok(true);
        }
    }
    Ok(false)
}
