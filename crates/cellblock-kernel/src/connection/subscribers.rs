//! The frontends of one kernel, each with a queue of unsent messages.
//!
//! The kernel never blocks on a frontend. One that lags too far loses output and receives a
//! warning, but never loses a reply, a status or an error.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cellblock_model::{ErrorKind, Result};
use cellblock_wire::{Channel, Header, Message};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

/// For one kernel. A disconnected subscriber is evicted to admit a new one.
const MAX_SUBSCRIBERS: usize = 64;
/// How long messages are queued for a subscriber that has disconnected.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(600);
/// Unsent output beyond this is dropped. Subscribers share the memory of a message.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// A subscriber with this many bytes of unsent replies, statuses and errors is evicted.
const MAX_ESSENTIAL_BYTES: usize = 32 << 20;
/// A request that gets no reply is evicted by this many later ones.
const MAX_PENDING_REQUESTS: usize = 8192;
/// The estimated memory of a queued header or output, excluding its strings.
pub(super) const ENTRY_OVERHEAD_BYTES: usize = 512;

/// A Jupyter message for frontends, with its channel.
#[derive(Clone)]
pub struct Frame {
    pub channel: Channel,
    pub message: Message,
}

impl Frame {
    /// Whether a frontend needs it to learn the outcome of a request.
    fn is_essential(&self) -> bool {
        self.channel != Channel::Iopub || matches!(self.message.msg_type(), "status" | "error")
    }
}

/// Identifies one connection. A frontend that reconnects gets a new id.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct SubscriberId(u64);

#[derive(Default)]
pub struct FrontendSubscribers {
    table: Arc<Mutex<SubscriberTable>>,
    changed: Notify,
}

#[derive(Default)]
struct SubscriberTable {
    subscribers: Vec<Subscriber>,
    last_id: SubscriberId,
    running_cell: Option<Header>,
    is_closed: bool,
}

#[derive(Default)]
struct Subscriber {
    id: SubscriberId,
    name: Option<String>,
    /// Set while it is disconnected.
    eviction_timer: Option<AbortOnDropHandle<()>>,
    pending_request_ids: VecDeque<String>,
    unsent_frames: VecDeque<Arc<Frame>>,
    output_bytes: usize,
    essential_bytes: usize,
    is_dropping_output: bool,
}

impl FrontendSubscribers {
    /// A subscriber with the same `name` is replaced, and the new one inherits its unsent messages.
    pub fn subscribe(&self, name: Option<String>) -> Result<SubscriberId> {
        self.update(|table| {
            table.last_id.0 += 1;
            let (id, subscribers) = (table.last_id, &mut table.subscribers);
            let has_name = |subscriber: &&mut Subscriber| name.is_some() && subscriber.name == name;
            if let Some(existing) = subscribers.iter_mut().find(has_name) {
                (existing.id, existing.eviction_timer) = (id, None);
                return Ok(id);
            }
            if subscribers.len() >= MAX_SUBSCRIBERS {
                let Some(index) = subscribers.iter().position(|other| !other.is_connected()) else {
                    let message = format!("the kernel has its limit of {MAX_SUBSCRIBERS} clients");
                    return Err(ErrorKind::AtCapacity.with_message(message));
                };
                subscribers.remove(index);
            }
            subscribers.push(Subscriber {
                id,
                name,
                ..Subscriber::default()
            });
            Ok(id)
        })
    }

    /// A named subscriber's messages stay queued for `RECONNECT_TIMEOUT`.
    pub fn unsubscribe(&self, id: SubscriberId) {
        let mut table = self.table.lock();
        let is_closed = table.is_closed;
        match table.find(id) {
            Some(subscriber) if subscriber.name.is_some() && !is_closed => {
                let table = Arc::downgrade(&self.table);
                subscriber.eviction_timer =
                    Some(AbortOnDropHandle::new(tokio::spawn(async move {
                        tokio::time::sleep(RECONNECT_TIMEOUT).await;
                        if let Some(table) = table.upgrade() {
                            table.lock().remove(id);
                        }
                    })));
            }
            _ => table.remove(id),
        }
    }

    pub fn count_connections(&self) -> usize {
        let subscribers = &self.table.lock().subscribers;
        subscribers
            .iter()
            .filter(|subscriber| subscriber.is_connected())
            .count()
    }

