//! The frozen process's end of its socket. Nothing here allocates.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::error::Error;
use crate::protocol::{ERROR_FLAG, REQUEST_WORDS, Request, VERSION};
use crate::syscall::{exit_process, syscall};

pub(crate) const ATTACHMENT_COUNT: usize = 3;

/// The process exits when the server closes the socket: that is how a checkpoint is discarded.
#[derive(Clone, Copy)]
pub(crate) struct Connection<'a>(pub(crate) BorrowedFd<'a>);

pub(crate) struct Received {
    pub(crate) request: Request,
    pub(crate) arguments: [usize; REQUEST_WORDS - 1],
    pub(crate) attachments: [Option<OwnedFd>; ATTACHMENT_COUNT],
}

impl Connection<'_> {
    pub(crate) fn receive_request(self) -> Received {
        let mut words = [[0; 8]; REQUEST_WORDS];
        let bytes = words.as_flattened_mut();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(ATTACHMENT_COUNT))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            recvmsg(
                self.0,
                &mut [IoSliceMut::new(bytes)],
                &mut ancillary,
                RecvFlags::CMSG_CLOEXEC,
            )
        };
        let length = rustix::io::retry_on_intr(receive).map_or(0, |message| message.bytes);
        self.read_exact(&mut bytes[length..]);

        let mut attachments = [const { None }; ATTACHMENT_COUNT];
        if let Some(RecvAncillaryMessage::ScmRights(descriptors)) = ancillary.drain().next() {
            attachments
                .iter_mut()
                .zip(descriptors)
                .for_each(|(slot, descriptor)| *slot = Some(descriptor));
        }
        let [request, arguments @ ..] = words.map(u64::from_le_bytes);
        Received {
            request: Request::from_word(request).unwrap_or_else(|| exit_process(libc::EPROTO)),
            arguments: arguments.map(|word| word as usize),
            attachments,
        }
    }

    pub(crate) fn read_exact(self, mut buffer: &mut [u8]) {
        while !buffer.is_empty() {
            match rustix::io::read(self.0, &mut *buffer) {
                Ok(length @ 1..) => buffer = &mut buffer[length..],
                Err(Errno::INTR) => {}
                Ok(0) | Err(_) => exit_process(0),
            }
        }
    }

    /// Writes memory that may not be readable. Returns how many bytes precede the first fault.
    pub(crate) fn write_memory(self, address: usize, length: usize) -> usize {
        let mut written = 0;
        while written < length {
            // SAFETY: Linux checks the range, and fails with EFAULT where it cannot read.
            match unsafe {
                syscall!(
                    SYS_write,
                    self.0.as_raw_fd(),
                    address + written,
                    length - written
                )
            } {
                Ok(count) => written += count,
                Err(Errno::INTR) => {}
                Err(Errno::FAULT) => break,
                Err(_) => exit_process(0),
            }
        }
        written
    }

    pub(crate) fn write_all<T: Copy>(self, values: &[T]) {
        self.write_memory(values.as_ptr() as usize, size_of_val(values));
    }

    pub(crate) fn send_chunk<T: Copy>(self, values: &[T]) {
        if !values.is_empty() {
            self.write_all(&[size_of_val(values) as u64]);
            self.write_all(values);
        }
    }

    pub(crate) fn end_response(self) {
        self.write_all(&[0u64]);
    }

    pub(crate) fn send_error(self, error: &Error) {
        self.write_all(&[
            ERROR_FLAG | error.step.len() as u64,
            error.errno.raw_os_error() as u64,
        ]);
        self.write_all(error.step.as_bytes());
    }

    pub(crate) fn send_greeting(self) {
        self.write_all(&[
            16,
            VERSION,
            rustix::process::getpid().as_raw_pid() as u64,
            0,
        ]);
    }
}
