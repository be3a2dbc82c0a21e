//! Pipes that no other process needs: both ends are in the table, or the write end is closed.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};

use super::{Descriptor, Kind, is_same_inode};
use crate::error::{Context, Result};

pub(super) enum PipeEnd {
    Read {
        capacity: usize,
        content: Vec<u8>,
    },
    /// The read end restores it.
    Write,
}

fn is_read_end(flags: OFlags) -> bool {
    flags & OFlags::ACCMODE == OFlags::RDONLY
}

fn create_pipe(capacity: usize) -> Result<(OwnedFd, OwnedFd), Errno> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    fcntl_setpipe_size(&writer, capacity)?;
    Ok((reader, writer))
}

pub(super) fn create_disconnected(flags: OFlags) -> Result<OwnedFd, Errno> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok(if is_read_end(flags) { reader } else { writer })
}

pub(super) fn classify(descriptor: &Descriptor, table: &[Descriptor]) -> Result<Kind> {
    let is_anonymous = descriptor.path.to_bytes().starts_with(b"pipe:");
    let is_other_end = |other: &Descriptor| {
        is_same_inode(&other.status, &descriptor.status)
            && is_read_end(other.flags) != is_read_end(descriptor.flags)
    };
    let has_other_end = table.iter().any(is_other_end);
    Ok(match is_read_end(descriptor.flags) {
        true if is_anonymous && (has_other_end || has_no_writer(descriptor)) => {
            Kind::Pipe(capture_read_end(descriptor).context(format_args!(
                "read the pipe at descriptor {}",
                descriptor.number
            ))?)
        }
        false if is_anonymous && has_other_end => Kind::Pipe(PipeEnd::Write),
        _ => Kind::External,
    })
}

fn has_no_writer(descriptor: &Descriptor) -> bool {
    let mut events = [PollFd::new(descriptor, PollFlags::IN)];
    rustix::event::poll(&mut events, Some(&Timespec::default())).is_ok()
        && events[0].revents().contains(PollFlags::HUP)
}

/// Copies the unread bytes by `tee`, which leaves them in the pipe.
fn capture_read_end(descriptor: &Descriptor) -> Result<PipeEnd, Errno> {
    let capacity = fcntl_getpipe_size(descriptor)?;
    let mut content = vec![0; rustix::io::ioctl_fionread(descriptor)? as usize];
    if !content.is_empty() {
        let (reader, writer) = create_pipe(capacity)?;
        let copied = rustix::pipe::tee(descriptor, writer, content.len(), SpliceFlags::NONBLOCK);
        // A child process may have emptied the pipe meanwhile.
        let length = if copied == Err(Errno::AGAIN) {
            0
        } else {
            rustix::io::read(reader, &mut content[..copied?])?
        };
        content.truncate(length);
    }
    Ok(PipeEnd::Read { capacity, content })
}

impl PipeEnd {
    pub(super) fn restore(
        &self,
        descriptor: &Descriptor,
        table: &[Descriptor],
    ) -> Result<(), Errno> {
        let Self::Read { capacity, content } = self else {
            return Ok(());
        };
        let (reader, writer) = create_pipe(*capacity)?;
        rustix::io::write(&writer, content)?;
        // Duplicates too: one of a write end may precede the read end in the table.
        for end in table
            .iter()
            .filter(|end| is_same_inode(&end.status, &descriptor.status))
        {
            end.install(if is_read_end(end.flags) {
                &reader
            } else {
                &writer
            })?;
        }
        Ok(())
    }
}
