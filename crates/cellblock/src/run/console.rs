//! Writes to standard output and standard error in order, buffering for a slow reader.

use std::io::{self, Write};
use std::sync::Arc;

use cellblock_manager::output::StreamName;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::stop::Stop;

/// The kernel gets no backpressure, so unread output is buffered up to this size.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
const CHUNK_OVERHEAD_BYTES: usize = 64;
/// 128 + SIGPIPE.
const BROKEN_PIPE_EXIT_CODE: u8 = 141;

pub(super) struct Console {
    chunks: mpsc::UnboundedSender<(StreamName, String, OwnedSemaphorePermit)>,
    capacity: Arc<Semaphore>,
    writer: JoinHandle<()>,
}

impl Console {
    /// Requests `stop` if output cannot be written.
    pub(super) fn start(stop: Stop) -> Self {
        let (chunks, mut queue) = mpsc::unbounded_channel::<(_, String, _)>();
        let writer = tokio::task::spawn_blocking(move || {
            while let Some((stream, text, _permit)) = queue.blocking_recv() {
                let written = match stream {
                    StreamName::Stdout => write_and_flush(io::stdout(), &text),
                    StreamName::Stderr => write_and_flush(io::stderr(), &text),
                };
                match written {
                    Ok(()) => {}
                    Err(_) if stop.exit_code().is_some() => {}
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        stop.request(BROKEN_PIPE_EXIT_CODE);
                    }
                    Err(error) => {
                        let _ = writeln!(io::stderr(), "error: cannot write output: {error}");
                        stop.request(1);
                    }
                }
            }
        });
        Self {
            chunks,
            capacity: Arc::new(Semaphore::new(MAX_BACKLOG_BYTES)),
            writer,
        }
    }

    pub(super) async fn write(&self, stream: StreamName, text: &str) {
        let bytes = (text.len() + CHUNK_OVERHEAD_BYTES).min(MAX_BACKLOG_BYTES);
        if let Ok(permit) = self.capacity.clone().acquire_many_owned(bytes as u32).await {
            let _ = self.chunks.send((stream, text.to_owned(), permit));
        }
    }

    /// Returns once everything has been written.
    pub(super) async fn finish(self) {
        drop(self.chunks);
        let _ = self.writer.await;
    }
}

fn write_and_flush(mut stream: impl Write, text: &str) -> io::Result<()> {
    stream.write_all(text.as_bytes())?;
    stream.flush()
}
