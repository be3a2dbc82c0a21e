//! Copies a session's state into a snapshot, and a snapshot's into a new session.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use cellblock_image::{link_image, measure_image};
use cellblock_model::tasks::run_blocking;
use cellblock_model::{ErrorKind, IoContext, Result};
use cellblock_workspace::{Storage, copy_tree};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::directory::PERSISTENT_TREES;
use super::{StateDirectory, Store};

/// Copies the workspace, `/tmp` and the installed packages. Returns the size of `target` in bytes,
/// including the variables that it already contains.
pub(crate) async fn copy_storage(
    store: &Store,
    storage: Arc<Storage>,
    target: StateDirectory,
) -> Result<u64> {
    check_free_space(store, storage.measure_usage().await?.bytes)?;
    let owner = store.file_owner;
    run_blocking(move || {
        let file_bytes = copy_persistent_trees(storage.as_fd(), &target, owner)?;
        let variables = fs::read_dir(target.get_variables_path()).context("measure a snapshot")?;
        let sizes = variables.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()));
        let image_bytes: std::io::Result<u64> = target
            .list_images()
            .map(|image| measure_image(&image))
            .sum();
        Ok(file_bytes + sizes.sum::<u64>() + image_bytes.context("measure a snapshot")?)
    })
    .await
}

/// Creates `target` as a copy of `source`, whose size is `bytes`. Images and pickles are immutable,
/// so they are hard-linked.
pub(crate) async fn copy_state_directory(
    store: &Store,
    source: StateDirectory,
    bytes: u64,
    target: StateDirectory,
) -> Result<()> {
    check_free_space(store, bytes)?;
    let owner = store.file_owner;
    run_blocking(move || {
        let operation = "copy a snapshot";
        target.create()?;
        for entry in fs::read_dir(source.get_variables_path()).context(operation)? {
            let entry = entry.context(operation)?;
            let link = target.get_variables_path().join(entry.file_name());
            fs::hard_link(entry.path(), link).context(operation)?;
        }
        for image in source.list_images() {
            let link = target
                .get_images_path()
                .join(image.file_name().unwrap_or_default());
            link_image(&image, &link).context(operation)?;
        }
        copy_persistent_trees(source.open_storage()?.as_fd(), &target, owner).map(drop)
    })
    .await
}

fn check_free_space(store: &Store, bytes: u64) -> Result<()> {
    if store.disk.has_capacity(bytes) {
        return Ok(());
    }
    Err(ErrorKind::QuotaExceeded.with_message(format!(
        "the server's disk has no room for a copy of the session: {bytes} bytes are needed above capacity.disk_reserve_mb"
    )))
}

fn copy_persistent_trees(
    storage: BorrowedFd<'_>,
    target: &StateDirectory,
    owner: Option<(u32, u32)>,
) -> Result<u64> {
    let operation = "copy a session's files";
    let mut total_bytes = 0;
    for tree in PERSISTENT_TREES {
        let target = target.get_storage_path().join(tree);
        fs::create_dir_all(&target).context(operation)?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let source = match openat2(
            storage,
            tree,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Err(rustix::io::Errno::NOENT) => continue,
            opened => opened.context(operation)?,
        };
        let target = File::open(target).context(operation)?;
        total_bytes += copy_tree(source.as_fd(), target.as_fd(), owner)?.bytes;
    }
    Ok(total_bytes)
}
