//! A kernel's stdout and stderr pipes, which are read up to each fence.
//!
//! Before a Python kernel sends a display on IOPub, it writes a fence to both pipes. The text after
//! a fence is not returned until that display has been routed, which keeps the two in order.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use memchr::memmem;
use rustix::buffer::spare_capacity;
use tokio::net::unix::pipe::Receiver;

use crate::output::Utf8Decoder;

/// Its first byte never occurs in UTF-8, so valid text is never buffered as a partial fence.
pub(super) type Fence = [u8; 16];

pub(super) fn generate_fence() -> Fence {
    let mut fence = uuid::Uuid::new_v4().into_bytes().map(|byte| byte & 0x7f);
    fence[0] = 0xff;
    fence
}

pub(super) struct OutputPipes {
    pub(super) stdout: OutputPipe,
    pub(super) stderr: OutputPipe,
    pub(super) fence: Fence,
}

impl OutputPipes {
    /// Also returns the write ends of stdout and stderr, owned by the UID and GID in `owner`.
    pub(super) fn open(
        fence: Fence,
        owner: Option<(u32, u32)>,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        let (stdout, stdout_writer) = OutputPipe::open(fence, owner)?;
        let (stderr, stderr_writer) = OutputPipe::open(fence, owner)?;
        Ok((
            Self {
                stdout,
                stderr,
                fence,
            },
            [stdout_writer, stderr_writer],
        ))
    }
}

pub(super) struct OutputPipe {
    reader: PipeReader,
    buffer: FencedBuffer,
}

/// While a pipe is registered with epoll, every write wakes the runtime, even if nothing is polling it.
#[derive(Default)]
enum PipeReader {
    Registered(Receiver),
    Deregistered(OwnedFd),
    #[default]
    Closed,
}

impl OutputPipe {
    fn open(fence: Fence, owner: Option<(u32, u32)>) -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        if let Some((uid, gid)) = owner {
            // Only a pipe's owner can reopen it as `/dev/stdout`.
            std::os::unix::fs::fchown(&writer, Some(uid), Some(gid))?;
        }
        let reader = PipeReader::Registered(Receiver::from_owned_fd(reader.into())?);
        let buffer = FencedBuffer::new(fence);
        Ok((Self { reader, buffer }, writer.into()))
    }

    /// Waits for text that precedes the next fence. Cancel-safe.
    pub(super) async fn read_text(&mut self) -> String {
        loop {
            let text = self.buffer.take_until_fence();
            if !text.is_empty() {
                return text;
            }
            let Some(reader) = self
                .reader
                .register()
                .filter(|_| !self.buffer.is_at_fence())
            else {
                return std::future::pending().await;
            };
            let readiness = reader.readable().await;
            let read = || read_available(reader, &mut self.buffer.bytes);
            match readiness.and_then(|()| reader.try_io(read)) {
                Ok(1..) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => self.reader = PipeReader::Closed,
            }
        }
    }

    /// Removes the pipe from epoll until the next call of [`Self::read_text`].
    pub(super) fn deregister(&mut self) {
        self.reader = match std::mem::take(&mut self.reader) {
            PipeReader::Registered(reader) => reader
                .into_nonblocking_fd()
                .map_or(PipeReader::Closed, PipeReader::Deregistered),
            other => other,
        };
    }

    /// Returns the text before the next fence, and consumes that fence. Does not wait.
    pub(super) fn read_through_fence(&mut self) -> String {
        let mut text = self.buffer.take_until_fence();
        if !self.buffer.is_at_fence() {
            self.fill_buffer();
            text += &self.buffer.take_until_fence();
        }
        self.buffer.skip_fence();
        text
    }

    /// Returns all the text that has been written, without its fences. Does not wait.
    pub(super) fn drain(&mut self) -> String {
        self.fill_buffer();
        self.buffer.take_all()
    }

    fn fill_buffer(&mut self) {
        let _ = match &self.reader {
            PipeReader::Registered(reader) => read_available(reader, &mut self.buffer.bytes),
            PipeReader::Deregistered(reader) => read_available(reader, &mut self.buffer.bytes),
            PipeReader::Closed => return,
        };
    }
}

impl PipeReader {
    fn register(&mut self) -> Option<&Receiver> {
        *self = match std::mem::take(self) {
            Self::Deregistered(reader) => {
                Receiver::from_owned_fd_unchecked(reader).map_or(Self::Closed, Self::Registered)
            }
            other => other,
        };
        match self {
            Self::Registered(reader) => Some(reader),
            _ => None,
        }
    }
}

/// Makes one `read` of the size that `FIONREAD` reports, so that a fast writer cannot starve other work.
fn read_available(reader: &impl AsFd, bytes: &mut Vec<u8>) -> io::Result<usize> {
    bytes.reserve_exact((rustix::io::ioctl_fionread(reader)? as usize).max(1));
    Ok(rustix::io::read(reader, spare_capacity(bytes))?)
}

struct FencedBuffer {
    fence: Fence,
    bytes: Vec<u8>,
    decoder: Utf8Decoder,
}

impl FencedBuffer {
    fn new(fence: Fence) -> Self {
        Self {
            fence,
            bytes: Vec::new(),
            decoder: Utf8Decoder::default(),
        }
    }

    /// Stops at a complete fence, or at a trailing prefix of one.
    fn take_until_fence(&mut self) -> String {
        let end = memmem::find(&self.bytes, &self.fence).unwrap_or_else(|| {
            let length = self.bytes.len();
            let mut offsets = length.saturating_sub(self.fence.len() - 1)..length;
            offsets
                .find(|&offset| self.fence.starts_with(&self.bytes[offset..]))
                .unwrap_or(length)
        });
        let text = self.decoder.decode(&self.bytes[..end]);
        self.bytes.drain(..end);
        if self.bytes.is_empty() {
            self.bytes = Vec::new();
        }
        text
    }

    fn is_at_fence(&self) -> bool {
        self.bytes.starts_with(&self.fence)
    }

    fn skip_fence(&mut self) {
        if self.is_at_fence() {
            self.bytes.drain(..self.fence.len());
        }
    }

    fn take_all(&mut self) -> String {
        let mut text = self.take_until_fence();
        while self.is_at_fence() {
            self.skip_fence();
            text += &self.take_until_fence();
        }
        // A fence is written atomically, so once the pipe is empty the remainder is not part of one.
        text += &self.decoder.decode(&std::mem::take(&mut self.bytes));
        text + &self.decoder.finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fences_split_the_text_identically_for_any_read_size(
            expected in prop::collection::vec("[a数\n]{0,20}", 1..6),
            read_size in 1..40usize,
        ) {
            let fence = *b"\xffabcdefghijklmno";
            let written = expected.iter().map(String::as_bytes).collect::<Vec<_>>().join(&fence[..]);
            let mut buffer = FencedBuffer::new(fence);
            let mut actual = vec![String::new()];
            for chunk in written.chunks(read_size) {
                buffer.bytes.extend(chunk);
                *actual.last_mut().unwrap() += &buffer.take_until_fence();
                while buffer.is_at_fence() {
                    buffer.skip_fence();
                    actual.push(buffer.take_until_fence());
                }
            }
            prop_assert_eq!(actual, expected);
        }
    }
}
