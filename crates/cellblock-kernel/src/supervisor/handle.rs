//! The interface through which other tasks use a supervised kernel.

use std::sync::Arc;

use cellblock_model::redaction::Redactor;
use cellblock_model::{ErrorKind, Result};
use cellblock_wire::{Channel, Message, Sender};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::job::{ActivityGuard, CellJob};
use super::notices::PendingNotices;
use super::queue::{Job, RequestQueue, build_closed_error};
use super::task::{KernelGuard, KernelSupervisor};
use crate::connection::{FrontendSubscribers, KernelConnection, MessageRouter};
use crate::execution::StopRequest;
use crate::frontend::send_error;
use crate::host::{KernelHost, KernelInfo};

pub struct SupervisorHandle {
    pub(super) queue: RequestQueue,
    pub(super) router: Arc<MessageRouter>,
    pub(super) published: Mutex<PublishedState>,
    pub(super) task_exited: CancellationToken,
}

/// What the supervisor's task shares with callers that cannot wait in the queue.
pub(super) struct PublishedState {
    pub(super) info: KernelInfo,
    /// The notices that were pending when the kernel last stopped.
    pub(super) undelivered_notices: PendingNotices,
    /// `Some` while the kernel is running.
    pub(super) sender: Option<Sender>,
    /// The content of the latest process's `kernel_info_reply`.
    pub(super) kernel_info_reply: Option<Arc<RawValue>>,
}

impl SupervisorHandle {
    /// Spawns the supervisor's task. Without a `warm_kernel`, the first job starts the kernel.
    pub fn spawn(
        host: Arc<dyn KernelHost>,
        info: KernelInfo,
        warm_kernel: Option<KernelConnection>,
        notices: PendingNotices,
        queue_capacity: usize,
    ) -> Arc<Self> {
        let handle = Arc::new(Self {
            queue: RequestQueue::new(queue_capacity),
            router: warm_kernel
                .as_ref()
                .map_or_default(|kernel| kernel.router.clone()),
            published: Mutex::new(PublishedState {
                info,
                undelivered_notices: notices.clone(),
                sender: None,
                kernel_info_reply: None,
            }),
            task_exited: CancellationToken::new(),
        });
        KernelSupervisor::spawn(host, handle.clone(), warm_kernel, notices);
        handle
    }

    pub fn info(&self) -> KernelInfo {
        self.published.lock().info.clone()
    }

    /// The notices that the first cell after a server restart must report.
    pub fn get_undelivered_notices(&self) -> PendingNotices {
        self.published.lock().undelivered_notices.clone()
    }

    /// `None` until the kernel has started once in this server process.
    pub fn get_kernel_info_reply(&self) -> Option<Arc<RawValue>> {
        self.published.lock().kernel_info_reply.clone()
    }

    pub fn subscribers(&self) -> &FrontendSubscribers {
        &self.router.subscribers
    }

    /// Takes effect immediately, also for a running cell.
    pub fn set_redactor(&self, redactor: Option<&Redactor>) {
        self.router.set_redactor(redactor);
    }

    /// Whether a cell is running or queued.
    pub fn is_busy(&self) -> bool {
        self.queue.has_cells()
    }

    /// Fails with `AtCapacity` if the queue is full.
    pub fn check_capacity(&self) -> Result<()> {
        self.queue.check_capacity()
    }

    /// Fails with `AtCapacity` if `message` would exceed the queue's limit in bytes.
    pub fn check_byte_capacity(&self, message: &Message) -> Result<()> {
        self.queue.check_byte_capacity(message)
    }

    /// The caller checks the capacity first.
    pub fn submit_cell(&self, job: CellJob) -> Result<()> {
        self.queue.push(Job::Cell(Box::new(job)))
    }

