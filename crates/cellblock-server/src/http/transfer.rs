//! Streams uploads and downloads with bounded memory.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::{
    ACCEPT_RANGES, CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_RANGE,
    CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_RANGE, RANGE, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use cellblock_manager::{Download, ErrorKind, FileUpload, Files};
use cellblock_workspace::{FileInfo, FilePath};
use futures_util::{Stream, StreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::buffer::spare_capacity;

use super::{ApiError, ApiResult};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const CHUNK_BYTES: u64 = 1 << 20;

/// Writes `chunks` to a new upload at `path`. The caller commits it.
pub(crate) async fn receive_file<E: Display>(
    files: &Files,
    path: &FilePath,
    length: Option<u64>,
    chunks: impl Stream<Item = Result<Bytes, E>>,
) -> ApiResult<FileUpload> {
    let mut upload = files.start_upload(path, length).await?;
    let mut chunks = std::pin::pin!(chunks.map(|chunk| {
        chunk.map_err(|error| {
            ErrorKind::Invalid.with_message(format!("the upload is incomplete: {error}"))
        })
    }));
    while let Some(chunk) = chunks.next().await {
        upload.write(chunk?).await?;
    }
    Ok(upload)
}

/// Sends a file, honouring the `Range` header in `request`, or a directory as a zip archive.
pub(crate) async fn send_download(
    files: &Files,
    path: &FilePath,
    request: &HeaderMap,
) -> ApiResult<Response> {
    let name = path.name().unwrap_or("workspace");
    let (name, content_type, response) = match files.download(path).await? {
        Download::File { file, info, files } => (
            name.to_owned(),
            "application/octet-stream",
            send_file(file, &info, files, request),
        ),
        Download::Archive(chunks) => (
            format!("{name}.zip"),
            "application/zip",
            Body::from_stream(chunks).into_response(),
        ),
    };
    if !response.status().is_success() {
        return Ok(response);
    }
    let disposition = format!(
        "attachment; filename*=UTF-8''{}",
        utf8_percent_encode(&name, ESCAPED_IN_NAMES)
    );
    // The content is untrusted: these headers stop a browser from rendering it in this origin.
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_DISPOSITION, &disposition),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (CACHE_CONTROL, "private, no-cache"),
    ];
    Ok((headers, response).into_response())
}

fn send_file(file: File, info: &FileInfo, files: Files, request: &HeaderMap) -> Response {
    let size = info.size;
    let etag = format!("\"{size:x}-{:x}\"", info.modified.as_nanosecond());
    let unchanged = request
        .get(IF_RANGE)
        .is_none_or(|validator| validator == etag.as_str());
    let requested = request
        .get(RANGE)
        .filter(|_| unchanged)
        .and_then(|range| range.to_str().ok());
    let (status, range, content_range) =
        match requested.map(|requested| parse_single_range(requested, size)) {
            Some(Some(Ok(range))) => {
                let content_range = format!("bytes {}-{}/{size}", range.start, range.end - 1);
                (
                    StatusCode::PARTIAL_CONTENT,
                    range,
                    Some([(CONTENT_RANGE, content_range)]),
                )
            }
            Some(Some(Err(()))) => {
                let error = ApiError(ErrorKind::Invalid.with_message(format!(
                    "the range is outside the file, which has {size} bytes"
                )));
                return (
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    [(CONTENT_RANGE, format!("bytes */{size}"))],
                    error,
                )
                    .into_response();
            }
            _ => (StatusCode::OK, 0..size, None),
        };
    let headers = [
        (CONTENT_LENGTH, (range.end - range.start).to_string()),
        (ACCEPT_RANGES, "bytes".into()),
        (ETAG, etag),
    ];
    (
        status,
        headers,
        content_range,
        Body::from_stream(read_range(file, range, files)),
    )
        .into_response()
}

/// Returns `None` if `header` is malformed or has several ranges; HTTP allows ignoring it then.
fn parse_single_range(header: &str, size: u64) -> Option<Result<Range<u64>, ()>> {
    let parsed = http_range_header::parse_range_header(header).ok()?;
    if parsed.len() != 1 {
        return None;
    }
    Some(match parsed.validate(size).as_deref() {
        Ok([range]) => Ok(*range.start()..range.end() + 1),
        _ => Err(()),
    })
}

fn read_range(
    file: File,
    range: Range<u64>,
    files: Files,
) -> impl Stream<Item = io::Result<Bytes>> {
    let (source, end) = (Arc::new((file, files)), range.end);
    let chunks = stream::iter(range.step_by(CHUNK_BYTES as usize)).map(move |offset| {
        let (source, length) = (source.clone(), (end - offset).min(CHUNK_BYTES) as usize);
        let read = move || {
            let mut chunk = Vec::with_capacity(length);
            if rustix::io::pread(&source.0, spare_capacity(&mut chunk), offset)? < length {
                return Err(io::Error::other("the file shrank while it was being sent"));
            }
            Ok(Bytes::from(chunk))
        };
        async move { tokio::task::spawn_blocking(read).await? }
    });
    // Read the next chunk while the previous one is sent.
    chunks.buffered(2)
}
