//! Receives messages from a kernel. Nothing is read ahead, so unread messages stay in the kernel's
//! memory.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::sync::{oneshot, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet, spawn_blocking};
use zeromq::SocketRecv;

use crate::relay::{FILLER_BYTES, LONG_FRAME_BYTES, RelayResult};
use crate::{Channel, Error, Key, Message, Result, codec};

/// Larger messages take 1 ms or more to verify, so they are decoded on a blocking thread.
const INLINE_DECODE_BYTES: usize = 256 * 1024;

pub struct Receiver {
    /// The open channels, in round-robin order.
    readers: VecDeque<ChannelReader>,
    decoding: Option<JoinHandle<Result<(Channel, Message)>>>,
    key: Key,
    closing: watch::Sender<bool>,
    _relays: Arc<JoinSet<()>>,
}

impl Receiver {
    pub(crate) fn new(
        readers: Vec<ChannelReader>,
        key: Key,
        closing: watch::Sender<bool>,
        relays: Arc<JoinSet<()>>,
    ) -> Self {
        Self {
            readers: readers.into(),
            decoding: None,
            key,
            closing,
            _relays: relays,
        }
    }

    /// Returns the next verified message. Order is preserved within a channel, but not between
    /// channels. Cancel-safe.
    ///
    /// [`Error::Closed`] is returned only after every message that the kernel wrote. Any error
    /// closes the connection, and later calls return `Closed`.
    pub async fn recv(&mut self) -> Result<(Channel, Message)> {
        let received = self.next_message().await;
        if received.is_err() {
            self.closing.send_replace(true);
            for reader in self.readers.drain(..) {
                reader.relay.abort();
            }
        }
        received
    }

    async fn next_message(&mut self) -> Result<(Channel, Message)> {
        loop {
            if let Some(decoding) = &mut self.decoding {
                let decoded = decoding.await;
                self.decoding = None;
                return decoded.map_err(io::Error::from)?;
            }
            let (channel, parts) = poll_fn(|context| self.poll_readers(context)).await?;
            let bytes: usize = parts.iter().map(Bytes::len).sum();
            let key = self.key.clone();
            let decode = move || match codec::decode(&parts, &key) {
                Ok(message) => Ok((channel, message)),
                Err(violation) => Err(violation.into_error(channel)),
            };
            if bytes <= INLINE_DECODE_BYTES {
                return decode();
            }
            self.decoding = Some(spawn_blocking(decode));
        }
    }

    fn poll_readers(&mut self, context: &mut Context<'_>) -> Poll<Result<(Channel, Vec<Bytes>)>> {
        for _ in 0..self.readers.len() {
            let reader = &mut self.readers[0];
            let (channel, polled) = (reader.channel, reader.poll_parts(context));
            if let Poll::Ready(Err(Error::Closed)) = polled {
                reader.relay.abort();
                self.readers.pop_front();
                continue;
            }
            self.readers.rotate_left(1);
            if let Poll::Ready(parts) = polled {
                return Poll::Ready(Ok((channel, parts?)));
            }
        }
        if self.readers.is_empty() {
            Poll::Ready(Err(Error::Closed))
        } else {
            Poll::Pending
        }
    }
}

impl std::fmt::Debug for Receiver {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Receiver").finish_non_exhaustive()
    }
}

/// The receiving side of one channel. The zeromq crate does not report disconnection, so the
/// channel ends when `received_count` reaches the count in the relay's [`RelayResult`].
pub(crate) struct ChannelReader {
    channel: Channel,
    socket: Box<dyn SocketRecv + Send + Sync>,
    received_count: u64,
    relay: AbortHandle,
    result_receiver: oneshot::Receiver<RelayResult>,
    relay_result: Option<RelayResult>,
    /// See [`LONG_FRAME_BYTES`].
    long_frame: Option<Bytes>,
}

impl ChannelReader {
    pub(crate) fn new(
        channel: Channel,
        socket: impl SocketRecv + Send + Sync + 'static,
        (relay, result_receiver): (AbortHandle, oneshot::Receiver<RelayResult>),
    ) -> Self {
        Self {
            channel,
            socket: Box::new(socket),
            received_count: 0,
            relay,
            result_receiver,
            relay_result: None,
            long_frame: None,
        }
    }

    fn poll_parts(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<Bytes>>> {
        if self.relay_result.is_none()
            && let Poll::Ready(relay_result) = Pin::new(&mut self.result_receiver).poll(context)
        {
            self.relay_result = Some(relay_result.map_err(|_| Error::Closed)?);
        }
        loop {
            if let Some(relay_result) = self
                .relay_result
                .take_if(|relay_result| relay_result.message_count == self.received_count)
            {
                return Poll::Ready(Err(relay_result.cause));
            }
            // This future can be dropped: the socket stores the waker and any partial message.
            let channel = self.channel;
            let parts = ready!(self.socket.recv().as_mut().poll(context))
                .map_err(|cause| Error::ZeroMq { channel, cause })?
                .into_vec();
            self.received_count += 1;
            if matches!(&parts[..], [only] if only.len() == FILLER_BYTES) {
                self.long_frame = None;
                continue;
            }
            if let Some(long) = parts.iter().rfind(|part| part.len() >= LONG_FRAME_BYTES) {
                self.long_frame = Some(long.clone());
            }
            return Poll::Ready(Ok(parts));
        }
    }
}
