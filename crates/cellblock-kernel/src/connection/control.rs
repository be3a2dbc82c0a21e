//! The server's end of a Python kernel's control socket, which carries the requests that Jupyter's
//! protocol lacks. Requests and responses are lines of JSON.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use cellblock_image::ThawMessage;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;
use utoipa::ToSchema;

use super::jail::{KernelJail, KernelProcess};
use super::redaction::SharedRedactor;
use super::snapshot_writer::SnapshotWriter;

/// For requests whose duration does not depend on the size of the variables.
pub(crate) const CONTROL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: u64 = 32 << 20;
/// Deeper keys are user data, such as those of a dictionary in a table's cell.
const RESPONSE_SCHEMA_DEPTH: usize = 3;
const CHUNK_BUFFER_BYTES: usize = 2 << 20;
const MAX_CRASH_REPORT_BYTES: usize = 64 << 10;
const MAX_EXCERPT_BYTES: usize = 80;

/// An image holds the kernel code of the release that wrote it, so a released request never changes.
#[derive(Serialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(crate) enum ControlRequest<'a> {
    Connect {
        prefix: &'a Path,
        key: &'a str,
        fence: &'a str,
    },
    Configure(&'a KernelConfiguration),
    /// In place of `Connect`: the process becomes the loader of an image.
    Load,
    /// Attached: the checkpoint's socket and, optionally, one that pauses the kernel while it is open.
    Checkpoint,
    /// Whether a thread, a task or a frontend's message has run code since the last `Checkpoint`.
    HasChanged,
    DescribeProcess,
    Snapshot {
        /// Serializes each variable in a child process first, and skips those that crash or hang it.
        is_isolated: bool,
        timeout_s: f64,
    },
    Restore {
        path: &'a Path,
    },
    Variables,
    Table {
        name: &'a str,
        offset: u64,
        limit: u64,
    },
    ReplacedPackages,
}

impl ControlRequest<'_> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut line =
            serde_json::to_vec(self).expect("a request is JSON, since a jail's paths are UTF-8");
        line.push(b'\n');
        line
    }
}

/// The settings that a Python kernel receives after it has been forked.
#[derive(Default, Serialize)]
pub struct KernelConfiguration {
    /// The session's environment variables, secrets included.
    pub env: BTreeMap<String, String>,
    /// Appended to `sys.argv`.
    pub args: Vec<String>,
    /// The size of numerical libraries' thread pools.
    pub cpus: usize,
    /// `None` leaves the working directory unchanged.
    pub cwd: Option<String>,
}

/// After any variant but `Broken`, the kernel is still usable.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("KeyError: {0}")]
    UnknownVariable(String),
    #[error("NotImplementedError: {0}")]
    Unsupported(String),
    #[error("{kind}: {message}")]
    Failed { kind: String, message: String },
    /// The kernel exited, timed out or sent a malformed response, and must be replaced.
    #[error("{0}")]
    Broken(String),
}

impl ControlError {
    fn from_exception(kind: String, message: String) -> Self {
        match kind.as_str() {
            "KeyError" => Self::UnknownVariable(message),
            "NotImplementedError" => Self::Unsupported(message),
            _ => Self::Failed { kind, message },
        }
    }
}

impl From<io::Error> for ControlError {
    fn from(error: io::Error) -> Self {
        Self::Broken(format!("its control socket failed: {error}"))
    }
}

/// Something that could not be saved or brought back.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Loss {
    pub name: String,
    pub reason: String,
    #[serde(default)]
    #[schema(inline)]
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    /// It is back, but not as it was.
    Changed,
    /// It is in the snapshot, and no longer loads.
    Unloadable,
    #[default]
    #[serde(other)]
    Lost,
}

impl Loss {
    pub fn new(name: String, reason: String) -> Self {
        Self {
            name,
            reason,
            outcome: Outcome::Lost,
        }
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.outcome == Outcome::Changed
    }

    pub(crate) fn is_unloadable(&self) -> bool {
        self.outcome == Outcome::Unloadable
    }
}

#[derive(Deserialize)]
struct ResponseLine {
    /// The number of raw bytes that follow this line.
    chunk: Option<u64>,
    ok: Option<Box<RawValue>>,
    error: Option<String>,
    /// The class name of the exception in `error`.
    #[serde(default)]
    kind: String,
}

/// Everything that is read here is redacted.
pub(crate) struct ControlSocket {
    stream: BufReader<UnixStream>,
    /// The bytes that arrived while no request was pending.
    unsolicited_output: Vec<u8>,
    redactor: SharedRedactor,
}

impl ControlSocket {
    /// Also returns the kernel's end, which it receives as its standard input.
    pub(super) fn open(redactor: SharedRedactor) -> io::Result<(Self, OwnedFd)> {
        let (server_end, kernel_end) = std::os::unix::net::UnixStream::pair()?;
        server_end.set_nonblocking(true)?;
        let socket = Self {
            stream: BufReader::with_capacity(1024, UnixStream::from_std(server_end)?),
            unsolicited_output: Vec::new(),
            redactor,
        };
        Ok((socket, kernel_end.into()))
    }

    pub(super) async fn send(
        &mut self,
        request: &ControlRequest<'_>,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), ControlError> {
        let line = request.encode();
        let mut sent_bytes = 0;
        if !descriptors.is_empty() {
            let stream = self.stream.get_ref();
            let send = || {
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
                let mut ancillary = SendAncillaryBuffer::new(&mut space);
                ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
                Ok(sendmsg(
                    stream,
                    &[IoSlice::new(&line)],
                    &mut ancillary,
                    SendFlags::NOSIGNAL,
                )?)
            };
            sent_bytes = stream.async_io(Interest::WRITABLE, send).await?;
        }
        Ok(self.stream.write_all(&line[sent_bytes..]).await?)
    }

