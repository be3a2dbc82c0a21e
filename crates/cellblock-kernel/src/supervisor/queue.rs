//! The jobs that wait for one kernel, in the order of their arrival.

use std::collections::VecDeque;
use std::sync::Arc;

use cellblock_model::{Error, ErrorKind, Result};
use cellblock_wire::Message;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use super::job::{ActivityGuard, CellJob};
use super::task::KernelGuard;
use crate::connection::estimate_message_bytes;
use crate::execution::{Execution, StopRequest};

/// The limit on the total size of queued frontend messages. A comm message may carry a whole file.
const MAX_QUEUED_BYTES: usize = 256 << 20;

pub(super) enum Job {
    Cell(Box<CellJob>),
    /// Any other message from a frontend, such as a `complete_request`.
    FrontendRequest(Box<Message>, ActivityGuard),
    /// A request for exclusive use of the kernel.
    Acquire(oneshot::Sender<KernelGuard>),
}

pub(super) struct RequestQueue {
    state: Mutex<QueueState>,
    job_added: Notify,
    /// Stops the running frontend request. A cell's [`Execution`] has its own channel.
    frontend_stop: watch::Sender<Option<StopRequest>>,
    capacity: usize,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<Job>,
    running_cell: Option<Arc<Execution>>,
    is_closed: bool,
}

impl RequestQueue {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            state: Mutex::default(),
            job_added: Notify::new(),
            frontend_stop: watch::Sender::new(None),
            capacity,
        }
    }

    pub(super) fn check_capacity(&self) -> Result<()> {
        if self.state.lock().jobs.len() < self.capacity {
            return Ok(());
        }
        let message = format!(
            "{} cells are already waiting for this kernel",
            self.capacity
        );
        Err(ErrorKind::AtCapacity
            .with_message(message)
            .with_hint("wait for some to end, or cancel them"))
    }

    pub(super) fn check_byte_capacity(&self, message: &Message) -> Result<()> {
        let state = self.state.lock();
        let queued = state.jobs.iter().filter_map(|job| match job {
            Job::Cell(cell) => cell.frontend_request.as_ref(),
            Job::FrontendRequest(request, _) => Some(&**request),
            Job::Acquire(_) => None,
        });
        if queued
            .chain([message])
            .map(estimate_message_bytes)
            .sum::<usize>()
            <= MAX_QUEUED_BYTES
        {
            return Ok(());
        }
        let max_mb = MAX_QUEUED_BYTES >> 20;
        let message = format!("at most {max_mb} MiB of messages may wait for this kernel");
        Err(ErrorKind::AtCapacity.with_message(message))
    }

    /// Does not check the capacity, since a restart must be able to enter a full queue.
    pub(super) fn push(&self, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(build_closed_error());
        }
        state
            .jobs
            .retain(|job| !matches!(job, Job::Acquire(sender) if sender.is_closed()));
        state.jobs.push_back(job);
        self.job_added.notify_one();
        Ok(())
    }

    /// Waits for the next job. Returns `None` once the queue is closed and empty. Cancel-safe.
    pub(super) async fn pop(&self) -> Option<Job> {
        loop {
            {
                let mut state = self.state.lock();
                if let Some(job) = state.jobs.pop_front() {
                    if let Job::Cell(cell) = &job {
                        state.running_cell = Some(cell.execution.clone());
                    }
                    self.frontend_stop.send_replace(None);
                    return Some(job);
                }
                if state.is_closed {
                    return None;
                }
            }
            self.job_added.notified().await;
        }
    }

    pub(super) async fn wait_for_job(&self) {
        while self.state.lock().jobs.is_empty() {
            self.job_added.notified().await;
        }
    }

    pub(super) fn clear_running_cell(&self) {
        self.state.lock().running_cell = None;
    }

    /// Whether a cell is running or queued.
    pub(super) fn has_cells(&self) -> bool {
        let state = self.state.lock();
        state.running_cell.is_some() || state.jobs.iter().any(|job| matches!(job, Job::Cell(_)))
    }

    pub(super) fn stop_running(&self, stop: StopRequest) {
        self.frontend_stop.send_replace(Some(stop));
        if let Some(execution) = &self.state.lock().running_cell {
            execution.request_stop(stop);
        }
    }

    pub(super) fn subscribe_to_frontend_stop(&self) -> watch::Receiver<Option<StopRequest>> {
        self.frontend_stop.subscribe()
    }

    /// Removes the jobs that satisfy `predicate`, and returns them in order.
    pub(super) fn remove_jobs(&self, predicate: impl Fn(&Job) -> bool) -> VecDeque<Job> {
        let jobs = &mut self.state.lock().jobs;
        let (removed, kept) = std::mem::take(jobs).into_iter().partition(predicate);
        *jobs = kept;
        removed
    }

    /// Calls `visit` with the queue locked.
    pub(super) fn for_each_frontend_request(&self, mut visit: impl FnMut(&Message)) {
        for job in &self.state.lock().jobs {
            if let Job::FrontendRequest(request, _) = job {
                visit(request);
            }
        }
    }

    /// Rejects further jobs. `drain` then runs, before an idle consumer is woken.
    pub(super) fn close(&self, drain: impl FnOnce()) {
        self.state.lock().is_closed = true;
        drain();
        self.remove_jobs(|_| true);
        self.job_added.notify_one();
    }
}

pub(super) fn build_closed_error() -> Error {
    ErrorKind::NotFound.with_message("the kernel has been shut down")
}
