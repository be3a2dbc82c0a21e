//! Enforces disk limits on a filesystem without quota support.
//!
//! Walking a session's files is expensive, while `fstatvfs` is cheap. One task therefore polls the
//! filesystem's totals, and a session is walked only when the filesystem has grown by more than
//! that session's remaining quota. Deletions elsewhere can mask growth, which a periodic walk
//! detects.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustix::fs;
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore};

use super::error::{Error, Result};
use super::quota::QuotaViolation;
use super::storage::Storage;
use super::usage::{FilesystemStats, Usage};
use cellblock_model::tasks::run_detached;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The minimum delay after a walk, as a multiple of its duration.
const WALK_DELAY_FACTOR: u32 = 3;
const MAX_CONCURRENT_WALKS: usize = 8;
/// The timeout for a jail's count of its unlinked files, after which the previous count is used.
const UNLINKED_TIMEOUT: Duration = Duration::from_secs(2);

/// The interval between periodic walks, which happen regardless of the filesystem's totals.
struct WalkInterval {
    min: Duration,
    max: Duration,
    /// The interval as a multiple of the last walk's duration, before it is clamped.
    factor: u32,
}

const INTERVAL_AFTER_CELL: WalkInterval = WalkInterval {
    min: Duration::from_secs(1),
    max: Duration::from_secs(30),
    factor: 100,
};
const INTERVAL_WHEN_IDLE: WalkInterval = WalkInterval {
    min: Duration::from_secs(30),
    max: Duration::from_secs(300),
    factor: 2000,
};

/// Monitors the data directory's filesystem for all sessions.
#[derive(Clone)]
pub struct DiskGuard(Arc<Disk>);

struct Disk {
    directory: File,
    reserve: u64,
    is_reserve_released: AtomicBool,
    sample: Mutex<Sample>,
    sessions: Mutex<Vec<Weak<WatchedSession>>>,
    walk_permits: Semaphore,
}

#[derive(Clone, Copy)]
struct Sample {
    space: FilesystemStats,
    /// The sum of all increases between consecutive samples.
    grown: Usage,
    is_below_reserve: bool,
}

/// Monitors one session until it is dropped.
pub struct DiskWatch(Arc<WatchedSession>);

struct WatchedSession {
    disk: Arc<Disk>,
    storage: Arc<Storage>,
    unlinked: Box<dyn Fn() -> BoxFuture<'static, u64> + Send + Sync>,
    /// Held during a measurement.
    measurement_lock: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
    violation_notify: Notify,
}

#[derive(Default)]
struct State {
    last: Option<Measurement>,
    /// Usage that is accepted even if it exceeds the limit. Only further growth is a violation.
    tolerated: Usage,
    unreported: Option<QuotaViolation>,
    has_run_cell: bool,
}

#[derive(Clone, Copy)]
struct Measurement {
    usage: Usage,
    unlinked: u64,
    grown: Usage,
    ended_at: Instant,
    duration: Duration,
}

impl DiskGuard {
    /// Starts polling, on the current runtime, until the guard and its watches are dropped.
    pub fn start(data_dir: impl AsRef<Path>, reserve_bytes: u64) -> Result<Self> {
        let directory = File::open(data_dir)?;
        let sample = Sample {
            space: FilesystemStats::read(&directory)?,
            grown: Usage::default(),
            is_below_reserve: false,
        };
        let disk = Arc::new(Disk {
            directory,
            reserve: reserve_bytes,
            is_reserve_released: AtomicBool::new(false),
            sample: Mutex::new(sample),
            sessions: Mutex::default(),
            walk_permits: Semaphore::new(MAX_CONCURRENT_WALKS),
        });
        let polled = Arc::downgrade(&disk);
        tokio::spawn(async move {
            while polled.upgrade().inspect(|disk| disk.poll()).is_some() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        });
        Ok(Self(disk))
    }

    /// Whether the reserve would remain free after writing `bytes`.
    pub fn has_capacity(&self, bytes: u64) -> bool {
        let is_released = self.0.is_reserve_released.load(Ordering::Relaxed);
        let reserve = if is_released { 0 } else { self.0.reserve };
        self.0.take_sample().space.has_capacity(bytes, reserve)
    }

