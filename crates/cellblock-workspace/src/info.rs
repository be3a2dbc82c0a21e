//! File metadata as it is returned to callers.

use std::ffi::OsStr;
use std::io;

use jiff::Timestamp;
use rustix::fs::{FileType, Stat};
use serde::Serialize;
use utoipa::ToSchema;

use super::handle::{Handle, get_file_type};

/// A regular file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
pub struct FileInfo {
    pub path: String,
    pub size: u64,
    #[schema(value_type = String, format = DateTime)]
    pub modified: Timestamp,
}

impl FileInfo {
    pub(super) fn new(path: String, stat: &Stat) -> Self {
        Self {
            path,
            size: get_size(stat),
            modified: get_mtime(stat),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    #[serde(rename = "folder")]
    Directory,
    #[serde(rename = "link")]
    Symlink,
    /// A FIFO or a socket.
    Other,
}

/// A directory entry of any type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
pub struct Entry {
    pub path: String,
    pub kind: EntryKind,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    #[schema(value_type = String, format = DateTime)]
    pub modified: Timestamp,
    /// The target of a symlink.
    pub target: Option<String>,
}

impl Entry {
    pub(super) fn read(path: String, directory: &Handle, name: &OsStr) -> io::Result<Self> {
        let found = directory.open_child(name)?;
        let stat = found.stat()?;
        let kind = match get_file_type(&stat) {
            FileType::RegularFile => EntryKind::File,
            FileType::Directory => EntryKind::Directory,
            FileType::Symlink => EntryKind::Symlink,
            _ => EntryKind::Other,
        };
        let target = match kind {
            EntryKind::Symlink => Some(found.read_link()?.to_string_lossy().into_owned()),
            _ => None,
        };
        Ok(Self {
            path,
            kind,
            size: get_size(&stat),
            mode: stat.st_mode & 0o7777,
            modified: get_mtime(&stat),
            target,
        })
    }

    /// The last component of the path, which is empty for the workspace's root.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The absolute path inside the jail.
    pub fn to_jail_path(&self) -> String {
        match self.path.as_str() {
            "" => "/home/user".to_owned(),
            path if path.starts_with('/') => path.to_owned(),
            path => format!("/home/user/{path}"),
        }
    }
}

pub(super) fn get_size(stat: &Stat) -> u64 {
    stat.st_size.unsigned_abs()
}

/// A cell can set any time, so it is clamped to the years 1970 to 9999.
pub(super) fn get_mtime(stat: &Stat) -> Timestamp {
    Timestamp::new(stat.st_mtime.max(0), stat.st_mtime_nsec as i32).unwrap_or(Timestamp::MAX)
}