    pub fn is_request_pending(&self, request: &Header) -> bool {
        let subscribers = &self.table.lock().subscribers;
        subscribers
            .iter()
            .any(|subscriber| subscriber.pending_request_ids.contains(&request.msg_id))
    }

    /// Records that the reply to `request` goes to the subscriber `id`.
    pub fn register_request(&self, id: SubscriberId, request: &Header) {
        if let Some(subscriber) = self.table.lock().find(id) {
            if subscriber.pending_request_ids.len() == MAX_PENDING_REQUESTS {
                subscriber.pending_request_ids.pop_front();
            }
            subscriber
                .pending_request_ids
                .push_back(request.msg_id.clone());
        }
    }

    /// Completes a request that has no reply, such as a `comm_msg`.
    pub(crate) fn unregister_request(&self, request: &Header) {
        for subscriber in &mut self.table.lock().subscribers {
            subscriber.remove_request(&request.msg_id);
        }
    }

    /// Cancel-safe. Once the kernel is shut down, `NotFound` follows its last message.
    pub async fn receive(&self, id: SubscriberId) -> Result<Arc<Frame>> {
        loop {
            // Created before the queue is checked, so that no notification is missed.
            let changed = self.changed.notified();
            {
                let mut table = self.table.lock();
                let Some(subscriber) = table.find(id) else {
                    let message = "this client connected again, or stopped reading";
                    return Err(ErrorKind::Conflict.with_message(message));
                };
                if let Some(frame) = subscriber.dequeue() {
                    return Ok(frame);
                }
                if table.is_closed {
                    return Err(ErrorKind::NotFound.with_message("the kernel has been shut down"));
                }
            }
            changed.await;
        }
    }

    /// Sends an IOPub message to every subscriber, and any other to the sender of its parent.
    /// `build_message` is not called if there are no subscribers.
    pub(crate) fn publish(&self, channel: Channel, build_message: impl FnOnce() -> Message) {
        self.update(|table| table.publish(channel, build_message));
    }

    pub(crate) fn publish_cell_busy(&self, request: &Header) {
        self.update(|table| {
            table.running_cell = Some(request.clone());
            table.publish(Channel::Iopub, || build_status("busy").with_parent(request));
        });
    }

    pub(crate) fn publish_cell_idle(&self, request: &Header) {
        self.update(|table| {
            table.running_cell = None;
            table.publish(Channel::Iopub, || build_status("idle").with_parent(request));
        });
    }

    /// Sends `busy`, each `(channel, msg_type, content)` and `idle` to the sender of `request` alone.
    pub(crate) fn respond(&self, request: &Header, messages: Vec<(Channel, &str, Value)>) {
        self.update(|table| {
            let Some(sender) = table.subscribers.iter_mut().find_map(|subscriber| {
                subscriber
                    .remove_request(&request.msg_id)
                    .then_some(subscriber)
            }) else {
                return;
            };
            let mut send = |channel, message| sender.push(&Arc::new(Frame { channel, message }));
            send(Channel::Iopub, build_status("busy").with_parent(request));
            for (channel, msg_type, content) in messages {
                send(
                    channel,
                    build_server_message(msg_type, &content).with_parent(request),
                );
            }
            send(Channel::Iopub, build_status("idle").with_parent(request));
            // A frontend displays the last status that it received.
            if let Some(cell) = &table.running_cell {
                send(Channel::Iopub, build_status("busy").with_parent(cell));
            }
            table.subscribers.retain(Subscriber::is_within_limit);
        });
    }

    /// Publishes the status `dead`, which is each subscriber's last message.
    pub(crate) fn close(&self) {
        self.update(|table| {
            table.subscribers.retain(Subscriber::is_connected);
            table.publish(Channel::Iopub, || build_status("dead"));
            table.is_closed = true;
        });
    }

    fn update<T>(&self, modify: impl FnOnce(&mut SubscriberTable) -> T) -> T {
        let result = modify(&mut self.table.lock());
        self.changed.notify_waiters();
        result
    }
}

impl SubscriberTable {
    fn find(&mut self, id: SubscriberId) -> Option<&mut Subscriber> {
        self.subscribers
            .iter_mut()
            .find(|subscriber| subscriber.id == id)
    }

