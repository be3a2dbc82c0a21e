//! Creates a jail's root file system from its entries, in two steps.
//!
//! The sources are opened as detached mounts while the host's root is still mounted. They are
//! attached only after `pivot_root`, so that a symlink in a writable directory cannot resolve to a
//! host path.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
    open_tree,
};

use super::layout::{Entry, Node};
use crate::config::{Owner, Storage};
use crate::error::{Context, Error, Result};
use crate::privileges::USER_ID;
use crate::storage::{self, create_directory, format_descriptor_path, open_directory};
use crate::sys;

const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
const NO_SETUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const NO_EXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;
const DEFAULT_FLAGS: MountAttrFlags = NO_SETUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);

/// Creates the jail's directories. For `Storage::Memory`, returns the tmpfs that contains them.
pub(super) fn prepare_storage(directory: &Path, kind: Storage) -> Result<Option<OwnedFd>> {
    let path = directory.join("storage");
    create_directory(&path)?;
    create_directory(&directory.join("snapshots"))?;
    let mut storage_tmpfs = None;
    if let Storage::Memory { bytes, inodes } = kind {
        // For tmpfs, a `size` or `nr_inodes` of 0 means unlimited.
        let options = [
            format!("size={}", bytes.max(1)),
            format!("nr_inodes={}", inodes.max(1)),
            "mode=755".into(),
        ];
        create_filesystem("tmpfs", &options, DEFAULT_FLAGS | NO_EXEC)
            .and_then(|tmpfs| attach_mount(&tmpfs, &path))
            .context("mount the jail's storage")
            .map_err(Error::with_namespace_hint)?;
        storage_tmpfs = Some(open_directory(&path)?);
    }
    storage::prepare_directories(
        &path,
        Some(Owner {
            uid: USER_ID,
            gid: USER_ID,
        }),
    )?;
    Ok(storage_tmpfs)
}

/// Each entry, with its detached mount if it needs one.
pub(super) struct DetachedMounts<'a>(Vec<(&'a Entry, Option<OwnedFd>)>);

impl<'a> DetachedMounts<'a> {
    pub(super) fn open(entries: &'a [Entry]) -> Result<Self> {
        let open_mount = |entry: &'a Entry| {
            let mount = match &entry.node {
                Node::ReadOnly(source) => {
                    Some(create_bind_mount(source, DEFAULT_FLAGS | READ_ONLY)?)
                }
                Node::Writable(source) => Some(create_bind_mount(source, DEFAULT_FLAGS)?),
                Node::Device(source) => {
                    Some(create_bind_mount(source, NO_SETUID | NO_EXEC | READ_ONLY)?)
                }
                Node::Overlay { lower, changes } => Some(create_overlay(lower, changes)?),
                _ => None,
            };
            Ok((entry, mount))
        };
        entries
            .iter()
            .map(open_mount)
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Replaces the caller's root. The caller must be in the PID namespace that `/proc` is to show.
    pub(super) fn pivot_root(mut self) -> Result<()> {
        // In a user namespace, mounting procfs requires an existing, fully visible procfs mount.
        for (entry, mount) in &mut self.0 {
            let result = match entry.node {
                Node::Proc => create_filesystem::<&str>("proc", &[], DEFAULT_FLAGS | NO_EXEC),
                Node::Tmpfs => {
                    create_filesystem("tmpfs", &["nr_inodes=16384"], DEFAULT_FLAGS | NO_EXEC)
                }
                Node::Devpts => {
                    create_filesystem("devpts", &["ptmxmode=666", "max=32"], NO_SETUID | NO_EXEC)
                }
                _ => continue,
            };
            let result = result.context(format_args!("mount {}", entry.path.display()));
            *mount = Some(result.map_err(Error::with_namespace_hint)?);
        }
        let root = enter_empty_root()
            .context("change the root")
            .map_err(Error::with_namespace_hint)?;
        for (entry, mount) in self.0 {
            create_entry(entry, mount)
                .context(format_args!("create {} in the jail", entry.path.display()))?;
        }
        sys::set_mount_attributes(root.as_fd(), READ_ONLY, false)
            .context("remount the root read-only")
    }
}

fn enter_empty_root() -> io::Result<OwnedFd> {
    let root = create_filesystem("tmpfs", &["mode=755"], DEFAULT_FLAGS)?;
    attach_mount(&root, Path::new("/"))?;
    rustix::process::fchdir(&root)?;
    // `pivot_root(".", ".")` stacks the old root on the new one, and `umount2` then detaches it.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    Ok(root)
}

fn create_entry(Entry { path, node }: &Entry, mount: Option<OwnedFd>) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    let Some(mount) = mount else {
        return match node {
            Node::File(text) => fs::write(path, text),
            Node::Symlink(target) => std::os::unix::fs::symlink(target, path),
            _ => fs::create_dir_all(path),
        };
    };
    if FileType::from_raw_mode(rustix::fs::fstat(&mount)?.st_mode).is_dir() {
        fs::create_dir_all(path)?;
    } else if !path.exists() {
        File::create_new(path)?;
    }
    attach_mount(&mount, path)
}

fn attach_mount(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(move_mount(mount, "", CWD, path, flags)?)
}

fn create_bind_mount(source: &Path, attributes: MountAttrFlags) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let open_mount = || {
        let tree = open_tree(CWD, source, flags)?;
        sys::set_mount_attributes(tree.as_fd(), attributes, true)?;
        io::Result::Ok(tree)
    };
    open_mount().context(format_args!("bind-mount {} in a jail", source.display()))
}

fn create_overlay(lower: &Path, changes: &Path) -> Result<OwnedFd> {
    // Use `/proc/self/fd` paths: option values have a length limit, and `:` and `,` are separators.
    let lower = open_directory(lower)?;
    let changes = open_directory(changes)?;
    let options = [
        format!("lowerdir={}", format_descriptor_path(&lower)),
        format!("upperdir={}/upper", format_descriptor_path(&changes)),
        format!("workdir={}/work", format_descriptor_path(&changes)),
        "userxattr".into(),
        // Without `volatile`, each unmount syncs the entire upper file system.
        "volatile".into(),
    ];
    create_filesystem("overlay", &options, DEFAULT_FLAGS)
        .context("mount the jail's virtualenv")
        .map_err(|error| {
            error.with_hint(
            "put the data directory on a local file system such as ext4, XFS or Btrfs (in Docker, \
             a volume), and use Linux 5.14 or later with the `overlay` module",
        )
        })
}

fn create_filesystem<T: AsRef<str>>(
    filesystem_type: &str,
    options: &[T],
    flags: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = fsopen(filesystem_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", filesystem_type)?;
    for option in options {
        match option.as_ref().split_once('=') {
            Some((key, value)) => fsconfig_set_string(&context, key, value)?,
            None => fsconfig_set_flag(&context, option.as_ref())?,
        }
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}
