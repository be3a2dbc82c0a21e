//! Header helpers that the APIs share.

use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;

/// Disables nginx's response buffering, which would delay streamed events.
pub(crate) const NO_BUFFERING_HEADER: (&str, &str) = ("x-accel-buffering", "no");

pub(crate) fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(crate) fn get_content_length(headers: &HeaderMap) -> Option<u64> {
    get_header(headers, CONTENT_LENGTH.as_str())?.parse().ok()
}
