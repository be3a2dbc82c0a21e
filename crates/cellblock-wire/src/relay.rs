//! A validating proxy between one of the kernel's sockets and the zeromq crate.

use std::io::{self, ErrorKind};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{oneshot, watch};
use uuid::Uuid;
use zeromq::Socket;

use crate::frames::{FrameChecker, LONG};
use crate::{Channel, Error, Limits, Result};

const CHUNK_BYTES: usize = 64 * 1024;

/// How long a kernel that has closed one socket may continue to write to the others.
const CLOSE_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The zeromq crate's read buffer grows to the longest frame, and is reallocated only if it fills
/// up while that frame is still referenced. To free it, the relay follows a frame of this length
/// with a filler message, and the receiver holds the frame until the filler arrives.
pub(crate) const LONG_FRAME_BYTES: usize = 512 * 1024;
pub(crate) const FILLER_BYTES: usize = 128 * 1024;

/// Why a relay stopped, and how many complete messages it had forwarded.
pub(crate) struct RelayResult {
    pub(crate) message_count: u64,
    pub(crate) cause: Error,
}

pub(crate) struct Relay {
    kernel: UnixStream,
    private: UnixStream,
    inbound: Forwarder,
    outbound: Forwarder,
}

impl Relay {
    /// Connects `socket` to `kernel`. Both halves of the handshake have been delivered on return.
    pub(crate) async fn handshake(
        channel: Channel,
        socket: &mut impl Socket,
        kernel: UnixStream,
        limits: Limits,
    ) -> Result<Self> {
        // The zeromq crate can connect only by address. An abstract socket leaves no file, is
        // invisible in a jail's network namespace, and is closed once the crate has connected.
        let address = format!("\0cellblock-{}", Uuid::new_v4().simple());
        let listener = UnixListener::bind(&address)?;
        let connect = async {
            let connected = socket.connect(&format!("ipc://{address}")).await;
            connected.map_err(|cause| Error::ZeroMq { channel, cause })
        };
        let relay = async {
            let private = accept_own_process(listener).await?;
            let mut inbound = Forwarder::new(channel, limits);
            let mut outbound = Forwarder::new(channel, Limits::UNLIMITED);
            tokio::try_join!(
                inbound.forward_handshake(&kernel, &private),
                outbound.forward_handshake(&private, &kernel),
            )?;
            Ok(Self {
                kernel,
                private,
                inbound,
                outbound,
            })
        };
        Ok(tokio::try_join!(relay, connect)?.0)
    }

    /// Runs until it is dropped. The private stream stays open after the result is sent, because
    /// the zeromq crate would reconnect if it closed.
    pub(crate) async fn run(
        mut self,
        closing: watch::Sender<bool>,
        result_sender: oneshot::Sender<RelayResult>,
    ) {
        let (kernel, private) = (&self.kernel, &self.private);
        let inbound = async {
            let outcome = self.inbound.forward_with_fillers(kernel, private).await;
            closing.send_replace(true);
            // The receiver may have been dropped.
            result_sender.send(outcome).ok();
        };
        let outbound =
            async { while self.outbound.forward_chunk(private, kernel).await.is_ok() {} };
        let close_after_grace_period = async {
            closing.subscribe().wait_for(|closing| *closing).await.ok();
            tokio::time::sleep(CLOSE_GRACE_PERIOD).await;
            // Data that the kernel has already written remains readable.
            shutdown(kernel, Shutdown::Read).ok();
        };
        tokio::join!(
            inbound,
            outbound,
            close_after_grace_period,
            std::future::pending::<()>()
        );
    }
}

/// An abstract socket has no permissions, so `SO_PEERCRED` is used to reject other processes.
async fn accept_own_process(listener: UnixListener) -> io::Result<UnixStream> {
    let own_pid = rustix::process::getpid().as_raw_pid();
    loop {
        let (stream, _) = listener.accept().await?;
        if stream.peer_cred()?.pid() == Some(own_pid) {
            return Ok(stream);
        }
    }
}

struct Forwarder {
    channel: Channel,
    checker: FrameChecker,
}

impl Forwarder {
    fn new(channel: Channel, limits: Limits) -> Self {
        Self {
            channel,
            checker: FrameChecker::new(limits),
        }
    }

    async fn forward_handshake(&mut self, from: &UnixStream, to: &UnixStream) -> Result<()> {
        while !self.checker.is_ready() {
            self.forward_chunk(from, to).await?;
        }
        Ok(())
    }

    async fn forward_with_fillers(&mut self, from: &UnixStream, to: &UnixStream) -> RelayResult {
        let mut filler_count = 0;
        let cause = loop {
            if let Err(cause) = self.forward_chunk(from, to).await {
                break cause;
            }
            if self.checker.take_longest_frame() >= Some(LONG_FRAME_BYTES as u64) {
                let length = (FILLER_BYTES as u64).to_be_bytes();
                let filler = [&[LONG][..], &length, &vec![0; FILLER_BYTES]].concat();
                match write_all(to, &filler).await {
                    Ok(()) => filler_count += 1,
                    Err(cause) => break cause,
                }
            }
        };
        RelayResult {
            message_count: self.checker.message_count() + filler_count,
            cause,
        }
    }

    async fn forward_chunk(&mut self, from: &UnixStream, to: &UnixStream) -> Result<()> {
        let chunk = read_chunk(from).await?;
        match self.checker.check(&chunk) {
            Ok(()) => write_all(to, &chunk).await,
            Err(error) => {
                write_all(to, &chunk[..error.accepted_bytes]).await?;
                Err(error.violation.into_error(self.channel))
            }
        }
    }
}

/// Allocates only when the stream is readable, so an idle relay holds no buffer.
async fn read_chunk(stream: &UnixStream) -> Result<Vec<u8>> {
    loop {
        tokio::task::consume_budget().await;
        stream.readable().await?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match stream.try_read_buf(&mut chunk) {
            Ok(0) => return Err(Error::Closed),
            Ok(_) => return Ok(chunk),
            Err(error) => ignore_would_block(error)?,
        }
    }
}

async fn write_all(stream: &UnixStream, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        stream.writable().await?;
        match stream.try_write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) => ignore_would_block(error)?,
        }
    }
    Ok(())
}

fn ignore_would_block(error: io::Error) -> Result<()> {
    match error.kind() {
        ErrorKind::WouldBlock => Ok(()),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Err(Error::Closed),
        _ => Err(error.into()),
    }
}
