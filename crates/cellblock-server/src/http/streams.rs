//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::HeaderMap;
use axum::http::header::ACCEPT;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use cellblock_manager::Caller;
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::NO_BUFFERING_HEADER;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Serializes `value` on one line. It also escapes U+0085, U+2028 and U+2029, at which Python's
/// `splitlines` splits.
pub(crate) fn to_json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("an event is JSON");
    if json.is_ascii() {
        return json;
    }
    json.replace('\u{85}', "\\u0085")
        .replace('\u{2028}', "\\u2028")
        .replace('\u{2029}', "\\u2029")
}

pub(crate) fn build_sse_event(id: Option<u64>, name: &str, data: &impl Serialize) -> Event {
    let event = id.map_or_else(Event::default, |id| Event::default().id(id.to_string()));
    event.event(name).data(to_json_line(data))
}

/// Builds the event that replaces `missed` events dropped for a slow reader.
pub(crate) fn build_gap_event(missed: u64) -> Event {
    build_sse_event(None, "gap", &json!({"missed": missed}))
}

/// Resolves when the caller's token expires. Every stream must end then.
pub(crate) fn wait_for_token_expiry(caller: &Caller) -> impl Future<Output = ()> + use<> {
    let remaining = caller.expires_at().map(|at| {
        at.duration_since(Timestamp::now())
            .try_into()
            .unwrap_or_default()
    });
    tokio::time::sleep(remaining.unwrap_or(Duration::MAX))
}

pub(crate) struct EventStream;

impl EventStream {
    pub(crate) fn is_requested(headers: &HeaderMap) -> bool {
        headers.get_all(ACCEPT).iter().any(|accept| {
            accept
                .to_str()
                .is_ok_and(|accept| accept.contains("text/event-stream"))
        })
    }

    pub(crate) fn respond(
        caller: &Caller,
        events: impl Stream<Item = Event> + Send + 'static,
    ) -> Response {
        let events = events
            .take_until(wait_for_token_expiry(caller))
            .map(Ok::<_, Infallible>);
        let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE_INTERVAL));
        ([NO_BUFFERING_HEADER], events).into_response()
    }
}
