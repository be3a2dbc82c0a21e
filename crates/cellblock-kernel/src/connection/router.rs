//! Redacts a kernel's output, and routes it to the running cell, the next cell and frontends.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::redaction::{Redactor, StreamRedactor};
use cellblock_wire::{Channel, Header, Message};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::watch;

use super::redaction::{SharedRedactor, redact_message};
use super::subscribers::{ENTRY_OVERHEAD_BYTES, FrontendSubscribers, build_server_message};
use crate::execution::Execution;
use crate::output::{Output, StreamName};

/// The limit on output that is buffered for the next cell. The oldest is dropped first.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// The messages that the kernel has sent so far for the current request.
#[derive(Default)]
pub(crate) struct RequestProgress {
    /// It has sent a `status`, so it has begun to handle the request.
    pub(crate) has_started: bool,
    pub(crate) reply: Option<Message>,
    pub(crate) is_idle: bool,
}

/// One router serves all the successive processes of a kernel.
#[derive(Default)]
pub struct MessageRouter {
    pub(crate) subscribers: FrontendSubscribers,
    pub(crate) redactor: SharedRedactor,
    state: Mutex<RouterState>,
    progress: watch::Sender<RequestProgress>,
}

#[derive(Default)]
struct RouterState {
    current_request: Option<Header>,
    /// The parent header for what a thread prints between requests.
    last_cell_request: Option<Header>,
    destination: Destination,
    stream_redactors: [StreamRedactor; 2],
    backlog: Backlog,
    /// The ids of the queued comm messages that have been offered to the running cell.
    offered_comm_ids: HashSet<String>,
    /// The ids of the queued comm messages that a cell has already handled.
    accepted_comm_ids: HashSet<String>,
}

#[derive(Default)]
enum Destination {
    /// No request is running.
    #[default]
    Backlog,
    Cell(Arc<Execution>),
    /// The request is a completion or a widget's callback.
    FrontendsOnly,
}

/// Output that arrived between requests, each with its size in bytes.
#[derive(Default)]
struct Backlog {
    outputs: VecDeque<(Output, usize)>,
    total_bytes: usize,
    has_overflowed: bool,
}

impl MessageRouter {
    /// Applies to all that is read from now on. `None` means that the session has no secrets.
    pub fn set_redactor(&self, redactor: Option<&Redactor>) {
        self.redactor.set(redactor);
    }

    /// Routes output to `execution`, starting with the backlog, or else to frontends alone.
    pub(crate) fn begin_request(
        &self,
        request: &Header,
        execution: Option<&Arc<Execution>>,
    ) -> watch::Receiver<RequestProgress> {
        let mut state = self.state.lock();
        state.current_request = Some(request.clone());
        state.offered_comm_ids.clear();
        state.destination = execution
            .cloned()
            .map_or(Destination::FrontendsOnly, Destination::Cell);
        if let Some(execution) = execution {
            state.last_cell_request = Some(request.clone());
            std::mem::take(&mut state.backlog).deliver_to(execution);
        }
        self.progress.send_replace(RequestProgress::default());
        self.progress.subscribe()
    }

    /// Returns the kernel's reply to the request, if it was a cell.
    pub(crate) fn end_request(&self) -> Option<Message> {
        let mut state = self.state.lock();
        self.flush_streams(&mut state);
        state.destination = Destination::Backlog;
        self.progress.send_replace(RequestProgress::default()).reply
    }

    /// Returns the running cell's request, unless `comm` has already been offered to that cell.
    pub(crate) fn record_comm_offer(&self, comm: &Header) -> Option<Header> {
        let mut state = self.state.lock();
        let is_new = matches!(state.destination, Destination::Cell(_))
            && !state.accepted_comm_ids.contains(&comm.msg_id)
            && state.offered_comm_ids.insert(comm.msg_id.clone());
        is_new.then(|| state.current_request.clone())?
    }

    /// Returns whether a cell has handled `comm`, and deletes the record of that.
    pub(crate) fn remove_accepted_comm(&self, comm: &Header) -> bool {
        self.state.lock().accepted_comm_ids.remove(&comm.msg_id)
    }

    /// Routes text that was read from a pipe.
    pub(super) fn route_text(&self, name: StreamName, text: String) {
        if text.is_empty() {
            return;
        }
        let mut state = self.state.lock();
        let text = state.stream_redactors[name as usize].push(self.redactor.get().as_ref(), text);
        self.emit_text(&mut state, name, text);
    }

