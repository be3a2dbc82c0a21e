//! The server's end of a frozen process's socket. `cellblock_checkpoint::protocol` defines the messages.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cellblock_checkpoint::protocol::{ERROR_FLAG, REQUEST_WORDS, Request, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::error::{Error, Result};

/// The longest that the process may stay silent, or stop reading.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ERROR_BYTES: u64 = 8 << 10;
/// Requests that are sent ahead of their responses must fit in the socket's buffer.
const PIPELINE_BYTES: usize = 16 << 10;
/// The memory that those requests may cover, which bounds the delay of a cancellation.
const PIPELINE_COST: u64 = 32 << 20;

/// A checkpoint, or a loader. It exits when this is dropped.
pub struct FrozenProcess {
    /// Small, because each live kernel has up to two. Large reads bypass it.
    stream: BufReader<TimedSocket>,
    pid: u32,
}

/// Bounds the total time that reads wait, which a timeout for each read does not.
struct TimedSocket {
    socket: UnixStream,
    remaining_wait: Duration,
}

impl Read for TimedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start_time = Instant::now();
        let length = self.socket.read(buffer)?;
        self.remaining_wait = self
            .remaining_wait
            .checked_sub(start_time.elapsed())
            .ok_or(io::ErrorKind::TimedOut)?;
        Ok(length)
    }
}

pub(crate) struct Call<'a> {
    pub(crate) request: Request,
    pub(crate) arguments: [u64; REQUEST_WORDS - 1],
    pub(crate) payload: &'a [u8],
    /// The bytes of memory that the process reads for it.
    pub(crate) cost: u64,
    pub(crate) max_response_bytes: u64,
}

impl Call<'_> {
    pub(crate) fn new(request: Request, argument: u64, max_response_bytes: u64) -> Self {
        Self {
            request,
            arguments: [argument, 0, 0],
            payload: &[],
            cost: 0,
            max_response_bytes,
        }
    }

    fn encode(&self, output: &mut Vec<u8>) {
        output.extend(
            [self.request as u64]
                .iter()
                .chain(&self.arguments)
                .flat_map(|word| word.to_le_bytes()),
        );
        output.extend(self.payload);
    }
}

pub(crate) fn decode_words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
}

pub(crate) fn describe_io_error(error: io::Error) -> Error {
    use io::ErrorKind::*;
    Error::Process(match error.kind() {
        UnexpectedEof | BrokenPipe | ConnectionReset => "it exited".into(),
        WouldBlock | TimedOut => "it did not respond in time".into(),
        _ => error.to_string(),
    })
}

