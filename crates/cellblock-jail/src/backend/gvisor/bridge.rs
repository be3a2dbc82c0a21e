//! Forwards TCP connections from a gVisor sandbox's network stack to a listener in the outer jail.
//!
//! A bridge process in the sandbox listens on the same address. For each connection it sends a
//! message to the server, receives one end of a Unix socket pair, and copies data between the two.
//! The server copies data between the other end and a new connection to the real listener.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, copy_bidirectional};
use tokio::net::{TcpListener, TcpSocket, UnixStream};
use tokio::task::JoinSet;

use crate::channel::Channel;
use crate::error::Result;
use crate::protocol::Request;
use crate::socket::Socket;
use crate::sys;

/// Per listener. Further connections wait in the backlog.
const MAX_CONNECTIONS: usize = 256;

/// Runs in the server. The bridge stops when the jail terminates or a connection to the real
/// listener fails.
pub(super) async fn start_bridge(
    guest_init: &Channel,
    host_init: &Arc<Channel>,
    address: SocketAddr,
) -> Result<()> {
    let (socket, peer_end) = Socket::pair()?;
    guest_init
        .call_with_descriptors(Request::StartBridge(address), &[peer_end.as_fd()])
        .await?;
    tokio::spawn(serve_host_side(socket, Arc::clone(host_init), address));
    Ok(())
}

async fn serve_host_side(
    socket: Socket,
    host_init: Arc<Channel>,
    address: SocketAddr,
) -> io::Result<()> {
    let mut connections = JoinSet::new();
    while socket.receive::<()>().await?.is_some() {
        let (_, mut descriptors) = host_init
            .call(Request::CreateSocket(address))
            .await
            .map_err(io::Error::other)?;
        let unconnected = TcpSocket::from_std_stream(descriptors.pop().ok_or(Errno::MFILE)?.into());
        let mut connection = unconnected.connect(address).await?;
        connection.set_nodelay(true)?;
        let (mut local_end, peer_end) = UnixStream::pair()?;
        socket.send(&(), &[peer_end.as_fd()]).await?;
        connections.spawn(async move { copy_bidirectional(&mut local_end, &mut connection).await });
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
    }
    Ok(())
}

/// Runs in a fork of the guest init.
pub(super) fn serve_guest_side(listener: OwnedFd, server: OwnedFd) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?
        .block_on(async {
            let (listener, server) = (
                TcpListener::from_std(listener.into())?,
                Socket::new(server)?,
            );
            loop {
                let (connection, _) = listener.accept().await?;
                connection.set_nodelay(true)?;
                server.send(&(), &[]).await?;
                let (_, mut descriptors) = server.receive::<()>().await?.ok_or(Errno::PIPE)?;
                let host_stream = descriptors.pop().ok_or(Errno::MFILE)?;
                rustix::io::ioctl_fionbio(&host_stream, true)?;
                let (guest_stream, host_stream) = (
                    sys::register_with_tokio(connection.into_std()?.into())?,
                    sys::register_with_tokio(host_stream)?,
                );
                tokio::spawn(async move {
                    tokio::try_join!(
                        copy_stream(&guest_stream, &host_stream),
                        copy_stream(&host_stream, &guest_stream)
                    )
                });
            }
        })
}

/// Tokio's streams clear readiness after a short read and rely on `EPOLLRDHUP` to detect a
/// following EOF. gVisor does not report that event for a host socket, so this reads until EAGAIN.
async fn copy_stream(from: &AsyncFd<OwnedFd>, to: &AsyncFd<OwnedFd>) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from
            .async_io(Interest::READABLE, |from| {
                Ok(rustix::io::read(from, &mut buffer[..])?)
            })
            .await?;
        if length == 0 {
            return Ok(rustix::net::shutdown(to, Shutdown::Write)?);
        }
        let mut unsent = &buffer[..length];
        while !unsent.is_empty() {
            let send = |to: &OwnedFd| Ok(rustix::net::send(to, unsent, SendFlags::NOSIGNAL)?);
            unsent = &unsent[to.async_io(Interest::WRITABLE, send).await?..];
        }
    }
}
