//! Keeps checkpoints from counting against the memory that a cell may use.
//!
//! Each page that a cell modifies or frees stays in the checkpoint, which can therefore grow to
//! the session's usage at the time of the fork. The jail's limit is raised by that amount before
//! the cell starts, and the server polls to ensure that the cell does not use the allowance itself.
//! A late poll lets a cell exceed its limit briefly, but never kills a cell that is within it.

use std::sync::Arc;
use std::time::Duration;

use cellblock_model::settings::MEBIBYTE;
use cellblock_model::tasks::run_blocking;

use super::CheckpointSet;
use crate::host::KernelHost;

/// An upper bound on how fast a cell allocates. It determines the poll interval.
const MAX_ALLOCATION_BYTES_PER_SECOND: f64 = 8e9;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(4);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The interpreter's own memory, most of which no cell modifies.
const INTERPRETER_BYTES: u64 = 24 * MEBIBYTE;
/// An allowance is a multiple of this, so that few cells change the jail's limit. A session may
/// exceed its limit by one step, so the smallest allowance needs no polling.
const STEP_BYTES: u64 = 8 * MEBIBYTE;

/// The result of [`MemoryAllowance::poll`].
pub(crate) enum MemoryAction {
    PollAfter(Duration),
    /// The session is over its limit, not counting checkpoints.
    KillKernel,
    /// The jail is over its limit, and the latest checkpoint holds more than a quarter of it.
    SpillCheckpoint,
}

pub(crate) struct MemoryAllowance {
    host: Arc<dyn KernelHost>,
    kernel_id: String,
    /// How far the jail's limit is raised for this kernel's checkpoints.
    bytes: u64,
    /// Measuring a checkpoint walks its page tables, so it is repeated only once usage exceeds this.
    usage_at_last_measurement: u64,
    is_limit_exceeded: bool,
}

impl MemoryAllowance {
    pub(crate) fn new(host: Arc<dyn KernelHost>, kernel_id: String) -> Self {
        Self {
            host,
            kernel_id,
            bytes: 0,
            usage_at_last_measurement: 0,
            is_limit_exceeded: false,
        }
    }

    /// Whether the undo checkpoint must exit before the next cell, or it would count against that cell.
    pub(crate) fn is_large(&self) -> bool {
        self.bytes > self.get_limit_bytes() / 2
    }

    /// Returns and clears whether the server, rather than the OOM killer, enforced the limit.
    pub(crate) fn take_limit_exceeded(&mut self) -> bool {
        std::mem::take(&mut self.is_limit_exceeded)
    }

    /// Sets the allowance to what `checkpoints` may come to need. May kill the undo checkpoint.
    pub(crate) async fn resize(&mut self, checkpoints: &mut CheckpointSet) {
        let limit = self.get_limit_bytes();
        let mut used = self.get_used_bytes();
        if used > limit + limit / 4 && checkpoints.kill_frozen_undo().await {
            used = self.get_used_bytes();
        }
        let bytes = match checkpoints.has_frozen() {
            true => used.saturating_sub(INTERPRETER_BYTES).max(STEP_BYTES),
            // A limit below the current usage would be rejected, or would kill the kernel.
            false if used > limit => used - limit + STEP_BYTES,
            false => 0,
        };
        let bytes = bytes.next_multiple_of(STEP_BYTES);
        self.usage_at_last_measurement = 0;
        if std::mem::replace(&mut self.bytes, bytes) != bytes
            && let Some(jail) = self.host.get_kernel_jail()
        {
            jail.set_checkpoint_allowance(&self.kernel_id, bytes).await;
        }
    }

    /// The delay before a request's first [`Self::poll`], or `None` if it needs no polling.
    pub(crate) fn get_first_poll_delay(&self) -> Option<Duration> {
        self.needs_polling().then_some(MIN_POLL_INTERVAL)
    }

    pub(crate) async fn poll(&mut self, checkpoints: &mut CheckpointSet) -> MemoryAction {
        let (limit, used) = (self.get_limit_bytes(), self.get_used_bytes());
        if used > limit && used > self.usage_at_last_measurement + STEP_BYTES {
            self.usage_at_last_measurement = used;
            if self.check_limit_exceeded(checkpoints).await {
                return MemoryAction::KillKernel;
            }
            if let Some(process) = checkpoints
                .get_frozen_latest()
                .map(|frozen| frozen.process.clone())
                && run_blocking(move || process.measure_private_memory()).await > Some(limit / 4)
            {
                return MemoryAction::SpillCheckpoint;
            }
        }
        let seconds_to_limit = limit.saturating_sub(used) as f64 / MAX_ALLOCATION_BYTES_PER_SECOND;
        let interval = Duration::from_secs_f64(seconds_to_limit);
        MemoryAction::PollAfter(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))
    }

    /// Whether the session is over its limit without its checkpoints, so the kernel must be killed.
    pub(crate) async fn check_limit_exceeded(&mut self, checkpoints: &mut CheckpointSet) -> bool {
        // The cell may finish while its kernel is being killed, after which usage is low again.
        if self.is_limit_exceeded {
            return true;
        }
        let max_bytes = self.get_limit_bytes() + STEP_BYTES;
        if !self.needs_polling() || self.get_used_bytes() <= max_bytes {
            return false;
        }
        // Pages that two checkpoints share are private to neither, and would be charged to the cell.
        checkpoints.kill_frozen_undo().await;
        let Some(jail) = self.host.get_kernel_jail() else {
            return false;
        };
        // Usage is read before and after, so that concurrent allocation can only lower the result.
        let used_before = self.get_used_bytes();
        let processes: Vec<_> = jail
            .checkpoint_processes()
            .lock()
            .values()
            .cloned()
            .collect();
        let checkpoint_bytes: u64 = run_blocking(move || {
            processes
                .iter()
                .filter_map(|process| process.measure_private_memory())
                .sum()
        })
        .await;
        let used = used_before.min(self.get_used_bytes());
        self.is_limit_exceeded = used.saturating_sub(checkpoint_bytes) > max_bytes;
        self.is_limit_exceeded
    }

    /// A kernel can also use the allowance of another kernel in the same jail.
    fn needs_polling(&self) -> bool {
        self.bytes > STEP_BYTES || self.host.count_kernels() > 1
    }

    fn get_limit_bytes(&self) -> u64 {
        self.host.get_kernel_settings().memory_bytes()
    }

    fn get_used_bytes(&self) -> u64 {
        self.host
            .get_kernel_jail()
            .map_or(0, |jail| jail.get_memory_bytes())
    }
}