impl FrozenProcess {
    /// Waits for the greeting of the process that has the other end of `socket`.
    pub fn connect(socket: UnixStream) -> Result<Self> {
        let configure = || {
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(IO_TIMEOUT))?;
            socket.set_write_timeout(Some(IO_TIMEOUT))
        };
        configure().map_err(describe_io_error)?;
        let mut process = Self {
            stream: BufReader::with_capacity(
                512,
                TimedSocket {
                    socket,
                    remaining_wait: IO_TIMEOUT,
                },
            ),
            pid: 0,
        };
        process.read_greeting()?;
        process.limit_waiting(Duration::MAX);
        Ok(process)
    }

    pub(crate) fn read_greeting(&mut self) -> Result<()> {
        let mut greeting = Vec::new();
        self.read_response(16, &mut greeting)?;
        match decode_words(&greeting).collect::<Vec<_>>()[..] {
            [VERSION, pid] => self.pid = pid as u32,
            ref words => {
                return Err(Error::Process(format!(
                    "expected protocol version {VERSION} and a PID, received {words:?}"
                )));
            }
        }
        Ok(())
    }

    /// As the process reported it, in its jail's PID namespace.
    pub fn get_pid(&self) -> u32 {
        self.pid
    }

    /// Between requests the process sends nothing, so a readable socket means that it has gone.
    pub fn has_exited(&self) -> bool {
        let mut events = [PollFd::new(self.get_socket(), PollFlags::IN)];
        rustix::event::poll(&mut events, Some(&Timespec::default()))
            .is_ok_and(|ready_count| ready_count > 0)
    }

    /// Has the process fork a kernel with this control socket, standard output and standard error.
    /// The kernel sends [`crate::ThawMessage`]s on the first. This call does not block.
    pub fn request_thaw(&self, streams: [BorrowedFd; 3], end_threads: bool) -> Result<()> {
        let mut request = Vec::new();
        Call::new(Request::Thaw, end_threads.into(), 0).encode(&mut request);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&streams));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = rustix::net::sendmsg(
            self.get_socket(),
            &[IoSlice::new(&request)],
            &mut ancillary,
            flags,
        );
        sent.map(drop)
            .map_err(|errno| describe_io_error(errno.into()))
    }

    pub(crate) fn get_socket(&self) -> &UnixStream {
        &self.stream.get_ref().socket
    }

    /// Reads fail once they have waited for `total` from now on.
    pub(crate) fn limit_waiting(&mut self, total: Duration) {
        self.stream.get_mut().remaining_wait = total;
    }

    pub(crate) fn call(&mut self, call: Call) -> Result<Vec<u8>> {
        let mut result = Vec::new();
        self.call_each([(call, ())], |(), response| {
            result = response.to_vec();
            Ok(())
        })?;
        Ok(result)
    }

    /// Makes the calls in batches, and passes each response to `handle` with its call's tag. After an
    /// error from `handle`, the rest of the batch is read and dropped, so the process stays usable.
    pub(crate) fn call_each<'a, Tag>(
        &mut self,
        calls: impl IntoIterator<Item = (Call<'a>, Tag)>,
        mut handle: impl FnMut(Tag, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut calls, mut response) = (calls.into_iter().peekable(), Vec::new());
        while calls.peek().is_some() {
            let (mut requests, mut pending, mut cost) = (Vec::new(), Vec::new(), 0);
            while let Some((call, tag)) =
                calls.next_if(|_| requests.len() < PIPELINE_BYTES && cost < PIPELINE_COST)
            {
                call.encode(&mut requests);
                cost += call.cost;
                pending.push((call.max_response_bytes, tag));
            }
            self.get_socket()
                .write_all(&requests)
                .map_err(describe_io_error)?;
            let mut result = Ok(());
            for (max_bytes, tag) in pending {
                self.read_response(max_bytes, &mut response)?;
                result = result.and_then(|()| handle(tag, &response));
            }
            result?;
        }
        Ok(())
    }

    fn read_response(&mut self, max_bytes: u64, response: &mut Vec<u8>) -> Result<()> {
        response.clear();
        loop {
            match self.read_word()? {
                0 => return Ok(()),
                header if header & ERROR_FLAG != 0 => {
                    let source = io::Error::from_raw_os_error(self.read_word()? as i32);
                    response.clear();
                    self.read_bytes(header & !ERROR_FLAG, MAX_ERROR_BYTES, response)?;
                    return Err(Error::Unsupported(format!(
                        "cannot {}: {source}",
                        String::from_utf8_lossy(response)
                    )));
                }
                length => self.read_bytes(length, max_bytes, response)?,
            }
        }
    }

    fn read_word(&mut self) -> Result<u64> {
        let mut word = [0; 8];
        // Filling the buffer first also fetches the words that follow.
        self.stream
            .fill_buf()
            .map(drop)
            .and_then(|()| self.stream.read_exact(&mut word))
            .map_err(describe_io_error)?;
        Ok(u64::from_le_bytes(word))
    }

    fn read_bytes(&mut self, length: u64, max_bytes: u64, output: &mut Vec<u8>) -> Result<()> {
        let start = output.len();
        if length > max_bytes - start as u64 {
            return Err(Error::Process(format!(
                "its response exceeds the limit of {max_bytes} bytes"
            )));
        }
        output.resize(start + length as usize, 0);
        self.stream
            .read_exact(&mut output[start..])
            .map_err(describe_io_error)
    }
}
