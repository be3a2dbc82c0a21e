//! File uploads and downloads.

use std::io::{self, Write};

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use bytes::Bytes;
use cellblock_manager::{ErrorKind, FileUpload, Files};
use cellblock_workspace::FilePath;
use flate2::write::GzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::access::{FileQuery, SANDBOX_ID_HEADER};
use super::error::{E2bError, E2bParts, E2bResult};
use super::filesystem::parse_writable_path;
use super::state::E2bState;
use super::system_files;
use crate::http::{
    ApiError, Form, QueryString, Routes, RoutingKey, get_content_length, get_header, receive_file,
    send_download,
};

const MAX_FILES_PER_FORM: usize = 10_000;

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::HeaderOrSignature(SANDBOX_ID_HEADER))
        .route("/files", get(download_file).post(upload_file))
}

async fn download_file(
    State(e2b): State<E2bState>,
    E2bParts(QueryString(query)): E2bParts<QueryString<FileQuery>>,
    headers: HeaderMap,
) -> E2bResult<Response> {
    let sandbox = query.open_sandbox(&e2b, &headers, "read").await?;
    let (files, path) = (
        sandbox.session.open_files()?,
        query.path.unwrap_or_default(),
    );
    let result =
        async { send_download(&files, &FilePath::parse_jail_path(&path)?, &headers).await };
    match result.await {
        Ok(response)
            if get_header(response.headers(), "content-type") == Some("application/zip") =>
        {
            Err(E2bError::invalid(format!("{path:.200} is a directory")))
        }
        Err(ApiError(error)) if error.kind == ErrorKind::Forbidden => {
            let headers = [
                (CONTENT_TYPE, "application/octet-stream"),
                (CONTENT_DISPOSITION, "attachment"),
                (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            ];
            Ok((headers, system_files::read_file(&sandbox, &path).await?).into_response())
        }
        result => Ok(result?),
    }
}

async fn upload_file(
    State(e2b): State<E2bState>,
    E2bParts(QueryString(query)): E2bParts<QueryString<FileQuery>>,
    request: Request,
) -> E2bResult<Json<Vec<Value>>> {
    let (parts, body) = request.into_parts();
    let headers = &parts.headers;
    let files = query
        .open_sandbox(&e2b, headers, "write")
        .await?
        .session
        .open_files()?;
    if headers
        .keys()
        .any(|name| name.as_str().starts_with("x-metadata-"))
    {
        return Err(E2bError::unsupported("metadata on files"));
    }
    let path = query.path.as_deref().map(parse_writable_path).transpose()?;
    if get_header(headers, "content-type").is_some_and(|kind| kind.starts_with("multipart/")) {
        return receive_form(&files, path, Request::from_parts(parts, body))
            .await
            .map(Json);
    }
    let path = path.ok_or_else(|| E2bError::invalid("the query needs a path"))?;
    let upload = match get_header(headers, "content-encoding") {
        None => {
            let length = get_content_length(headers);
            receive_file(&files, &path, length, body.into_data_stream()).await?
        }
        Some("gzip") => receive_file(&files, &path, None, gunzip(body)).await?,
        Some(other) => {
            return Err(E2bError::unsupported(format!(
                "the content encoding {other:.64}"
            )));
        }
    };
    Ok(Json(vec![commit_upload(upload, &path).await?]))
}

/// `fixed_path` comes from the query, which a signature covers, and overrides the form's file
/// names.
async fn receive_form(
    files: &Files,
    fixed_path: Option<FilePath>,
    request: Request,
) -> E2bResult<Vec<Value>> {
    let mut form = Form::read(request).await?;
    let mut written = Vec::new();
    while let Some(part) = form.next_part().await? {
        if part.name() != Some("file") {
            continue;
        }
        let max_file_count = if fixed_path.is_some() {
            1
        } else {
            MAX_FILES_PER_FORM
        };
        if written.len() == max_file_count {
            let message = format!("the form has more than {max_file_count} files");
            return Err(E2bError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let path = match (&fixed_path, part.file_name()) {
            (Some(path), _) => path.clone(),
            // Undo the escaping of quotes and backslashes in a multipart file name.
            (None, Some(name)) => {
                parse_writable_path(&name.replace("%22", "\"").replace(r"\\", r"\"))?
            }
            (None, None) => return Err(Form::build_parse_error("a file has no name").into()),
        };
        written.push(commit_upload(receive_file(files, &path, None, part).await?, &path).await?);
    }
    Ok(written)
}

async fn commit_upload(upload: FileUpload, path: &FilePath) -> E2bResult<Value> {
    upload.commit().await?;
    Ok(json!({"name": path.name(), "type": "file", "path": path.to_jail_path()}))
}

/// Inflates one buffer per step, so that a decompression bomb cannot exhaust memory.
fn gunzip(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let chunks = body.into_data_stream().map_err(io::Error::other).fuse();
    let start = Some((chunks, Bytes::new(), GzDecoder::new(Vec::new())));
    stream::try_unfold(start, async |state| {
        let Some((mut chunks, mut chunk, mut decoder)) = state else {
            return Ok(None);
        };
        while chunk.is_empty() {
            match chunks.try_next().await? {
                Some(next) => chunk = next,
                None => return Ok(Some((decoder.finish()?.into(), None))),
            }
        }
        let rest = match decoder.write(&chunk)? {
            0 => {
                return Err(io::Error::other(
                    "there is trailing data after the end of the gzip stream",
                ));
            }
            consumed_bytes => chunk.slice(consumed_bytes..),
        };
        tokio::task::consume_budget().await;
        let inflated = Bytes::from(std::mem::take(decoder.get_mut()));
        Ok(Some((inflated, Some((chunks, rest, decoder)))))
    })
}
