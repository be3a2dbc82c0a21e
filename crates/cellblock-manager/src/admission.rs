//! Admission control: rejects new work before the host runs out of a resource.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cellblock_model::ErrorKind::{AtCapacity, QuotaExceeded, Unavailable};
use cellblock_model::Result;
use cellblock_model::settings::MEBIBYTE;
use cellblock_workspace::DiskGuard;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::config::{Config, KeyConfig};

/// The server holds 19 descriptors for a live session. The rest are for its clients and their files.
const DESCRIPTORS_PER_SESSION: u64 = 21;
const SPARE_DESCRIPTORS: u64 = 512;
/// Measuring every jail's memory takes milliseconds, so the result is cached for this long.
const MEMORY_CHECK_TTL: Duration = Duration::from_millis(500);
const MIN_SESSION_DISK_BYTES: u64 = MEBIBYTE;

pub(crate) struct Admission {
    sessions: Arc<Quota>,
    live_sessions: Arc<Quota>,
    memory_limit_bytes: u64,
    /// Returns the memory that all sessions use, in bytes.
    measure_memory: Box<dyn Fn() -> u64 + Send + Sync>,
    last_memory_check: Mutex<Option<(Instant, Result<()>)>>,
    disk: DiskGuard,
    is_closed: AtomicBool,
}

/// Counts a session against `capacity.sessions`, from its admission to its deletion.
pub(crate) struct SessionPermit {
    _permit: Permit,
}

/// Counts a session against `capacity.live_sessions` while it has processes.
pub(crate) struct LiveSessionPermit {
    _permit: Permit,
}

/// The permits that a new session needs.
pub(crate) struct Reservation {
    pub(crate) session: SessionPermit,
    pub(crate) live: LiveSessionPermit,
}

impl Admission {
    /// Call this after the jailer has started, which raises `RLIMIT_NOFILE` to its hard limit.
    pub(crate) fn new(
        config: &Config,
        disk: DiskGuard,
        measure_memory: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        let capacity = &config.capacity;
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let supported =
            descriptor_limit.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_SESSION;
        let live_limit = capacity.live_sessions.min(supported as usize);
        if live_limit < capacity.live_sessions {
            tracing::warn!(
                "a limit of {descriptor_limit} open files allows only {live_limit} live sessions"
            );
        }
        let default_memory_bytes = (HostMemory::read().map(|memory| memory.total).into_iter())
            .chain(read_cgroup_memory_limit())
            .min()
            .map_or(u64::MAX, |total| total / 5 * 4);
        Self {
            sessions: Quota::new(config, capacity.sessions, |key| key.sessions),
            live_sessions: Quota::new(config, live_limit, |key| key.live_sessions),
            memory_limit_bytes: capacity
                .memory_mb
                .map_or(default_memory_bytes, |mb| mb.saturating_mul(MEBIBYTE)),
            measure_memory: Box::new(measure_memory),
            last_memory_check: Mutex::new(None),
            disk,
            is_closed: AtomicBool::new(false),
        }
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.is_closed.load(Ordering::Relaxed) {
            true => Err(Unavailable.with_message("the server is shutting down")),
            false => Ok(()),
        }
    }

    /// Admits one more live session, new or woken, for the key named `owner`.
    pub(crate) fn admit_live_session(&self, owner: &str) -> Result<LiveSessionPermit> {
        self.check_open()?;
        let permit = self
            .check_memory()
            .and_then(|()| self.live_sessions.acquire(owner, "live sessions"));
        let hint = "try again, or delete or hibernate a session";
        Ok(LiveSessionPermit {
            _permit: permit.map_err(|error| error.with_hint(hint))?,
        })
    }

    pub(crate) fn admit_new_session(&self, owner: &str) -> Result<Reservation> {
        let live = self.admit_live_session(owner)?;
        let permit = self
            .sessions
            .acquire(owner, "sessions")
            .map_err(|error| error.with_hint("delete a session"))?;
        if !self.disk.has_capacity(MIN_SESSION_DISK_BYTES) {
            return Err(QuotaExceeded
                .with_message("the server's free disk space is below capacity.disk_reserve_mb"));
        }
        Ok(Reservation {
            session: SessionPermit { _permit: permit },
            live,
        })
    }

