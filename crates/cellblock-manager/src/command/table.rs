//! A session's commands: the running ones, and the most recently finished.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use cellblock_jail::Process;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::net::unix::pipe::Sender;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

use super::CommandRequest;
use super::report::Termination;
use super::transcript::Transcript;
use cellblock_model::{ErrorKind, Result};

const MAX_RUNNING_COUNT: usize = 64;
/// Pseudoterminals come from a host-wide pool (`kernel.pty.max`).
const MAX_TERMINAL_COUNT: usize = 8;
/// Finished commands whose background processes still have their output pipes open.
const MAX_DRAINING_COUNT: usize = 32;
const MAX_FINISHED_COUNT: usize = 64;
const MAX_FINISHED_BYTES: usize = 8 << 20;

pub(crate) struct Command {
    pub(crate) id: String,
    pub(crate) pid: u32,
    pub(crate) request: CommandRequest,
    pub(crate) cwd: String,
    pub(crate) started_at: Timestamp,
    pub(crate) started: Instant,
    pub(crate) transcript: Transcript,
    /// Dropped when the command exits, because they hold descriptors of the jail.
    pub(crate) controls: Mutex<Option<Arc<Controls>>>,
    pub(crate) termination: watch::Sender<Option<Termination>>,
}

pub(crate) struct Controls {
    pub(crate) process: Process,
    pub(crate) stdin: tokio::sync::Mutex<Option<Sender>>,
    pub(crate) terminal: Option<OwnedFd>,
    pub(crate) kill: Notify,
}

pub(crate) struct CommandTable {
    table: Mutex<Table>,
    running: Arc<Semaphore>,
    terminals: Arc<Semaphore>,
    pub(crate) draining_permits: Arc<Semaphore>,
}

#[derive(Default)]
struct Table {
    running: Vec<Arc<Command>>,
    /// Each with its estimated memory use in bytes.
    finished: VecDeque<(Arc<Command>, usize)>,
}

/// Counts one running command against the session's limits.
pub(crate) struct CommandPermit {
    _running: OwnedSemaphorePermit,
    _terminal: Option<OwnedSemaphorePermit>,
}

impl Default for CommandTable {
    fn default() -> Self {
        Self {
            table: Mutex::default(),
            running: Arc::new(Semaphore::new(MAX_RUNNING_COUNT)),
            terminals: Arc::new(Semaphore::new(MAX_TERMINAL_COUNT)),
            draining_permits: Arc::new(Semaphore::new(MAX_DRAINING_COUNT)),
        }
    }
}

impl CommandTable {
    pub(crate) fn reserve(&self, terminal: bool) -> Result<CommandPermit> {
        let take = |semaphore: &Arc<Semaphore>, limit: usize, unit: &str| {
            semaphore.clone().try_acquire_owned().map_err(|_| {
                ErrorKind::AtCapacity
                    .with_message(format!("the session has its limit of {limit} {unit}"))
                    .with_hint("wait for one to end, or kill one")
            })
        };
        Ok(CommandPermit {
            _running: take(&self.running, MAX_RUNNING_COUNT, "running commands")?,
            _terminal: terminal
                .then(|| take(&self.terminals, MAX_TERMINAL_COUNT, "terminals"))
                .transpose()?,
        })
    }

    pub(crate) fn add(&self, command: Arc<Command>) {
        self.table.lock().running.push(command);
    }

    /// Evicts the oldest finished commands as necessary. `command` is kept whatever its size.
    pub(crate) fn mark_finished(&self, command: &Arc<Command>) {
        let request = &command.request;
        let texts = request.argv.iter().chain(request.env.values());
        let bytes =
            command.transcript.estimate_memory_bytes() + texts.map(String::len).sum::<usize>();
        let Table { running, finished } = &mut *self.table.lock();
        running.retain(|other| !Arc::ptr_eq(other, command));
        let mut total = bytes + finished.iter().map(|(_, bytes)| bytes).sum::<usize>();
        while (total > MAX_FINISHED_BYTES || finished.len() >= MAX_FINISHED_COUNT)
            && let Some((_, freed)) = finished.pop_front()
        {
            total -= freed;
        }
        finished.push_back((command.clone(), bytes));
    }

    /// In the order they were started.
    pub(crate) fn list(&self) -> Vec<Arc<Command>> {
        let table = self.table.lock();
        let finished = table.finished.iter().map(|(command, _)| command);
        let mut all: Vec<_> = finished.chain(&table.running).cloned().collect();
        all.sort_by_key(|command| command.started);
        all
    }
}
