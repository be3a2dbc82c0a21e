//! The task that reads a kernel's sockets and pipes continuously, independently of any client.

use std::sync::Arc;
use std::time::Duration;

use cellblock_wire::{Channel, Message, Receiver};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::pipe::{OutputPipe, OutputPipes};
use super::router::{MessageRouter, is_idle_status};
use crate::output::StreamName;

/// How long to wait for EOF on a dead kernel's sockets, which a child process may have inherited.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);
/// Consecutive small writes are read at this interval, so that each does not wake the reader.
const BATCH_INTERVAL: Duration = Duration::from_millis(1);
const SMALL_READ_BYTES: usize = 16 << 10;

pub(super) struct KernelOutputReader {
    task: JoinHandle<(OutputPipes, Option<cellblock_wire::Error>)>,
    closed: CancellationToken,
    stop_on_drop: DropGuard,
}

impl KernelOutputReader {
    pub(super) fn spawn(
        receiver: Receiver,
        mut pipes: OutputPipes,
        router: Arc<MessageRouter>,
    ) -> Self {
        let (closed, stop) = (CancellationToken::new(), CancellationToken::new());
        let (close_on_drop, stop_on_drop) =
            (closed.clone().drop_guard(), stop.clone().drop_guard());
        let task = tokio::spawn(async move {
            let _close_on_drop = close_on_drop;
            let reading = read_until_error(receiver, &mut pipes, &router);
            let error = stop.run_until_cancelled(reading).await;
            (pipes, error)
        });
        Self {
            task,
            closed,
            stop_on_drop,
        }
    }

    /// Resolves when the kernel has closed its sockets or violated the protocol.
    pub(super) async fn wait_until_closed(&self) {
        self.closed.cancelled().await;
    }

    /// Routes a dead kernel's last messages. Returns its pipes, and its protocol violation if any.
    pub(super) async fn finish(self) -> Option<(OutputPipes, Option<String>)> {
        let _ = timeout(CLOSE_TIMEOUT, self.wait_until_closed()).await;
        drop(self.stop_on_drop);
        let (pipes, error) = self.task.await.ok()?;
        let violation = error.filter(|error| !matches!(error, cellblock_wire::Error::Closed));
        Some((pipes, violation.map(|error| error.to_string())))
    }
}

/// Routes the text that `read` returns for each pipe.
pub(super) fn forward_pipes(
    pipes: &mut OutputPipes,
    router: &MessageRouter,
    read: fn(&mut OutputPipe) -> String,
) {
    router.route_text(StreamName::Stdout, read(&mut pipes.stdout));
    router.route_text(StreamName::Stderr, read(&mut pipes.stderr));
}

async fn read_until_error(
    mut receiver: Receiver,
    pipes: &mut OutputPipes,
    router: &MessageRouter,
) -> cellblock_wire::Error {
    let mut last_small_read: Option<Instant> = None;
    loop {
        let should_batch = last_small_read.is_some_and(|time| time.elapsed() < BATCH_INTERVAL);
        tokio::select! {
            received = receiver.recv() => match received {
                Ok((channel, message)) => forward_message(channel, message, pipes, router),
                Err(error) => return error,
            },
            (name, text) = read_next_text(pipes, should_batch) => {
                last_small_read = (text.len() < SMALL_READ_BYTES).then(Instant::now);
                router.route_text(name, text);
            }
        }
        tokio::task::coop::consume_budget().await;
    }
}

async fn read_next_text(pipes: &mut OutputPipes, should_batch: bool) -> (StreamName, String) {
    if should_batch {
        pipes.stdout.deregister();
        pipes.stderr.deregister();
        sleep(BATCH_INTERVAL).await;
    }
    tokio::select! {
        text = pipes.stdout.read_text() => (StreamName::Stdout, text),
        text = pipes.stderr.read_text() => (StreamName::Stderr, text),
    }
}

/// Routes the text that was written before `message`, and then `message`.
fn forward_message(
    channel: Channel,
    message: Message,
    pipes: &mut OutputPipes,
    router: &MessageRouter,
) {
    match (channel, message.msg_type()) {
        (Channel::Iopub, "status") if is_idle_status(&message) => {
            forward_pipes(pipes, router, OutputPipe::drain);
        }
        (Channel::Stdin, _) => forward_pipes(pipes, router, OutputPipe::drain),
        (Channel::Iopub, "status" | "execute_input" | "iopub_welcome") => {}
        (Channel::Iopub, _) => forward_pipes(pipes, router, OutputPipe::read_through_fence),
        (Channel::Shell | Channel::Control, _) => {}
    }
    router.route_message(channel, message);
}
