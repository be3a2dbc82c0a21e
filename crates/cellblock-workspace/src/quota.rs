//! A session's disk quota, and admission control for the server's writes to its storage.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::{Error, Result};
use super::usage::{FilesystemStats, Usage};

const BYTES_PER_INODE: u64 = 16 << 10;
const MIN_INODES: u64 = 4096;
/// How long a measurement stays valid, so that many small uploads share one directory walk.
const MEASUREMENT_TTL: Duration = Duration::from_secs(1);

/// Returns the inode limit for a quota of `bytes`: 262,144 for 4096 MiB.
pub fn compute_inode_quota(bytes: u64) -> u64 {
    (bytes / BYTES_PER_INODE).max(MIN_INODES)
}

/// The disk limit that a session has exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum QuotaViolation {
    Bytes {
        used: u64,
        limit: u64,
    },
    Inodes {
        used: u64,
        limit: u64,
    },
    Reserve,
    /// The session keeps changing directories' modes or renaming them, so no walk can complete.
    Unmeasurable,
}

impl QuotaViolation {
    pub(super) fn detect(usage: Usage, limit: Usage) -> Option<Self> {
        if usage.bytes > limit.bytes {
            let (used, limit) = (usage.bytes, limit.bytes);
            Some(Self::Bytes { used, limit })
        } else if usage.inodes > limit.inodes {
            let (used, limit) = (usage.inodes, limit.inodes);
            Some(Self::Inodes { used, limit })
        } else {
            None
        }
    }
}

impl fmt::Display for QuotaViolation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes { used, limit } => write!(
                formatter,
                "the session's files need {} MiB, above its disk limit of {} MiB (limits.disk_mb)",
                used.div_ceil(1 << 20),
                limit >> 20
            ),
            Self::Inodes { used, limit } => write!(
                formatter,
                "{used} files and directories exceed the {limit} that the session's disk limit \
                 allows (limits.disk_mb)"
            ),
            Self::Reserve => {
                formatter.write_str("the server's disk is down to its reserve of free space")
            }
            Self::Unmeasurable => formatter.write_str(
                "the session keeps locking or moving its directories, so its disk limit \
                 (limits.disk_mb) cannot be checked",
            ),
        }
    }
}

impl From<QuotaViolation> for Error {
    fn from(violation: QuotaViolation) -> Self {
        Self::QuotaExceeded(violation.to_string())
    }
}

#[derive(Debug)]
pub(super) struct Quota {
    storage_directory: Arc<OwnedFd>,
    bytes: AtomicU64,
    /// The bytes reserved by uploads in progress. Their files are unlinked, so a walk does not
    /// count them.
    reserved_bytes: AtomicU64,
    /// The free space to leave on the filesystem.
    pub(super) reserve: OnceLock<u64>,
    /// Locked during a walk, so only blocking threads may lock it.
    measured: Mutex<Option<Measurement>>,
}

#[derive(Debug)]
struct Measurement {
    usage: Usage,
    filesystem_used: Usage,
    measured_at: Instant,
}

impl Quota {
    pub(super) fn unlimited(storage_directory: Arc<OwnedFd>) -> Self {
        Self {
            storage_directory,
            bytes: AtomicU64::new(u64::MAX),
            reserved_bytes: AtomicU64::new(0),
            reserve: OnceLock::new(),
            measured: Mutex::new(None),
        }
    }

    pub(super) fn limit(&self) -> Usage {
        let bytes = self.bytes.load(Relaxed);
        let inodes = compute_inode_quota(bytes);
        Usage { bytes, inodes }
    }

    pub(super) fn set_limit(&self, bytes: u64) {
        self.bytes.store(bytes, Relaxed);
    }

    pub(super) fn check_inode_available(&self) -> Result<()> {
        self.admit(0)
    }

    /// Fails if writing `bytes` would reduce the filesystem's free space below the reserve.
    pub(super) fn check_reserve(&self, bytes: u64) -> Result<()> {
        match self.reserve.get() {
            Some(&reserve)
                if !FilesystemStats::read(&self.storage_directory)?
                    .has_capacity(bytes, reserve) =>
            {
                Err(QuotaViolation::Reserve.into())
            }
            _ => Ok(()),
        }
    }

    /// Adds `bytes` to `reserved_bytes` if they and one more inode fit in the quota. Blocks.
    fn admit(&self, bytes: u64) -> Result<()> {
        let limit = self.limit();
        let mut measured = self.measured.lock();
        let reserved_bytes = self.reserved_bytes.load(Relaxed);
        let requested = Usage::from_bytes(reserved_bytes.saturating_add(bytes)) + Usage::ONE_INODE;
        let filesystem_used = FilesystemStats::read(&self.storage_directory)?.used;
        // Upper bound: attribute all of the filesystem's growth since the last walk to this
        // session.
        let is_known_to_fit = measured.as_ref().is_some_and(|last| {
            let upper_bound = last.usage + filesystem_used.saturating_sub(last.filesystem_used);
            last.measured_at.elapsed() < MEASUREMENT_TTL
                && !(upper_bound + requested).exceeds(limit)
        });
        if !is_known_to_fit {
            let usage = Usage::measure(&self.storage_directory)?;
            *measured = Some(Measurement {
                usage,
                filesystem_used,
                measured_at: Instant::now(),
            });
            if let Some(violation) = QuotaViolation::detect(usage + requested, limit) {
                return Err(violation.into());
            }
        }
        self.check_reserve(bytes)?;
        self.reserved_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

/// Quota reserved for one upload, which is released on drop.
pub(super) struct Reservation {
    quota: Arc<Quota>,
    bytes: u64,
}

impl Reservation {
    pub(super) fn new(quota: &Arc<Quota>, bytes: u64) -> Result<Self> {
        quota.admit(bytes)?;
        let quota = Arc::clone(quota);
        Ok(Self { quota, bytes })
    }

    pub(super) fn grow_to(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.bytes {
            self.quota.admit(bytes - self.bytes)?;
            self.bytes = bytes;
        }
        Ok(())
    }

    /// Calls `publish` and converts the reservation into usage, atomically with respect to `admit`.
    pub(super) fn commit(&mut self, publish: impl FnOnce() -> Result<()>) -> Result<()> {
        // A cell may have used up the quota during the upload.
        self.quota.check_inode_available()?;
        let quota = &self.quota;
        let mut measured = quota.measured.lock();
        publish()?;
        let bytes = std::mem::take(&mut self.bytes);
        if let Some(last) = measured.as_mut() {
            last.usage = last.usage + Usage::from_bytes(bytes) + Usage::ONE_INODE;
        }
        quota.reserved_bytes.fetch_sub(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.quota.reserved_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