    pub(super) fn route_message(&self, channel: Channel, mut message: Message) {
        let mut state = self.state.lock();
        if let Some(redactor) = self.redactor.get()
            && !state.redact(&redactor, channel, &mut message)
        {
            return;
        }
        let current_id = state
            .current_request
            .as_ref()
            .map(|request| &*request.msg_id);
        let is_current = message.parent_id() == current_id;
        // The supervisor sends frontends a cell's `status`, `execute_input` and reply itself.
        let is_for_cell = is_current && matches!(state.destination, Destination::Cell(_));
        match (channel, message.msg_type()) {
            (Channel::Iopub, "iopub_welcome") => return,
            (Channel::Iopub, "offer_taken") => {
                if let Some(comm) = &message.parent_header
                    && let Some(id) = state.offered_comm_ids.take(&comm.msg_id)
                {
                    state.accepted_comm_ids.insert(id);
                    // A widget sends its next change only after `idle` for the previous one.
                    self.subscribers.respond(comm, Vec::new());
                }
                return;
            }
            (Channel::Iopub, "execute_input") if is_for_cell => return,
            (Channel::Iopub, "status") if is_current => {
                let is_idle = is_idle_status(&message);
                if is_idle {
                    self.flush_streams(&mut state);
                }
                self.progress.send_modify(|progress| {
                    progress.has_started = true;
                    progress.is_idle |= is_idle;
                });
                if is_for_cell {
                    return;
                }
            }
            (Channel::Shell, _) if is_for_cell => {
                return self
                    .progress
                    .send_modify(|progress| progress.reply = Some(message));
            }
            (Channel::Iopub, _) => {
                if let Some(output) = Output::from_message(&message) {
                    state.deliver(output, message.content.get().len());
                }
                if message.msg_type() == "error" {
                    remove_traceback_descriptions(&mut message);
                }
            }
            // A printed prompt must be complete before the frontend asks for input.
            (Channel::Stdin, _) => self.flush_streams(&mut state),
            _ => {}
        }
        self.subscribers.publish(channel, || message);
    }

    /// Emits the text that was buffered because it might have been the start of a secret.
    fn flush_streams(&self, state: &mut RouterState) {
        let redactor = self.redactor.get();
        for name in StreamName::ALL {
            let text = state.stream_redactors[name as usize].flush(redactor.as_ref());
            self.emit_text(state, name, text);
        }
    }

    fn emit_text(&self, state: &mut RouterState, name: StreamName, text: String) {
        if text.is_empty() {
            return;
        }
        self.subscribers.publish(Channel::Iopub, || {
            let mut message = build_server_message("stream", &json!({"name": name, "text": text}));
            message.parent_header = match state.destination {
                Destination::FrontendsOnly => state.current_request.clone(),
                Destination::Cell(_) | Destination::Backlog => state.last_cell_request.clone(),
            };
            message
        });
        let bytes = text.len();
        state.deliver(Output::Stream { name, text }, bytes);
    }
}

impl RouterState {
    /// Redacts `message`. Returns false for a `stream` message whose whole text is now buffered.
    fn redact(&mut self, redactor: &Redactor, channel: Channel, message: &mut Message) -> bool {
        if (channel, message.msg_type()) == (Channel::Iopub, "stream")
            && let Some(Output::Stream { name, text }) = Output::from_message(message)
        {
            let text = self.stream_redactors[name as usize].push(Some(redactor), text);
            let content = json!({"name": name, "text": text});
            message.content = to_raw_value(&content).expect("a value is JSON");
            return !text.is_empty();
        }
        redact_message(redactor, message);
        true
    }

    fn deliver(&mut self, output: Output, bytes: usize) {
        match &self.destination {
            Destination::Cell(execution) => execution.push_output(output),
            Destination::FrontendsOnly => {}
            Destination::Backlog => self.backlog.push(output, bytes + ENTRY_OVERHEAD_BYTES),
        }
    }
}

impl Backlog {
    fn push(&mut self, output: Output, bytes: usize) {
        self.total_bytes += bytes;
        self.outputs.push_back((output, bytes));
        while self.total_bytes > MAX_BACKLOG_BYTES {
            self.total_bytes -= self.outputs.pop_front().map_or(0, |(_, bytes)| bytes);
            self.has_overflowed = true;
        }
    }

    fn deliver_to(self, execution: &Execution) {
        for (output, _) in self.outputs {
            execution.push_output(output);
        }
        if self.has_overflowed {
            let message = "Some of what was printed between cells was left out.";
            execution.add_notice(Notice::new(NoticeCode::OutputTruncated, message));
        }
    }
}

/// The descriptions are for the server alone.
fn remove_traceback_descriptions(error: &mut Message) {
    if let Ok(mut metadata) =
        serde_json::from_str::<BTreeMap<String, &RawValue>>(error.metadata.get())
        && metadata.remove("cellblock").is_some()
    {
        error.metadata = to_raw_value(&metadata).expect("a map is JSON");
    }
}

pub(super) fn is_idle_status(status: &Message) -> bool {
    #[derive(Deserialize)]
    struct StatusContent {
        execution_state: String,
    }
    status
        .parse::<StatusContent>()
        .is_ok_and(|content| content.execution_state == "idle")
}