    /// Lets the server's own writes use the reserve, to save variables at shutdown. Uploads and the
    /// sessions' processes are still held to it.
    pub fn release_reserve(&self) {
        self.0.is_reserve_released.store(true, Ordering::Relaxed);
    }

    /// Makes uploads to `storage` honour the reserve, if it is on this filesystem.
    ///
    /// [`Self::watch`] also does this. Call it directly for a hibernated session.
    pub fn apply_reserve(&self, storage: &Storage) {
        if let (Ok(data_stat), Ok(storage_stat)) =
            (fs::fstat(&self.0.directory), fs::fstat(storage))
            && data_stat.st_dev == storage_stat.st_dev
        {
            let _ = storage.quota.reserve.set(self.0.reserve);
        }
    }

    /// Monitors a live session. `unlinked` returns the size of the deleted files that it still has
    /// open.
    ///
    /// The first walk starts immediately and its result is tolerated, so that a session that
    /// resumes over its limit can delete files. [`DiskWatch::check`] waits for that walk.
    pub fn watch(
        &self,
        storage: Arc<Storage>,
        unlinked: impl Fn() -> BoxFuture<'static, u64> + Send + Sync + 'static,
    ) -> DiskWatch {
        self.apply_reserve(&storage);
        let watched = Arc::new(WatchedSession {
            disk: Arc::clone(&self.0),
            storage,
            unlinked: Box::new(unlinked),
            measurement_lock: Arc::default(),
            state: Mutex::default(),
            violation_notify: Notify::new(),
        });
        if let Some(measurement_lock) = watched.try_lock_measurement() {
            tokio::spawn(Arc::clone(&watched).measure(measurement_lock));
        }
        self.0.sessions.lock().push(Arc::downgrade(&watched));
        DiskWatch(watched)
    }
}

impl Disk {
    fn take_sample(&self) -> Sample {
        let mut sample = self.sample.lock();
        if let Ok(space) = FilesystemStats::read(&self.directory) {
            *sample = Sample {
                space,
                grown: sample.grown + space.used.saturating_sub(sample.space.used),
                is_below_reserve: !space.has_capacity(0, self.reserve),
            };
        }
        *sample
    }

    fn poll(&self) {
        let (sample, now) = (self.take_sample(), Instant::now());
        self.sessions.lock().retain(|session| {
            let Some(session) = session.upgrade() else {
                return false;
            };
            if session.is_due(&sample, now)
                && let Some(measurement_lock) = session.try_lock_measurement()
            {
                tokio::spawn(async move {
                    let disk = Arc::clone(&session.disk);
                    let _permit = disk.walk_permits.acquire().await;
                    session.measure(measurement_lock).await;
                });
            }
            true
        });
    }
}

impl DiskWatch {
    /// Completes when the session exceeds a limit and has grown since the last report. Cancel-safe.
    pub async fn wait_for_violation(&self) -> QuotaViolation {
        loop {
            let found = self.0.violation_notify.notified();
            if let Some(violation) = self.0.state.lock().unreported.take() {
                return violation;
            }
            found.await;
        }
    }

    /// Checks for a violation now. It walks only if the filesystem's totals make one possible.
    ///
    /// Call it after every cell, including one that was stopped because of [`Self::wait_for_violation`], so
    /// that its last writes are not attributed to the next cell.
    pub async fn check(&self) -> Option<QuotaViolation> {
        let session = &self.0;
        let needs_walk = || {
            let sample = session.disk.take_sample();
            let state = session.state.lock();
            // Other sessions' deletions can mask growth, so a session over its limit is always
            // walked.
            let is_over = |last: Measurement| {
                session
                    .detect_violation(last.usage, Usage::default(), &sample)
                    .is_some()
            };
            session.may_be_over(&state, &sample) || state.last.is_some_and(is_over)
        };
        if needs_walk() {
            let measurement_lock = Arc::clone(&session.measurement_lock).lock_owned().await;
            // A walk that finished during the wait may have made this one unnecessary.
            if needs_walk() {
                run_detached(Arc::clone(session).measure(measurement_lock)).await;
            }
        }
        let mut state = session.state.lock();
        state.has_run_cell = true;
        state.unreported.take()
    }
}

