//! JSON messages with `SCM_RIGHTS` descriptors, over a `SOCK_SEQPACKET` socket pair.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Context, Result};
use crate::sys;

/// The maximum size of a message to a helper, just below Linux's default `SO_SNDBUF`.
const MAX_REQUEST_BYTES: usize = 200 * 1024;
/// The maximum size of a message to the server.
const MAX_EVENT_BYTES: usize = 16 * 1024;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(16));

/// A message and its descriptors, or `None` at EOF.
pub(crate) type Received<T> = Option<(T, Vec<OwnedFd>)>;

/// The non-blocking end of a socket pair, registered with Tokio.
pub(crate) struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self(sys::register_with_tokio(socket)?))
    }

    /// Also returns the peer's end, which is blocking.
    pub(crate) fn pair() -> Result<(Self, OwnedFd)> {
        let create_pair = || {
            let (local_end, peer_end) = rustix::net::socketpair(
                AddressFamily::UNIX,
                SocketType::SEQPACKET,
                SocketFlags::CLOEXEC,
                None,
            )?;
            io::Result::Ok((Self::new(local_end)?, peer_end))
        };
        create_pair().context("create a socket pair")
    }

    pub(crate) async fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        self.0
            .async_io(Interest::WRITABLE, |socket| {
                send(socket, message, descriptors)
            })
            .await
    }

    /// Fails with `WouldBlock` if the send buffer is full.
    pub(crate) fn try_send(&self, message: &impl Serialize) -> io::Result<()> {
        send(&self.0, message, &[])
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> io::Result<Received<T>> {
        self.0
            .async_io(Interest::READABLE, |socket| {
                receive_into(socket, &mut [0; MAX_EVENT_BYTES])
            })
            .await
    }

    /// Uses `shutdown`, so both sides see EOF even if another process holds a copy of this end.
    pub(crate) fn close(&self) {
        let _ = rustix::net::shutdown(&self.0, Shutdown::Both);
    }
}

pub(crate) fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let bytes = serde_json::to_vec(message)?;
    if bytes.len() > MAX_REQUEST_BYTES {
        return Err(rustix::io::Errno::TOOBIG.into());
    }
    let mut ancillary_storage = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut ancillary_storage);
    if !descriptors.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(rustix::io::Errno::TOOMANYREFS.into());
    }
    let slices = [IoSlice::new(&bytes)];
    retry_on_intr(|| rustix::net::sendmsg(&socket, &slices, &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Blocks until a message arrives. For helper processes.
pub(crate) fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Received<T>> {
    // Peek at the length first, so that an idle helper does not hold a buffer of the maximum size.
    let flags = RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, length) = retry_on_intr(|| rustix::net::recv(&socket, &mut [0; 1], flags))?;
    receive_into(socket, &mut vec![0; length.max(1)])
}

fn receive_into<T: DeserializeOwned>(
    socket: impl AsFd,
    buffer: &mut [u8],
) -> io::Result<Received<T>> {
    let mut ancillary_storage = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut ancillary_storage);
    let received = retry_on_intr(|| {
        let mut slices = [IoSliceMut::new(buffer)];
        rustix::net::recvmsg(
            &socket,
            &mut slices,
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let mut descriptors = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    match received.bytes {
        0 => Ok(None),
        length => Ok(Some((
            serde_json::from_slice(&buffer[..length])?,
            descriptors,
        ))),
    }
}