    fn remove(&mut self, id: SubscriberId) {
        self.subscribers.retain(|subscriber| subscriber.id != id);
    }

    fn publish(&mut self, channel: Channel, build_message: impl FnOnce() -> Message) {
        if self.subscribers.is_empty() {
            return;
        }
        let message = build_message();
        let frame = Arc::new(Frame { channel, message });
        let request_id = frame.message.parent_id().unwrap_or_default();
        self.subscribers.retain_mut(|subscriber| {
            let is_recipient = match channel {
                Channel::Iopub => true,
                Channel::Stdin => subscriber
                    .pending_request_ids
                    .iter()
                    .any(|id| id == request_id),
                Channel::Shell | Channel::Control => subscriber.remove_request(request_id),
            };
            if is_recipient {
                subscriber.push(&frame);
            }
            subscriber.is_within_limit()
        });
    }
}

impl Subscriber {
    fn is_connected(&self) -> bool {
        self.eviction_timer.is_none()
    }

    fn is_within_limit(&self) -> bool {
        self.essential_bytes <= MAX_ESSENTIAL_BYTES
    }

    /// Returns whether this subscriber had sent the request.
    fn remove_request(&mut self, request_id: &str) -> bool {
        let index = self
            .pending_request_ids
            .iter()
            .position(|id| id == request_id);
        index
            .and_then(|index| self.pending_request_ids.remove(index))
            .is_some()
    }

    /// Queues `frame`, unless it is output and the subscriber is over `MAX_OUTPUT_BYTES`.
    fn push(&mut self, frame: &Arc<Frame>) {
        if frame.is_essential() {
            return self.enqueue(frame.clone());
        }
        // Output resumes at half the limit. Without hysteresis, every message would cause a warning.
        let was_dropping = self.is_dropping_output;
        let threshold = MAX_OUTPUT_BYTES / if was_dropping { 2 } else { 1 };
        self.is_dropping_output = self.output_bytes > threshold;
        if !self.is_dropping_output {
            self.enqueue(frame.clone());
        } else if !was_dropping {
            let text = format!(
                "\nSome output was left out: this client was more than {} MiB behind.\n",
                MAX_OUTPUT_BYTES >> 20
            );
            let mut message =
                build_server_message("stream", &json!({"name": "stderr", "text": text}));
            message.parent_header = frame.message.parent_header.clone();
            let channel = Channel::Iopub;
            self.enqueue(Arc::new(Frame { channel, message }));
        }
    }

    fn enqueue(&mut self, frame: Arc<Frame>) {
        *self.select_byte_counter(&frame) += estimate_message_bytes(&frame.message);
        self.unsent_frames.push_back(frame);
    }

    fn dequeue(&mut self) -> Option<Arc<Frame>> {
        let frame = self.unsent_frames.pop_front()?;
        *self.select_byte_counter(&frame) -= estimate_message_bytes(&frame.message);
        Some(frame)
    }

    fn select_byte_counter(&mut self, frame: &Frame) -> &mut usize {
        match frame.is_essential() {
            true => &mut self.essential_bytes,
            false => &mut self.output_bytes,
        }
    }
}

pub(crate) fn build_server_message(msg_type: &str, content: &impl Serialize) -> Message {
    Message::new(msg_type, "cellblock", content)
}

fn build_status(execution_state: &str) -> Message {
    build_server_message("status", &json!({"execution_state": execution_state}))
}

pub(crate) fn estimate_message_bytes(message: &Message) -> usize {
    let headers = message.parent_header.iter().chain([&message.header]);
    let buffers = message.buffers.iter().map(|buffer| buffer.len());
    let json = [&message.content, &message.metadata].map(|part| part.get().len());
    headers
        .map(estimate_header_bytes)
        .chain(buffers)
        .chain(json)
        .sum()
}

fn estimate_header_bytes(header: &Header) -> usize {
    let Header {
        msg_id,
        msg_type,
        session,
        username,
        date,
        version,
        other,
    } = header;
    let fields = [msg_id, msg_type, session, username, date, version].map(String::len);
    let extensions = other
        .iter()
        .map(|(key, value)| key.len() + value.to_string().len());
    ENTRY_OVERHEAD_BYTES + extensions.chain(fields).sum::<usize>()
}
