//! The events of a whole session. Nothing is serialized while there are no followers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{EventLog, Follower, Weight};

/// How far a follower may lag before it misses events.
const MAX_LOG_BYTES: usize = 8 << 20;

pub struct SessionEvent {
    pub name: &'static str,
    pub data: Box<RawValue>,
}

impl Weight for SessionEvent {
    fn weight(&self) -> usize {
        128 + self.data.get().len()
    }
}

#[derive(Default)]
pub struct SessionEvents(Mutex<Weak<EventLog<SessionEvent>>>);

impl SessionEvents {
    /// Reads the events that are published from now on.
    pub fn follow(&self) -> Follower<SessionEvent> {
        let mut current = self.0.lock();
        let log = current
            .upgrade()
            .unwrap_or_else(|| Arc::new(EventLog::new(MAX_LOG_BYTES)));
        *current = Arc::downgrade(&log);
        log.follow(Some(log.last_id()))
    }

    pub fn publish<T: Serialize>(
        &self,
        name: &'static str,
        execution_id: Option<&str>,
        build_data: impl FnOnce() -> T,
    ) {
        let Some(log) = self.0.lock().upgrade() else {
            return;
        };
        let Ok(mut data) = to_raw_value(&build_data()) else {
            return;
        };
        if let (Some(id), Some(fields)) = (execution_id, data.get().strip_prefix('{')) {
            // Spliced as text, since serde cannot flatten the raw JSON of a display.
            data = RawValue::from_string(format!(r#"{{"execution_id":"{id}",{fields}"#))
                .unwrap_or(data);
        }
        log.push(SessionEvent { name, data });
    }

    pub fn close(&self) {
        if let Some(log) = self.0.lock().upgrade() {
            log.close();
        }
    }
}