    /// Queues a frontend's shell message other than an `execute_request`.
    pub fn submit_frontend_request(&self, request: Message, activity: ActivityGuard) -> Result<()> {
        self.queue.remove_jobs(|job| {
            matches!(job, Job::FrontendRequest(comm, _) if self.router.remove_accepted_comm(&comm.header))
        });
        self.queue.check_byte_capacity(&request)?;
        self.queue.check_capacity()?;
        self.queue
            .push(Job::FrontendRequest(Box::new(request), activity))?;
        self.offer_queued_comms();
        Ok(())
    }

    /// Bypasses the queue, since the running cell is waiting for the reply.
    pub fn send_input_reply(&self, reply: Message) -> Result<()> {
        let header = reply.header.clone();
        let sender = self.published.lock().sender.clone();
        if let Some(sender) = sender {
            sender.send(Channel::Stdin, reply)?;
        }
        self.subscribers().unregister_request(&header);
        Ok(())
    }

    /// Joins the queue immediately, and resolves when the earlier jobs have finished.
    ///
    /// The guard's methods are not cancel-safe, so call them from a detached task.
    pub fn acquire(&self) -> impl Future<Output = Result<KernelGuard>> + use<> {
        let (sender, receiver) = oneshot::channel();
        let pushed = self.queue.push(Job::Acquire(sender));
        async move {
            pushed?;
            receiver.await.map_err(|_| build_closed_error())
        }
    }

    /// Interrupts the running request. Queued jobs still run.
    pub fn interrupt(&self) {
        self.queue.stop_running(StopRequest::Interrupt);
    }

    /// Finishes the queued cells that satisfy `predicate`, without running them.
    pub fn cancel_queued_cells(&self, reason: &str, predicate: impl Fn(&CellJob) -> bool) {
        self.cancel_jobs(
            reason,
            |job| matches!(job, Job::Cell(cell) if predicate(cell)),
        );
    }

    /// Cancels the queued cells and frontend requests, and interrupts the running one.
    pub fn interrupt_all(&self, reason: &str) {
        self.stop_all(reason, StopRequest::Interrupt);
    }

    /// Cancels the queued cells and frontend requests, and kills the kernel if one is running.
    pub fn abort_all(&self, reason: &'static str) {
        self.stop_all(reason, StopRequest::Abort(reason));
    }

    /// Aborts every job and rejects new ones. The task then kills the kernel and exits.
    pub fn close(&self, reason: &'static str) {
        self.queue.close(|| self.abort_all(reason));
    }

    /// Resolves when the task has exited, after [`Self::close`].
    pub async fn wait_until_closed(&self) {
        self.task_exited.cancelled().await;
    }

    /// Sends the running cell a copy of each queued comm message, since it may be awaiting one.
    /// The kernel accepts a copy only while the cell awaits.
    pub(super) fn offer_queued_comms(&self) {
        let sender = {
            let published = self.published.lock();
            published
                .sender
                .clone()
                .filter(|_| published.info.is_builtin_python())
        };
        let Some(sender) = sender else {
            return;
        };
        self.queue.for_each_frontend_request(|request| {
            if matches!(request.msg_type(), "comm_open" | "comm_msg" | "comm_close")
                && let Some(cell) = self.router.record_comm_offer(&request.header)
            {
                // If the send fails, the original is still in the queue.
                let _ = sender.send(Channel::Stdin, request.clone().with_parent(&cell));
            }
        });
    }

    fn stop_all(&self, reason: &str, stop: StopRequest) {
        self.cancel_jobs(reason, |job| !matches!(job, Job::Acquire(_)));
        self.queue.stop_running(stop);
    }

    fn cancel_jobs(&self, reason: &str, predicate: impl Fn(&Job) -> bool) {
        for job in self.queue.remove_jobs(predicate) {
            match job {
                Job::Cell(cell) => cell.cancel(self.subscribers(), reason),
                Job::FrontendRequest(request, _) => {
                    let error = ErrorKind::Conflict.with_message(reason);
                    send_error(self.subscribers(), Channel::Shell, &request.header, &error);
                }
                Job::Acquire(_) => {}
            }
        }
    }
}
