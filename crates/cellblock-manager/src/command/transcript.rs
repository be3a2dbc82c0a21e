//! A command's output: the most recent part as events, and its head and tail for the report.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use cellblock_kernel::output::{
    Collector, Entry, Event, EventLog, Follower, Output, Outputs, StreamName,
};

pub(super) const CHUNK_BYTES: usize = 32 << 10;
const MAX_LOG_BYTES: usize = 2 << 20;
/// How far a reader may fall behind before the command waits for it. The log has capacity for
/// these and for what the pipes hold when the command ends.
const MAX_READER_LAG_CHUNKS: u64 = 16;
/// How long the command waits for a reader before it stops applying backpressure.
const READER_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Transcript {
    log: Arc<EventLog>,
    collector: Mutex<Collector>,
    /// The last event that each reader has consumed.
    readers: Mutex<Vec<watch::Receiver<u64>>>,
}

/// A command's `stdout` and `stderr` events, with their ANSI sequences.
pub struct OutputReader {
    follower: Follower,
    progress: watch::Sender<u64>,
}

impl OutputReader {
    /// `None` once the command has ended and all is read. Cancel-safe.
    pub async fn next(&mut self) -> Option<Entry> {
        let entry = self.follower.next().await?;
        if let Entry::Event { id, .. } = entry {
            self.progress.send_replace(id);
        }
        Some(entry)
    }
}

impl Transcript {
    pub(super) fn new(stream_bytes: usize) -> Self {
        Self {
            log: Arc::new(EventLog::new(MAX_LOG_BYTES)),
            collector: Mutex::new(Collector::new(stream_bytes)),
            readers: Mutex::default(),
        }
    }

    /// With `applies_backpressure`, the reader loses nothing as long as it keeps reading.
    pub(crate) fn open_reader(&self, after: u64, applies_backpressure: bool) -> OutputReader {
        let (progress, consumed_id) = watch::channel(after.min(self.log.last_id()));
        if applies_backpressure {
            let mut readers = self.readers.lock();
            readers.retain(|reader| reader.has_changed().is_ok());
            readers.push(consumed_id);
        }
        OutputReader {
            follower: self.log.follow(Some(after)),
            progress,
        }
    }

    pub(super) async fn wait_for_readers(&self) {
        let needed = self.log.last_id().saturating_sub(MAX_READER_LAG_CHUNKS);
        let (readers, deadline) = (self.readers.lock().clone(), Instant::now() + READER_TIMEOUT);
        for mut reader in readers {
            let caught_up = async {
                reader
                    .wait_for(|consumed_id| *consumed_id >= needed)
                    .await
                    .is_ok()
            };
            if timeout_at(deadline, caught_up).await != Ok(true) {
                self.readers
                    .lock()
                    .retain(|other| !other.same_channel(&reader));
            }
        }
    }

    pub(super) fn push(&self, name: StreamName, text: String) {
        if text.is_empty() {
            return;
        }
        self.log.push(match name {
            StreamName::Stdout => Event::Stdout { text: text.clone() },
            StreamName::Stderr => Event::Stderr { text: text.clone() },
        });
        self.collector.lock().push(Output::Stream { name, text });
    }

    pub(super) fn close(&self) {
        self.log.close();
    }

    pub(crate) fn get_outputs(&self) -> Outputs {
        self.collector.lock().snapshot()
    }

    pub(super) fn estimate_memory_bytes(&self) -> usize {
        self.log.bytes() + self.get_outputs().bytes()
    }
}
