//! The workspace's files.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use cellblock_manager::ErrorKind;
use cellblock_workspace::{FileInfo, FilePath, MAX_PAGE_FILES, Page};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::validate_page_size;
use crate::http::{
    ApiResult, Form, OpenSession, PathParts, QueryString, Routes, RoutingKey, get_content_length,
    receive_file, send_download,
};

/// Each file holds a descriptor until the whole form has been received.
const MAX_FILES_PER_FORM: usize = 256;

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(list_files, upload_files))
        .routes(routes!(download_file, upload_file, delete_file))
        .routes(routes!(download_workspace))
}

#[derive(Deserialize)]
struct PathParameters {
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// Only what lies beneath this folder.
    folder: Option<String>,
    /// From 1 to 10,000; 1,000 by default.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<String>,
}

/// Lists files, at every depth.
#[utoipa::path(get, path = "/v1/sessions/{id}/files", params(("id" = String, Path), ListQuery), responses((status = OK, body = Page)))]
async fn list_files(
    OpenSession(session): OpenSession,
    QueryString(query): QueryString<ListQuery>,
) -> ApiResult<Json<Page>> {
    let directory = query.folder.as_deref().map(FilePath::parse).transpose()?;
    let limit = validate_page_size(query.limit, 1000, MAX_PAGE_FILES)?;
    let page = session
        .open_files()?
        .list_files(directory, query.after, limit)
        .await?;
    Ok(Json(page))
}

#[derive(Serialize, ToSchema)]
struct Uploaded {
    files: Vec<FileInfo>,
}

/// Uploads each part of a form under its file name. None appears until all have arrived.
#[utoipa::path(post, path = "/v1/sessions/{id}/files", params(("id" = String, Path)), request_body(content = Object, content_type = "multipart/form-data"), responses((status = CREATED, body = Uploaded)))]
async fn upload_files(
    OpenSession(session): OpenSession,
    request: Request,
) -> ApiResult<(StatusCode, Json<Uploaded>)> {
    let mut form = Form::read(request).await?;
    let (workspace, mut uploads) = (session.open_files()?, Vec::new());
    while let Some(part) = form.next_part().await? {
        let name = part.file_name().ok_or_else(|| {
            Form::build_parse_error(format!(
                "its part {:.100} has no file name",
                part.name().unwrap_or_default()
            ))
        })?;
        if uploads.len() == MAX_FILES_PER_FORM {
            return Err(ErrorKind::TooLarge
                .with_message(format!("the form has more than {MAX_FILES_PER_FORM} files"))
                .into());
        }
        let path = FilePath::parse(name)?;
        uploads.push(receive_file(&workspace, &path, None, part).await?);
    }
    if uploads.is_empty() {
        return Err(Form::build_parse_error("it contains no file").into());
    }
    let mut files = Vec::new();
    for upload in uploads {
        files.push(upload.commit().await?);
    }
    Ok((StatusCode::CREATED, Json(Uploaded { files })))
}

/// Uploads a file, making its folders. It appears whole or not at all.
#[utoipa::path(put, path = "/v1/sessions/{id}/files/{*path}", params(("id" = String, Path), ("path" = String, Path)), request_body(content = String, content_type = "application/octet-stream"), responses((status = CREATED, body = FileInfo)))]
async fn upload_file(
    OpenSession(session): OpenSession,
    PathParts(parameters): PathParts<PathParameters>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<(StatusCode, Json<FileInfo>)> {
    let (files, path) = (session.open_files()?, FilePath::parse(&parameters.path)?);
    let length = get_content_length(&headers);
    let upload = receive_file(&files, &path, length, body.into_data_stream()).await?;
    Ok((StatusCode::CREATED, Json(upload.commit().await?)))
}

/// Downloads a file or a range of it, or a folder as a zip archive.
#[utoipa::path(get, path = "/v1/sessions/{id}/files/{*path}", params(("id" = String, Path), ("path" = String, Path)), responses((status = OK, content_type = "application/octet-stream", body = String), (status = PARTIAL_CONTENT)))]
async fn download_file(
    OpenSession(session): OpenSession,
    PathParts(parameters): PathParts<PathParameters>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    send_download(
        &session.open_files()?,
        &FilePath::parse(&parameters.path)?,
        &headers,
    )
    .await
}

/// Downloads the whole workspace as a zip archive.
#[utoipa::path(get, path = "/v1/sessions/{id}/archive", params(("id" = String, Path)), responses((status = OK, content_type = "application/zip", body = String)))]
async fn download_workspace(
    OpenSession(session): OpenSession,
    headers: HeaderMap,
) -> ApiResult<Response> {
    send_download(&session.open_files()?, &FilePath::root(), &headers).await
}

/// Deletes a file, or a folder with all that it holds.
#[utoipa::path(delete, path = "/v1/sessions/{id}/files/{*path}", params(("id" = String, Path), ("path" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_file(
    OpenSession(session): OpenSession,
    PathParts(parameters): PathParts<PathParameters>,
) -> ApiResult<StatusCode> {
    session
        .open_files()?
        .remove(&FilePath::parse(&parameters.path)?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
