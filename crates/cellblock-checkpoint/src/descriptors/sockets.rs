//! Sockets that have no peer in another process: socket pairs, listeners and unconnected sockets.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
    getpeername, getsockname, socketpair, sockopt,
};

use super::{Descriptor, DescriptorTable, Kind};
use crate::error::{Context, Result};
use crate::syscall::syscall;

/// The options that are copied, as (level, name).
const OPTIONS: [(i32, i32); 8] = [
    (libc::SOL_SOCKET, libc::SO_REUSEADDR),
    (libc::SOL_SOCKET, libc::SO_REUSEPORT),
    (libc::SOL_SOCKET, libc::SO_KEEPALIVE),
    (libc::SOL_SOCKET, libc::SO_BROADCAST),
    (libc::SOL_SOCKET, libc::SO_RCVTIMEO),
    (libc::SOL_SOCKET, libc::SO_SNDTIMEO),
    (libc::IPPROTO_TCP, libc::TCP_NODELAY),
    (libc::IPPROTO_IPV6, libc::IPV6_V6ONLY),
];

/// One end of a connection whose other end is in the table too.
pub(super) struct PairedSocket {
    peer: RawFd,
    socket_type: SocketType,
    unread: Vec<u8>,
}

/// A socket that is not connected.
pub(super) struct BoundSocket {
    socket_type: SocketType,
    address: SocketAddrAny,
    is_listening: bool,
    /// The value and length of each of [`OPTIONS`]. The length is zero where the socket lacks it.
    options: [([u8; 16], u32); OPTIONS.len()],
}

pub(super) fn create_disconnected() -> Result<OwnedFd, Errno> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?
    .0)
}

/// A connected socket is [`Kind::External`] unless [`match_pairs`] finds its peer.
pub(super) fn classify(descriptor: &Descriptor) -> Kind {
    let capture = || {
        Ok::<_, Errno>(BoundSocket {
            socket_type: sockopt::socket_type(descriptor)?,
            address: getsockname(descriptor)?,
            is_listening: sockopt::socket_acceptconn(descriptor)?,
            options: OPTIONS.map(|(level, name)| {
                let (mut value, mut length) = ([0; 16], 16u32);
                // SAFETY: Linux stores at most `length` bytes.
                let result = unsafe {
                    syscall!(
                        SYS_getsockopt,
                        descriptor.number,
                        level,
                        name,
                        &raw mut value,
                        &raw mut length
                    )
                };
                (value, result.map_or(0, |_| length))
            }),
        })
    };
    match getpeername(descriptor) {
        Err(Errno::NOTCONN) => {
            capture().map_or(Kind::External, |socket| Kind::BoundSocket(socket.into()))
        }
        _ => Kind::External,
    }
}

/// `is_unnamed` is false for the empty path that `getsockname` yields.
fn has_name(address: &SocketAddrUnix) -> bool {
    address
        .path_bytes()
        .or(address.abstract_name())
        .is_some_and(|name| !name.is_empty())
}

fn ensure_name(descriptor: &Descriptor) -> Result<(), Errno> {
    if has_name(&getsockname(descriptor)?.try_into()?) {
        return Ok(());
    }
    // Not an automatic name, which gVisor does not give a connected socket.
    let name = format!(
        "cellblock-{}-{}",
        rustix::process::getpid(),
        descriptor.status.st_ino
    );
    rustix::net::bind(
        descriptor,
        &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    )
}

