//! Sends messages to a kernel without blocking.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;
use zeromq::{DealerSendHalf, SocketSend};

use crate::{Channel, Error, Key, Limits, Message, Result, codec};

/// The maximum number of queued messages on one channel. Their total size is limited to
/// [`Limits::message_bytes`].
pub const MAX_QUEUED_MESSAGES: usize = 4096;

#[derive(Clone)]
pub struct Sender(Arc<Shared>);

struct Shared {
    /// Each channel has its own queue, so a full shell channel does not block the control channel.
    queues: [Option<SendQueue>; 3],
    key: Key,
    queue_bytes: u32,
    closing: watch::Sender<bool>,
    _relays: Arc<JoinSet<()>>,
}

struct SendQueue {
    socket: Mutex<DealerSendHalf>,
    free_messages: Arc<Semaphore>,
    free_bytes: Arc<Semaphore>,
}

/// A message part that owns the message's queue permits. The zeromq crate's queue has no limit in
/// bytes, and dropping the part on dequeue releases the permits.
struct QueuedPart {
    part: Bytes,
    _permits: (OwnedSemaphorePermit, OwnedSemaphorePermit),
}

impl AsRef<[u8]> for QueuedPart {
    fn as_ref(&self) -> &[u8] {
        &self.part
    }
}

impl Sender {
    /// `sockets` holds the shell, control and stdin sockets, in that order.
    pub(crate) fn new(
        sockets: [Option<DealerSendHalf>; 3],
        key: Key,
        limits: Limits,
        closing: watch::Sender<bool>,
        relays: Arc<JoinSet<()>>,
    ) -> Self {
        let queue_bytes = u32::try_from(limits.message_bytes).unwrap_or(u32::MAX);
        let queues = sockets.map(|socket| {
            socket.map(|socket| SendQueue {
                socket: Mutex::new(socket),
                free_messages: Arc::new(Semaphore::new(MAX_QUEUED_MESSAGES)),
                free_bytes: Arc::new(Semaphore::new(queue_bytes as usize)),
            })
        });
        Self(Arc::new(Shared {
            queues,
            key,
            queue_bytes,
            closing,
            _relays: relays,
        }))
    }

    /// Signs `message` and queues it. After [`Error::QueueFull`] or [`Error::TooLarge`], nothing
    /// was sent and the connection is still usable.
    pub fn send(&self, channel: Channel, message: Message) -> Result<()> {
        let [shell, control, stdin] = &self.0.queues;
        let queue = match channel {
            Channel::Shell => shell,
            Channel::Control => control,
            Channel::Stdin => stdin,
            Channel::Iopub => return Err(Error::ReceiveOnly),
        };
        let queue = queue
            .as_ref()
            .filter(|_| !*self.0.closing.borrow())
            .ok_or(Error::Closed)?;

        let mut parts = codec::encode(message, &self.0.key);
        let (bytes, limit) = (
            parts.iter().map(Bytes::len).sum(),
            self.0.queue_bytes as usize,
        );
        if bytes > limit {
            return Err(Error::TooLarge { bytes, limit });
        }
        let permits = queue
            .reserve(bytes as u32)
            .ok_or(Error::QueueFull(channel))?;
        parts[0] = Bytes::from_owner(QueuedPart {
            part: parts[0].clone(),
            _permits: permits,
        });

        // The zeromq crate's queue is longer than ours, so the first poll completes the send.
        let mut socket = queue.socket.lock();
        let mut sending = socket.send(parts.try_into().expect("a message has parts"));
        match sending
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(Ok(())) => Ok(()),
            Poll::Ready(Err(_)) | Poll::Pending => Err(Error::Closed),
        }
    }
}

impl SendQueue {
    fn reserve(&self, bytes: u32) -> Option<(OwnedSemaphorePermit, OwnedSemaphorePermit)> {
        let message = self.free_messages.clone().try_acquire_owned().ok()?;
        Some((
            message,
            self.free_bytes.clone().try_acquire_many_owned(bytes).ok()?,
        ))
    }
}

impl std::fmt::Debug for Sender {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Sender").finish_non_exhaustive()
    }
}
