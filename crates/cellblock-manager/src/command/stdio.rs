//! The pipes, or the terminal, between the server and a command.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use cellblock_jail::Stdio;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::{CommandRequest, TerminalSize};

/// The server's ends.
pub(super) struct CommandStdio {
    pub(super) stdin: Option<Sender>,
    pub(super) stdout: Receiver,
    /// A terminal has only one stream.
    pub(super) stderr: Option<Receiver>,
    pub(super) terminal: Option<OwnedFd>,
}

impl CommandStdio {
    /// The command's ends are given to `owner`, so that it can reopen them through `/dev/stdout`.
    pub(super) fn new(
        request: &CommandRequest,
        owner: Option<(u32, u32)>,
    ) -> io::Result<(Self, Stdio)> {
        let chown_to_owner = |end: OwnedFd| {
            if let Some((user, group)) = owner {
                std::os::unix::fs::fchown(&end, Some(user), Some(group))?;
            }
            Ok(end)
        };
        match request.terminal {
            Some(size) => Self::open_terminal(size, chown_to_owner),
            None => Self::open_pipes(request.stdin, chown_to_owner),
        }
    }

    fn open_pipes(
        has_input: bool,
        chown_to_owner: impl Fn(OwnedFd) -> io::Result<OwnedFd>,
    ) -> io::Result<(Self, Stdio)> {
        let open_output = || {
            let (reader, writer) = io::pipe()?;
            io::Result::Ok((
                Receiver::from_owned_fd(reader.into())?,
                chown_to_owner(writer.into())?,
            ))
        };
        let (stdin_writer, stdin) = if has_input {
            let (reader, writer) = io::pipe()?;
            (
                Some(Sender::from_owned_fd(writer.into())?),
                chown_to_owner(reader.into())?,
            )
        } else {
            (None, File::open("/dev/null")?.into())
        };
        let ((stdout_reader, stdout), (stderr_reader, stderr)) = (open_output()?, open_output()?);
        let server_ends = Self {
            stdin: stdin_writer,
            stdout: stdout_reader,
            stderr: Some(stderr_reader),
            terminal: None,
        };
        Ok((
            server_ends,
            Stdio {
                stdin,
                stdout,
                stderr,
            },
        ))
    }

    fn open_terminal(
        size: TerminalSize,
        chown_to_owner: impl Fn(OwnedFd) -> io::Result<OwnedFd>,
    ) -> io::Result<(Self, Stdio)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        resize_terminal(&master, size)?;
        let peer = chown_to_owner(ioctl_tiocgptpeer(&master, flags)?)?;
        // With IUTF8, a backspace erases a whole multi-byte character.
        let mut modes = tcgetattr(&peer)?;
        modes.input_modes |= InputModes::IUTF8;
        tcsetattr(&peer, OptionalActions::Now, &modes)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        let server_ends = Self {
            stdin: Some(Sender::from_owned_fd_unchecked(master.try_clone()?)?),
            stdout: Receiver::from_owned_fd_unchecked(master.try_clone()?)?,
            stderr: None,
            terminal: Some(master),
        };
        let command_ends = Stdio {
            stdin: peer.try_clone()?,
            stdout: peer.try_clone()?,
            stderr: peer,
        };
        Ok((server_ends, command_ends))
    }
}

pub(crate) fn resize_terminal(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows.get(),
        ws_col: size.cols.get(),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(tcsetwinsize(terminal, size)?)
}