/// Finds the Unix sockets that are connected to each other.
///
/// A jail may not ask Linux for a socket's peer. So each unnamed socket is bound to an
/// abstract name, which its peer's `getpeername` then returns.
pub(super) fn match_pairs(table: &mut [Descriptor]) -> Result<()> {
    let is_candidate = |descriptor: &Descriptor| {
        matches!(descriptor.kind, Kind::External)
            && descriptor.get_file_type() == FileType::Socket
            && sockopt::socket_domain(descriptor) == Ok(AddressFamily::UNIX)
    };
    let mut candidates: Vec<_> = (0..table.len())
        .filter(|index| is_candidate(&table[*index]))
        .collect();
    candidates.retain(|index| ensure_name(&table[*index]).is_ok());
    let get_addresses = |descriptor: &Descriptor| {
        Some((
            getsockname(descriptor).ok()?,
            getpeername(descriptor).ok()??,
        ))
    };
    let addresses: Vec<_> = candidates
        .into_iter()
        .filter_map(|index| Some((index, get_addresses(&table[index])?)))
        .collect();
    for (index, (own, peer)) in &addresses {
        let Some((peer_index, _)) = addresses.iter().find(|(other, addresses)| {
            other != index && (&addresses.0, &addresses.1) == (peer, own)
        }) else {
            continue;
        };
        let (descriptor, peer) = (&table[*index], table[*peer_index].number);
        let capture = || {
            let socket_type = sockopt::socket_type(descriptor)?;
            let mut unread = vec![0; rustix::io::ioctl_fionread(descriptor)? as usize];
            if !unread.is_empty() {
                if socket_type != SocketType::STREAM {
                    // Peeking shows only the first datagram.
                    return Ok(Kind::External);
                }
                let (length, _) = rustix::net::recv(
                    descriptor,
                    &mut unread[..],
                    RecvFlags::PEEK | RecvFlags::DONTWAIT,
                )?;
                unread.truncate(length);
            }
            Ok(Kind::PairedSocket(PairedSocket {
                peer,
                socket_type,
                unread,
            }))
        };
        table[*index].kind = capture().context(format_args!(
            "read the socket at descriptor {}",
            descriptor.number
        ))?;
    }
    Ok(())
}

impl PairedSocket {
    /// The end with the lower number restores both.
    pub(super) fn restore(
        &self,
        descriptor: &Descriptor,
        table: &DescriptorTable,
    ) -> Result<(), Errno> {
        let Some(
            peer @ Descriptor {
                kind: Kind::PairedSocket(other),
                ..
            },
        ) = table.find(self.peer)
        else {
            return Err(Errno::NOTCONN);
        };
        if other.peer != descriptor.number {
            return Err(Errno::NOTCONN);
        }
        if descriptor.number > peer.number {
            return Ok(());
        }
        let (own_end, peer_end) = socketpair(
            AddressFamily::UNIX,
            self.socket_type,
            SocketFlags::CLOEXEC,
            None,
        )?;
        for (sender, unread) in [(&peer_end, &self.unread), (&own_end, &other.unread)] {
            if !unread.is_empty()
                && rustix::net::send(sender, unread, SendFlags::DONTWAIT)? < unread.len()
            {
                return Err(Errno::NOBUFS);
            }
        }
        descriptor.install(own_end)?;
        peer.install(peer_end)
    }
}

impl BoundSocket {
    pub(super) fn restore(&self, descriptor: &Descriptor) -> Result<(), Errno> {
        let socket = rustix::net::socket_with(
            self.address.address_family(),
            self.socket_type,
            SocketFlags::CLOEXEC,
            None,
        )?;
        self.restore_options(&socket);
        if let Ok(address) = SocketAddrUnix::try_from(self.address.clone()) {
            if let Some(path) = address.path()
                && rustix::fs::lstat(&*path)
                    .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Socket)
            {
                rustix::fs::unlink(&*path)?;
            }
            if has_name(&address) {
                rustix::net::bind(&socket, &address)?;
            }
        } else if std::net::SocketAddr::try_from(self.address.clone())?.port() != 0 {
            // The dead kernel's connections may still be in TIME_WAIT.
            sockopt::set_socket_reuseaddr(&socket, true)?;
            rustix::net::bind(&socket, &self.address)?;
        }
        if self.is_listening {
            rustix::net::listen(&socket, libc::SOMAXCONN)?;
        }
        self.restore_options(&socket);
        descriptor.install(socket)
    }

    fn restore_options(&self, socket: impl AsFd) {
        for ((level, name), (value, length)) in OPTIONS
            .iter()
            .zip(&self.options)
            .filter(|(_, (_, length))| *length > 0)
        {
            // SAFETY: `value` holds `length` bytes.
            let _ = unsafe {
                syscall!(
                    SYS_setsockopt,
                    socket.as_fd().as_raw_fd(),
                    *level,
                    *name,
                    value.as_ptr(),
                    *length
                )
            };
        }
    }
}
