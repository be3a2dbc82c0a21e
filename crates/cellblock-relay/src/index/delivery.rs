//! Builds responses from cached files and from downloads in progress.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{
    ACCEPT_RANGES, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_RANGE,
    RANGE,
};
use hyper::http::request::Parts;
use hyper::http::response::Builder;
use hyper::{Method, StatusCode};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::files::{Download, Progress};
use crate::http::{self, Body, HttpError, Response};

const CHUNK_BYTES: u64 = 128 << 10;
/// How long to wait for verification before streaming, so that a small file's failure gets an error
/// status.
const VERIFICATION_TIMEOUT: Duration = Duration::from_millis(250);
/// Ranges are served only from verified files. After this timeout, `Range` is ignored, as HTTP
/// allows.
const RANGE_VERIFICATION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn send_file(request: &Parts, download: Download) -> Result<Response, HttpError> {
    let Download {
        mut progress,
        sha256,
    } = download;
    let is_range_request = request.method == Method::HEAD || request.headers.contains_key(RANGE);
    let verification_timeout = if is_range_request {
        RANGE_VERIFICATION_TIMEOUT
    } else {
        VERIFICATION_TIMEOUT
    };
    // The results are ignored, because the `match` below handles every state.
    let _ = progress
        .wait_for(|progress| !matches!(progress, Progress::Requested))
        .await;
    let _ = timeout(
        verification_timeout,
        progress.wait_for(|progress| !matches!(progress, Progress::Downloading { .. })),
    )
    .await;

    let etag = sha256.map(|digest| format!("\"{digest}\""));
    let mut builder = Builder::new().header(CONTENT_TYPE, "application/octet-stream");
    builder = match &etag {
        Some(etag) => builder
            .header(ETAG, etag)
            .header(CACHE_CONTROL, "max-age=31536000, immutable"),
        None => builder.header(CACHE_CONTROL, "no-cache"),
    };
    let state = progress.borrow().clone();
    match state {
        Progress::Requested => Err(build_cancellation_error().into()),
        Progress::Failed(error) => Err(error),
        Progress::Downloading { length, .. } => {
            if let Some(length) = length {
                builder = builder.header(CONTENT_LENGTH, length);
            }
            build_response(builder, stream_download(progress))
        }
        Progress::Complete { file, length } => {
            let header = |name| {
                request
                    .headers
                    .get(name)
                    .and_then(|value| value.to_str().ok())
            };
            let unchanged = header(IF_RANGE).is_none_or(|known| Some(known) == etag.as_deref());
            builder = builder.header(ACCEPT_RANGES, "bytes");
            match header(RANGE)
                .filter(|_| unchanged)
                .and_then(|range| parse_range(range, length))
            {
                None => send_range(builder, file, 0..length),
                Some(range) if range.is_empty() => {
                    let builder = Builder::new().header(CONTENT_RANGE, format!("bytes */{length}"));
                    build_response(
                        builder.status(StatusCode::RANGE_NOT_SATISFIABLE),
                        http::build_body(""),
                    )
                }
                Some(range) => {
                    builder = builder.header(
                        CONTENT_RANGE,
                        format!("bytes {}-{}/{length}", range.start, range.end - 1),
                    );
                    send_range(builder.status(StatusCode::PARTIAL_CONTENT), file, range)
                }
            }
        }
    }
}

/// Waits until the download is complete and verified, and returns its content.
pub(super) async fn read_to_end(mut download: Download) -> Result<Vec<u8>, HttpError> {
    let is_finished =
        |state: &Progress| matches!(state, Progress::Complete { .. } | Progress::Failed(_));
    // A closed channel means that the download was cancelled, which `stream_download` reports.
    let _ = download.progress.wait_for(is_finished).await;
    if let Progress::Failed(error) = &*download.progress.borrow() {
        return Err(error.clone());
    }
    Ok(stream_download(download.progress)
        .collect()
        .await?
        .to_bytes()
        .into())
}

pub(super) fn send_range(
    builder: Builder,
    file: Arc<File>,
    range: Range<u64>,
) -> Result<Response, HttpError> {
    let builder = builder.header(CONTENT_LENGTH, range.end - range.start);
    let chunks = stream::try_unfold(range.start, move |offset| {
        read_chunk(file.clone(), offset..range.end)
    });
    build_response(
        builder,
        StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync(),
    )
}

fn build_response(builder: Builder, body: Body) -> Result<Response, HttpError> {
    builder.body(body).map_err(|error| {
        HttpError::bad_gateway("the package index's page cannot be relayed", &error)
    })
}

/// Streams the file as it is downloaded. A failed download aborts the connection.
fn stream_download(progress: watch::Receiver<Progress>) -> Body {
    let chunks = stream::try_unfold((progress, 0), |(mut progress, offset)| async move {
        let has_no_new_data = |state: &Progress| matches!(state, Progress::Downloading { readable, .. } if *readable <= offset);
        let state = progress
            .wait_for(|state| !has_no_new_data(state))
            .await
            .map_err(|_| build_cancellation_error())?
            .clone();
        let (Progress::Downloading {
            file,
            readable: end,
            ..
        }
        | Progress::Complete { file, length: end }) = state
        else {
            return Err(build_cancellation_error());
        };
        Ok(read_chunk(file, offset..end)
            .await?
            .map(|(chunk, offset)| (chunk, (progress, offset))))
    });
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

fn build_cancellation_error() -> io::Error {
    io::Error::other("the download was cancelled")
}

/// Returns the first chunk of `range` and the offset of the next chunk.
async fn read_chunk(file: Arc<File>, range: Range<u64>) -> io::Result<Option<(Bytes, u64)>> {
    if range.is_empty() {
        return Ok(None);
    }
    let length = CHUNK_BYTES.min(range.end - range.start);
    spawn_blocking(move || {
        let mut chunk = vec![0; length as usize];
        file.read_exact_at(&mut chunk, range.start)?;
        Ok(Some((chunk.into(), range.start + length)))
    })
    .await?
}

/// Returns an empty range if the range is unsatisfiable. Returns `None`, meaning that the header is
/// ignored, unless it holds exactly one valid range.
fn parse_range(header: &str, length: u64) -> Option<Range<u64>> {
    let ranges = http_range_header::parse_range_header(header).ok();
    let ranges = ranges.filter(|ranges| ranges.len() == 1)?;
    Some(match ranges.validate(length).as_deref() {
        Ok([range]) => *range.start()..range.end() + 1,
        _ => 0..0,
    })
}
