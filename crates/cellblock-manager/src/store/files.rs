//! Filesystem primitives of the store.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use cellblock_jail::remove_tree;
use cellblock_model::{IoContext, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    /// In the page cache: survives a crash of the server.
    Written,
    /// After `fsync`: also survives a crash of the host.
    Synced,
}

pub(super) fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Atomically replaces `path` with a file of mode 0600.
pub(super) fn replace_file(path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(parent)?;
        file.write_all(bytes)?;
        if durability == Durability::Synced {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        match durability {
            Durability::Synced => File::open(parent)?.sync_all(),
            Durability::Written => Ok(()),
        }
    };
    write().context(format_args!("write {}", path.display()))
}

pub(super) fn remove_tree_or_warn(path: &Path) {
    if let Err(error) = remove_tree(path) {
        tracing::warn!(path = %path.display(), %error, "cannot remove a directory");
    }
}