    /// Counts a session that is loaded from disk, even if the limits have since been lowered.
    pub(crate) fn admit_stored_session(&self, owner: &str) -> SessionPermit {
        SessionPermit {
            _permit: self
                .sessions
                .issue_permit(&mut self.sessions.counts.lock(), owner),
        }
    }

    fn check_memory(&self) -> Result<()> {
        let mut last_check = self.last_memory_check.lock();
        last_check.take_if(|(checked_at, _)| checked_at.elapsed() > MEMORY_CHECK_TTL);
        last_check
            .get_or_insert_with(|| (Instant::now(), self.check_memory_uncached()))
            .1
            .clone()
    }

    fn check_memory_uncached(&self) -> Result<()> {
        let Some(HostMemory { total, available }) = HostMemory::read() else {
            return Ok(());
        };
        let (limit, minimum) = (self.memory_limit_bytes, total / 20);
        if available < minimum {
            return Err(AtCapacity.with_message(format!(
                "insufficient host memory: {} MiB available, minimum {} MiB",
                available / MEBIBYTE,
                minimum / MEBIBYTE
            )));
        }
        // The host's usage is an upper bound on the sessions' usage, and is much cheaper to read.
        if total - available >= limit && (self.measure_memory)() >= limit {
            return Err(AtCapacity.with_message(format!(
                "sessions are using the server's limit of {} MiB of memory",
                limit / MEBIBYTE
            )));
        }
        Ok(())
    }
}

/// A server-wide limit, and an optional limit for each API key.
struct Quota {
    limit: usize,
    limits_by_owner: HashMap<String, usize>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    total: usize,
    by_owner: HashMap<String, usize>,
}

struct Permit {
    quota: Arc<Quota>,
    owner: String,
}

impl Quota {
    fn new(
        config: &Config,
        limit: usize,
        get_key_limit: fn(&KeyConfig) -> Option<usize>,
    ) -> Arc<Self> {
        let limits_by_owner = (config.keys.iter())
            .filter_map(|(name, key)| Some((name.clone(), get_key_limit(key)?)))
            .collect();
        Arc::new(Self {
            limit,
            limits_by_owner,
            counts: Mutex::default(),
        })
    }

    /// `unit` names what is counted, for the error message.
    fn acquire(self: &Arc<Self>, owner: &str, unit: &str) -> Result<Permit> {
        let mut counts = self.counts.lock();
        if let Some(&limit) = self.limits_by_owner.get(owner)
            && counts.by_owner.get(owner).copied().unwrap_or(0) >= limit
        {
            return Err(
                AtCapacity.with_message(format!("the key {owner} has its quota of {limit} {unit}"))
            );
        }
        if counts.total >= self.limit {
            return Err(AtCapacity
                .with_message(format!("the server has its limit of {} {unit}", self.limit)));
        }
        Ok(self.issue_permit(&mut counts, owner))
    }

    fn issue_permit(self: &Arc<Self>, counts: &mut Counts, owner: &str) -> Permit {
        counts.total += 1;
        *counts.by_owner.entry(owner.into()).or_default() += 1;
        Permit {
            quota: self.clone(),
            owner: owner.into(),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.quota.counts.lock();
        counts.total -= 1;
        if let Some(count) = counts.by_owner.get_mut(&self.owner) {
            *count -= 1;
        }
    }
}

/// In bytes.
struct HostMemory {
    total: u64,
    available: u64,
}

impl HostMemory {
    fn read() -> Option<Self> {
        let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
        let parse_field = |field: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
            Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? * 1024)
        };
        Some(Self {
            total: parse_field("MemTotal")?,
            available: parse_field("MemAvailable")?,
        })
    }
}

/// The lowest cgroup v2 `memory.max` on the server's cgroup and its ancestors, in bytes.
fn read_cgroup_memory_limit() -> Option<u64> {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new("/sys/fs/cgroup")
        .join(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let read_limit = |cgroup: &Path| {
        std::fs::read_to_string(cgroup.join("memory.max"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    own.ancestors().filter_map(read_limit).min()
}
