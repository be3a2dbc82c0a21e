//! Connects to a kernel's sockets in a directory that the kernel can modify.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{FileType, Mode, OFlags, fstat, openat};
use tokio::net::UnixStream;

use crate::Channel;

/// A connected stream for each of a kernel's sockets, before the handshake.
#[derive(Debug)]
pub struct Streams {
    pub shell: UnixStream,
    pub iopub: UnixStream,
    pub stdin: UnixStream,
    /// `None` for a kernel that is interrupted by signal, which saves three file descriptors.
    pub control: Option<UnixStream>,
}

impl Streams {
    /// Does not retry. `NotFound` and `ConnectionRefused` mean that the kernel is not listening
    /// yet.
    pub async fn open(
        directory: BorrowedFd<'_>,
        prefix: &str,
        with_control: bool,
    ) -> io::Result<Self> {
        let open = |channel: Channel| open_socket(directory, channel.socket_name(prefix));
        Ok(Self {
            shell: open(Channel::Shell).await?,
            iopub: open(Channel::Iopub).await?,
            stdin: open(Channel::Stdin).await?,
            control: match with_control {
                true => Some(open(Channel::Control).await?),
                false => None,
            },
        })
    }
}

/// Connects through `/proc/self/fd` to the inode that `fstat` checked, so a symlink cannot redirect
/// the connection to a host socket. This also keeps the address within the length of `sun_path`.
async fn open_socket(directory: BorrowedFd<'_>, name: String) -> io::Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = openat(directory, &name, flags, Mode::empty())?;
    if FileType::from_raw_mode(fstat(&file)?.st_mode) != FileType::Socket {
        let message = format!("the kernel's {name} is not a socket");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
}