    /// Serves the requests of a process that is being thawed for its original ids. Returns its PID.
    pub(super) async fn complete_thaw(
        &mut self,
        jail: &dyn KernelJail,
    ) -> Result<u32, ControlError> {
        let mut next_unused_pid = None;
        let result = loop {
            let (kind, value) = (
                self.stream.read_u64_le().await?,
                self.stream.read_u64_le().await? as u32,
            );
            if kind == ThawMessage::Done as u64 {
                break Ok(value);
            } else if kind != ThawMessage::RequestId as u64 {
                break Err(io::Error::from_raw_os_error(value as i32));
            }
            let previous = jail.set_next_pid(value).await;
            next_unused_pid = next_unused_pid.max(previous);
            self.stream.write_u8(previous.is_some().into()).await?;
        };
        if let Some(pid) = next_unused_pid {
            // A new process must not get the PID of a child that the kernel still remembers.
            jail.set_next_pid(pid).await;
        }
        result.map_err(|error| ControlError::Broken(error.to_string()))
    }

    /// Reads one response. The chunks that precede it are written to `writer`.
    pub(super) async fn read_response<T: DeserializeOwned>(
        &mut self,
        mut writer: Option<&mut SnapshotWriter>,
    ) -> Result<T, ControlError> {
        let mut buffer = Vec::new();
        loop {
            let mut bytes = Vec::new();
            let mut limited = (&mut self.stream).take(MAX_RESPONSE_BYTES);
            limited.read_until(b'\n', &mut bytes).await?;
            let line: ResponseLine =
                serde_json::from_slice(&bytes).map_err(|_| self.describe_malformed(&bytes))?;
            match (line.chunk, writer.as_deref_mut(), line.error) {
                (Some(mut remaining), Some(writer), _) => {
                    while remaining > 0 {
                        buffer.resize(remaining.min(CHUNK_BUFFER_BYTES as u64) as usize, 0);
                        self.stream.read_exact(&mut buffer).await?;
                        writer.write(&buffer).await;
                        remaining -= buffer.len() as u64;
                    }
                }
                (_, _, Some(message)) => {
                    let message = self.redactor.redact_text(message);
                    return Err(ControlError::from_exception(line.kind, message));
                }
                _ => return self.parse_result(line.ok.as_deref().unwrap_or(RawValue::NULL)),
            }
        }
    }

    fn parse_result<T: DeserializeOwned>(&self, json: &RawValue) -> Result<T, ControlError> {
        let redactor = self.redactor.get();
        let redacted =
            redactor.and_then(|redactor| redactor.redact_json(json, RESPONSE_SCHEMA_DEPTH));
        let json = redacted.as_deref().unwrap_or(json).get();
        serde_json::from_str(json).map_err(|_| self.describe_malformed(json.as_bytes()))
    }

    /// Reads until cancelled, so that `faulthandler` never blocks on a full socket buffer.
    pub(super) async fn drain_unsolicited_output(&mut self) -> Infallible {
        while let Ok(bytes @ [_, ..]) = self.stream.fill_buf().await {
            let length = bytes.len();
            if self.unsolicited_output.len() < MAX_CRASH_REPORT_BYTES {
                self.unsolicited_output.extend(bytes);
            }
            self.stream.consume(length);
        }
        std::future::pending().await
    }

    /// Removes and returns what a dead process left unread: after a crash, its Python stack.
    pub(super) fn take_unread_output(&mut self) -> String {
        let mut bytes = std::mem::take(&mut self.unsolicited_output);
        bytes.extend(self.stream.buffer());
        self.stream.consume(self.stream.buffer().len());
        let stream = self.stream.get_ref();
        let mut queued = vec![0; rustix::io::ioctl_fionread(stream).unwrap_or(0) as usize];
        let length = rustix::io::read(stream, &mut queued).unwrap_or(0);
        bytes.extend(&queued[..length.min(MAX_CRASH_REPORT_BYTES)]);
        self.decode_and_redact(&bytes)
    }

    fn describe_malformed(&self, response: &[u8]) -> ControlError {
        let text = self.decode_and_redact(response);
        let excerpt = text[..text.floor_char_boundary(MAX_EXCERPT_BYTES)].trim();
        ControlError::Broken(match excerpt {
            "" => "it closed its control socket".into(),
            _ => format!("it sent the malformed response {excerpt:?}"),
        })
    }

    fn decode_and_redact(&self, bytes: &[u8]) -> String {
        self.redactor
            .redact_text(String::from_utf8_lossy(bytes).into_owned())
    }
}

/// Awaits `response`, unless `process` exits or `time_limit` elapses first.
pub(super) async fn await_response<T>(
    process: &dyn KernelProcess,
    time_limit: Duration,
    response: impl Future<Output = Result<T, ControlError>>,
) -> Result<T, ControlError> {
    let cause = tokio::select! {
        biased;
        result = timeout(time_limit, response) => match result {
            Ok(response) => return response,
            Err(_) => format!("it sent no response within {time_limit:?}"),
        },
        exit = process.wait() => format!("it ended with {exit}"),
    };
    Err(ControlError::Broken(cause))
}
