//! Polls a jail's usage, and enforces the limits that have no cgroup controller.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::MemoryCounter;
use crate::config::{Mechanism, Policy, Usage};
use crate::procfs::{ProcessStatus, ProcessTable};
use crate::sys;

/// The next poll is scheduled before allocation at this rate could reach the memory limit.
const ALLOCATION_BYTES_PER_SECOND: f64 = 4e9;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The maximum age of the memory measurement while the RSS total is below the limit.
const MAX_MEASUREMENT_AGE: Duration = Duration::from_secs(1);

/// How old the memory measurement of a poll may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freshness {
    Current,
    /// Up to `MAX_MEASUREMENT_AGE`.
    Recent,
}

pub(super) struct Watchdog {
    memory_counter: Option<MemoryCounter>,
    /// One mount point for each writable tmpfs.
    tmpfs_paths: Vec<PathBuf>,
    /// The anonymous memory that a fork shares with the template.
    inherited_bytes: u64,
    usage: Usage,
    live_process_cpu_time: Duration,
    /// The time of the last memory measurement, and counters that change whenever memory may have
    /// grown.
    last_measurement: Option<(Instant, [u64; 3])>,
    /// The last process killed, while it may still be releasing its memory.
    oom_victim: Option<u32>,
    next_poll: Instant,
}

impl Watchdog {
    pub(super) fn new(tmpfs_paths: Vec<PathBuf>, memory_counter: Option<MemoryCounter>) -> Self {
        Self {
            memory_counter,
            tmpfs_paths,
            inherited_bytes: 0,
            usage: Usage::default(),
            live_process_cpu_time: Duration::ZERO,
            last_measurement: None,
            oom_victim: None,
            next_poll: Instant::now() + MIN_POLL_INTERVAL,
        }
    }

    pub(super) fn poll_delay(&self) -> Duration {
        self.next_poll.saturating_duration_since(Instant::now())
    }

    pub(super) fn record_inherited_bytes(&mut self, inherited_bytes: u64) {
        self.inherited_bytes = self.inherited_bytes.max(inherited_bytes);
    }

    /// Returns the usage if it has changed.
    pub(super) fn poll(
        &mut self,
        policy: &Policy,
        table: &ProcessTable,
        freshness: Freshness,
    ) -> Option<Usage> {
        let previous_usage = self.usage;
        let mut members = table.list_members();
        let cpu_time: Duration = members.iter().map(|member| member.cpu_time).sum();
        self.usage.cpu_time += cpu_time.saturating_sub(self.live_process_cpu_time);
        self.live_process_cpu_time = cpu_time;
        self.enforce_process_limit(policy, &mut members, table.excluded_count());

        let mut interval = MAX_POLL_INTERVAL;
        if policy.enforcement.memory == Mechanism::Polled {
            members.retain(|member| member.wait_status.is_none());
            let headroom =
                self.enforce_memory_limit(policy.limits.memory_bytes, &members, table, freshness);
            interval = Duration::from_secs_f64(headroom as f64 / ALLOCATION_BYTES_PER_SECOND);
        }
        self.next_poll = Instant::now() + interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        (self.usage != previous_usage).then_some(self.usage)
    }

    /// `bridge_count` is the number of init's bridge processes, which `RLIMIT_NPROC` also counts.
    fn enforce_process_limit(
        &mut self,
        policy: &Policy,
        members: &mut [ProcessStatus],
        bridge_count: u32,
    ) {
        let limit = policy.limits.processes;
        let mut count = members
            .iter()
            .map(|member| member.thread_count.max(1))
            .sum();
        self.usage.processes = count;
        self.usage.failed_forks += u64::from(count + bridge_count >= limit);
        if policy.enforcement.processes == Mechanism::Polled {
            members.sort_by_key(|member| Reverse((member.start_time, member.pid)));
            for newest in members {
                if count <= limit {
                    break;
                }
                sys::kill(newest.pid as i32, libc::SIGKILL);
                count -= newest.thread_count.max(1);
            }
        }
    }

