//! A bounded log of events with any number of readers. A writer never blocks on a reader.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Event;

/// What a queue slot, a reference count and the allocator add to each event.
const OVERHEAD_BYTES: usize = 64;

pub trait Weight {
    /// The bytes that the value holds on the heap.
    fn weight(&self) -> usize;
}

#[derive(Clone, Debug)]
pub enum Entry<T = Event> {
    /// Ids count up from 1.
    Event { id: u64, event: Arc<T> },
    /// This many events were evicted before the reader reached them.
    Gap { missed: u64 },
}

#[derive(Debug)]
pub struct EventLog<T = Event> {
    max_bytes: usize,
    state: Mutex<State<T>>,
    changed: Notify,
}

#[derive(Debug)]
struct State<T> {
    /// Each event with its size in bytes.
    events: VecDeque<(Arc<T>, usize)>,
    /// The number of earlier events, which have been evicted.
    evicted_count: u64,
    bytes: usize,
    is_closed: bool,
}

impl<T> State<T> {
    fn last_id(&self) -> u64 {
        self.evicted_count + self.events.len() as u64
    }
}

impl<T: Weight> EventLog<T> {
    pub fn new(max_bytes: usize) -> Self {
        let state = State {
            events: VecDeque::new(),
            evicted_count: 0,
            bytes: 0,
            is_closed: false,
        };
        Self {
            max_bytes,
            state: Mutex::new(state),
            changed: Notify::new(),
        }
    }

    /// Evicts the oldest events to stay within `max_bytes`, but never the new one.
    /// Does nothing if the log is closed.
    pub fn push(&self, event: T) {
        let event_bytes = OVERHEAD_BYTES + size_of::<T>() + event.weight();
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        state.bytes += event_bytes;
        while state.bytes > self.max_bytes
            && let Some((_, freed)) = state.events.pop_front()
        {
            state.bytes -= freed;
            state.evicted_count += 1;
        }
        state.events.push_back((Arc::new(event), event_bytes));
        drop(state);
        self.changed.notify_waiters();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_waiters();
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// The id of the newest event, or 0. Follow after it to read only future events.
    pub fn last_id(&self) -> u64 {
        self.state.lock().last_id()
    }

    /// Reads from the start, or from after the event with the given id. An id that the log has not
    /// reached means the newest.
    pub fn follow(self: &Arc<Self>, after: Option<u64>) -> Follower<T> {
        Follower {
            log: self.clone(),
            last_read_id: after.unwrap_or(0).min(self.last_id()),
        }
    }
}

#[derive(Debug)]
pub struct Follower<T = Event> {
    log: Arc<EventLog<T>>,
    last_read_id: u64,
}

impl<T> Follower<T> {
    /// `None` once the log is closed and read to its end. Cancel-safe.
    pub async fn next(&mut self) -> Option<Entry<T>> {
        loop {
            // Created before the log is checked, so that no notification is missed.
            let changed = self.log.changed.notified();
            {
                let state = self.log.state.lock();
                let Some(index) = self.last_read_id.checked_sub(state.evicted_count) else {
                    let missed = state.evicted_count - self.last_read_id;
                    self.last_read_id = state.evicted_count;
                    return Some(Entry::Gap { missed });
                };
                if let Some((event, _)) = state.events.get(index as usize) {
                    self.last_read_id += 1;
                    return Some(Entry::Event {
                        id: self.last_read_id,
                        event: event.clone(),
                    });
                }
                if state.is_closed {
                    return None;
                }
            }
            changed.await;
        }
    }
}
