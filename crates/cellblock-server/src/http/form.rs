//! Streams a multipart form with bounded memory, even if the form is malformed.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Body;
use axum::extract::multipart::Field;
use axum::extract::{FromRequest, Multipart, Request};
use cellblock_manager::{Error, ErrorKind, Result};
use futures_util::StreamExt;

/// The parser buffers everything that precedes a part's content. The limit allows for its
/// read-ahead.
const MAX_BYTES_BETWEEN_PARTS: usize = 8 << 20;

pub(crate) struct Form {
    parts: Multipart,
    remaining_bytes: Arc<AtomicUsize>,
}

impl Form {
    pub(crate) async fn read(request: Request) -> Result<Self> {
        let remaining_bytes = Arc::new(AtomicUsize::new(MAX_BYTES_BETWEEN_PARTS));
        let remaining = remaining_bytes.clone();
        let request = request.map(|body| {
            Body::from_stream(body.into_data_stream().map(move |chunk| {
                let chunk = chunk.map_err(io::Error::other)?;
                match remaining.try_update(Relaxed, Relaxed, |remaining| {
                    remaining.checked_sub(chunk.len())
                }) {
                    Ok(_) => Ok(chunk),
                    Err(_) => Err(io::Error::other(format!(
                        "no part starts within {MAX_BYTES_BETWEEN_PARTS} bytes"
                    ))),
                }
            }))
        });
        let parts = Multipart::from_request(request, &()).await;
        Ok(Self {
            parts: parts.map_err(|rejection| Self::build_parse_error(rejection.body_text()))?,
            remaining_bytes,
        })
    }

    pub(crate) async fn next_part(&mut self) -> Result<Option<Field<'_>>> {
        self.remaining_bytes.store(MAX_BYTES_BETWEEN_PARTS, Relaxed);
        let part = self.parts.next_field().await;
        self.remaining_bytes.store(usize::MAX, Relaxed);
        part.map_err(|error| Self::build_parse_error(error.body_text()))
    }

    pub(crate) fn build_parse_error(cause: impl Display) -> Error {
        ErrorKind::Invalid.with_message(format!("the multipart form cannot be read: {cause}"))
    }
}