    /// Kills the largest process if the usage exceeds `limit_bytes`. Returns a lower bound of the
    /// remaining headroom.
    fn enforce_memory_limit(
        &mut self,
        limit_bytes: u64,
        members: &[ProcessStatus],
        table: &ProcessTable,
        freshness: Freshness,
    ) -> u64 {
        let tmpfs_bytes = self.sum_tmpfs_bytes();
        let resident: u64 = members.iter().map(|member| member.resident_bytes).sum();
        let fingerprint = [
            tmpfs_bytes,
            resident,
            members.iter().map(|member| member.fault_count).sum(),
        ];
        // RSS is cheap to read and is an upper bound, because it counts shared pages repeatedly.
        let min_headroom = limit_bytes.saturating_sub(tmpfs_bytes + resident);
        let is_due = self
            .last_measurement
            .is_none_or(|(measured_at, last_fingerprint)| {
                last_fingerprint != fingerprint
                    && (freshness == Freshness::Current
                        || min_headroom == 0
                        || measured_at.elapsed() > MAX_MEASUREMENT_AGE)
            });
        if is_due || self.memory_counter.is_some() || self.usage.memory_bytes > limit_bytes {
            self.last_measurement = Some((Instant::now(), fingerprint));
            self.measure_memory(members, table, tmpfs_bytes);
        }
        self.oom_victim = self
            .oom_victim
            .filter(|&oom_victim| members.iter().any(|member| member.pid == oom_victim));
        if self.usage.memory_bytes > limit_bytes && self.oom_victim.is_none() {
            // Between `vfork` and `execve` the parent's memory is counted twice, so measure again.
            std::thread::sleep(Duration::from_millis(2));
            let largest = self.measure_memory(members, table, tmpfs_bytes);
            if let Some(largest) = largest.filter(|_| self.usage.memory_bytes > limit_bytes) {
                sys::kill(largest as i32, libc::SIGKILL);
                self.usage.oom_kills += 1;
                self.oom_victim = Some(largest);
            }
        }
        if min_headroom == 0 || self.memory_counter.is_some() {
            return limit_bytes.saturating_sub(self.usage.memory_bytes);
        }
        min_headroom
    }

    /// Updates `usage.memory_bytes`, and returns the PID of the largest process.
    fn measure_memory(
        &mut self,
        members: &[ProcessStatus],
        table: &ProcessTable,
        tmpfs_bytes: u64,
    ) -> Option<u32> {
        if let Some(read_total_bytes) = self.memory_counter {
            self.usage.memory_bytes = read_total_bytes(table);
            return members
                .iter()
                .max_by_key(|member| member.resident_bytes)
                .map(|member| member.pid);
        }
        let (mut private, mut proportional, mut shared, mut largest) = (0, 0, 0, None);
        for member in members {
            let (member_private, member_proportional) = match table.read_memory(member) {
                Some(memory) => {
                    shared += memory.shared_bytes;
                    (
                        memory.private_bytes.min(memory.proportional_bytes) + memory.swapped_bytes,
                        memory.proportional_bytes + memory.swapped_bytes,
                    )
                }
                // `smaps_rollup` is unreadable: the process is non-dumpable, for example during its
                // confinement, or has exited.
                None => {
                    let resident = table.read_anonymous_bytes(member).unwrap_or(0);
                    (resident.saturating_sub(self.inherited_bytes), resident)
                }
            };
            private += member_private;
            proportional += member_proportional;
            largest = largest.max(Some((member_proportional, member.pid)));
        }
        // Both values are lower bounds. The private total omits pages that the jail's processes
        // share. The PSS total includes some of the template's pages, at most `inherited_bytes`.
        let anonymous = private.max(proportional.saturating_sub(self.inherited_bytes));
        self.usage.memory_bytes = anonymous + shared.max(tmpfs_bytes);
        largest.map(|(_, pid)| pid)
    }

    fn sum_tmpfs_bytes(&self) -> u64 {
        let mounts = self
            .tmpfs_paths
            .iter()
            .filter_map(|path| rustix::fs::statvfs(path).ok());
        mounts
            .map(|mount| (mount.f_blocks - mount.f_bfree) * mount.f_frsize)
            .sum()
    }
}