impl WatchedSession {
    fn try_lock_measurement(&self) -> Option<OwnedMutexGuard<()>> {
        Arc::clone(&self.measurement_lock).try_lock_owned().ok()
    }

    fn detect_violation(
        &self,
        usage: Usage,
        tolerated: Usage,
        sample: &Sample,
    ) -> Option<QuotaViolation> {
        let limit = self.storage.quota.limit();
        // Each field counts only if it has grown: a new empty file does not violate the byte limit.
        let if_grown = |now, before| if now > before { now } else { 0 };
        let grown = Usage {
            bytes: if_grown(usage.bytes, tolerated.bytes),
            inodes: if_grown(usage.inodes, tolerated.inodes),
        };
        let is_below_reserve = sample.is_below_reserve && usage.exceeds(tolerated);
        QuotaViolation::detect(grown, limit).or(is_below_reserve.then_some(QuotaViolation::Reserve))
    }

    /// Whether the session would exceed a limit if all of the filesystem's growth were its own.
    fn may_be_over(&self, state: &State, sample: &Sample) -> bool {
        state.last.is_none_or(|last| {
            let upper_bound = last.usage + sample.grown.saturating_sub(last.grown);
            self.detect_violation(upper_bound, state.tolerated, sample)
                .is_some()
        })
    }

    fn is_due(&self, sample: &Sample, now: Instant) -> bool {
        let state = self.state.lock();
        let Some(last) = state.last else { return true };
        let interval = if state.has_run_cell {
            INTERVAL_AFTER_CELL
        } else {
            INTERVAL_WHEN_IDLE
        };
        let elapsed = now.saturating_duration_since(last.ended_at);
        elapsed >= (last.duration * interval.factor).clamp(interval.min, interval.max)
            || (elapsed >= last.duration * WALK_DELAY_FACTOR && self.may_be_over(&state, sample))
    }

    async fn measure(self: Arc<Self>, _measurement_lock: OwnedMutexGuard<()>) {
        let sample = self.disk.take_sample();
        let previous = {
            let mut state = self.state.lock();
            state.has_run_cell = false;
            state.last
        };
        // Count before the walk. Otherwise a file deleted in between would be counted twice.
        let unlinked = tokio::time::timeout(UNLINKED_TIMEOUT, (self.unlinked)()).await;
        let unlinked = unlinked.unwrap_or(previous.map_or(0, |last| last.unlinked));
        let started = Instant::now();
        let walked = self.storage.measure_usage().await;
        let duration = started.elapsed();

        let mut state = self.state.lock();
        let usage = match walked {
            Ok(linked_usage) => {
                let usage = linked_usage + Usage::from_bytes(unlinked);
                let violation =
                    previous.and(self.detect_violation(usage, state.tolerated, &sample));
                let is_over = self
                    .detect_violation(usage, Usage::default(), &sample)
                    .is_some();
                state.unreported = violation.or(state.unreported).filter(|_| is_over);
                if previous.is_none() || violation.is_some() || !is_over {
                    state.tolerated = usage;
                }
                usage
            }
            Err(Error::Busy(_)) => {
                state.unreported = Some(QuotaViolation::Unmeasurable);
                previous.map(|last| last.usage).unwrap_or_default()
            }
            Err(error) => {
                tracing::warn!(%error, "cannot measure a session's disk usage");
                // Retry after the usual delay, with the previous measurement unchanged.
                if let Some(last) = &mut state.last {
                    (last.ended_at, last.duration) = (Instant::now(), duration.max(POLL_INTERVAL));
                }
                return;
            }
        };
        state.last = Some(Measurement {
            usage,
            unlinked,
            grown: sample.grown,
            ended_at: Instant::now(),
            duration,
        });
        if state.unreported.is_some() {
            self.violation_notify.notify_waiters();
        }
    }
}
