//! The disk usage of a directory tree, and the free space of a filesystem.

use std::collections::HashSet;
use std::io;
use std::ops::Add;
use std::os::fd::AsFd;

use rustix::fs::{self, FileType, Stat};
use serde::Serialize;
use utoipa::ToSchema;

use super::handle::{Handle, get_file_type};
use super::walk::{Step, Walk};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[schema(as = DiskUsage)]
pub struct Usage {
    /// Allocated blocks: holes are free, and a file with several names counts once.
    pub bytes: u64,
    /// Files, directories and links. As on a tmpfs, each name of a file counts.
    pub inodes: u64,
}

impl Usage {
    pub(super) const ONE_INODE: Self = Self::from_inodes(1);

    pub(super) const fn from_inodes(inodes: u64) -> Self {
        Self { bytes: 0, inodes }
    }

    pub(super) fn from_stat(stat: &Stat) -> Self {
        Self::from_bytes((stat.st_blocks as u64).saturating_mul(512)) + Self::ONE_INODE
    }

    pub(super) fn from_bytes(bytes: u64) -> Self {
        Self { bytes, inodes: 0 }
    }

    /// Subtracts `other` from each field, saturating at zero.
    pub(super) fn saturating_sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            inodes: self.inodes.saturating_sub(other.inodes),
        }
    }

    pub(super) fn exceeds(self, limit: Self) -> bool {
        self.saturating_sub(limit) != Self::default()
    }

    /// Walks `directory` recursively.
    pub(super) fn measure(directory: impl AsFd) -> io::Result<Self> {
        let mut walk = Walk::new(Handle::duplicate(directory)?)?;
        let mut total = Self::default();
        let mut linked = HashSet::new();
        while let Some(step) = walk.step()? {
            let Step::Found(name, stat) = step else {
                continue;
            };
            if get_file_type(&stat) == FileType::Directory {
                walk.enter(&name)?;
            } else if stat.st_nlink > 1 && !linked.insert(stat.st_ino) {
                total = total + Self::ONE_INODE;
                continue;
            }
            total = total + Self::from_stat(&stat);
        }
        Ok(total)
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
        }
    }
}

/// A filesystem's totals, from one `fstatvfs` call.
#[derive(Clone, Copy, Debug)]
pub(super) struct FilesystemStats {
    pub(super) used: Usage,
    available_bytes: u64,
    is_low_on_inodes: bool,
}

impl FilesystemStats {
    pub(super) fn read(file: impl AsFd) -> io::Result<Self> {
        let counts = fs::fstatvfs(file)?;
        Ok(Self {
            used: Usage {
                bytes: counts.f_blocks.saturating_sub(counts.f_bfree) * counts.f_frsize,
                inodes: counts.f_files.saturating_sub(counts.f_ffree),
            },
            available_bytes: counts.f_bavail * counts.f_frsize,
            is_low_on_inodes: counts.f_favail < counts.f_files / 100,
        })
    }

    /// Whether `reserve` bytes and 1% of the inodes would remain free after writing `bytes`.
    pub(super) fn has_capacity(&self, bytes: u64, reserve: u64) -> bool {
        self.available_bytes >= bytes.saturating_add(reserve) && !self.is_low_on_inodes
    }
}
