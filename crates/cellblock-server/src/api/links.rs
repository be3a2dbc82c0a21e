//! Signed, expiring file URLs, for clients that cannot send a token, such as an `<img>` element.

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use cellblock_manager::{Caller, Error, ErrorKind, Manager, Seconds};
use cellblock_workspace::{EntryKind, FilePath};
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::http::{
    ApiResult, JsonBody, OpenSession, PathParts, QueryString, Routes, RoutingKey, send_download,
};

const SIGNATURE_PURPOSE: &str = "file link";
const DEFAULT_LIFETIME: Seconds = Seconds::from_secs(3600);
const MAX_LIFETIME: Seconds = Seconds::from_secs(7 * 24 * 3600);
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(issue_link))
        .routes(routes!(follow_link))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LinkRequest {
    path: String,
    /// An hour by default, and a week at most. A link never outlives the token that asks for it.
    expires_in_s: Option<Seconds>,
}

#[derive(Serialize, ToSchema)]
struct Link {
    /// A path and query, to put after the server's address.
    url: String,
    #[schema(value_type = String, format = DateTime)]
    expires_at: Timestamp,
}

/// Issues a URL that downloads one file without a token, until it expires.
#[utoipa::path(post, path = "/v1/sessions/{id}/links", params(("id" = String, Path)), request_body = LinkRequest, responses((status = CREATED, body = Link)))]
async fn issue_link(
    State(manager): State<Manager>,
    OpenSession(session): OpenSession,
    JsonBody(request): JsonBody<LinkRequest>,
) -> ApiResult<(StatusCode, Json<Link>)> {
    let expires_at = choose_expiry(request.expires_in_s, session.caller())?;
    let path = FilePath::parse(&request.path)?;
    if matches!(
        session.open_files()?.stat(&path).await?.kind,
        EntryKind::Directory
    ) {
        return Err(build_directory_error(&path).into());
    }
    let (id, path, expires) = (session.id(), path.to_string(), expires_at.as_millisecond());
    let signature = manager.sign(SIGNATURE_PURPOSE, &encode_claims(id, &path, expires));
    let path = utf8_percent_encode(&path, ESCAPED_IN_PATHS);
    let url = format!("/v1/sessions/{id}/links/{path}?expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(Link { url, expires_at })))
}

fn choose_expiry(lifetime: Option<Seconds>, caller: &Caller) -> Result<Timestamp, Error> {
    if lifetime > Some(MAX_LIFETIME) {
        return Err(
            ErrorKind::Invalid.with_message(format!("expires_in_s may be at most {MAX_LIFETIME}"))
        );
    }
    let requested = Timestamp::now() + lifetime.unwrap_or(DEFAULT_LIFETIME).duration();
    Ok(caller
        .expires_at()
        .map_or(requested, |token_expiry| token_expiry.min(requested)))
}

#[derive(Deserialize)]
struct PathParameters {
    id: String,
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct SignatureQuery {
    /// Milliseconds since 1970.
    expires: i64,
    signature: String,
}

/// Downloads the file of a signed URL, or a range of it.
#[utoipa::path(get, path = "/v1/sessions/{id}/links/{*path}", security(()), params(("id" = String, Path), ("path" = String, Path), SignatureQuery), responses((status = OK, content_type = "application/octet-stream", body = String), (status = PARTIAL_CONTENT)))]
async fn follow_link(
    State(manager): State<Manager>,
    PathParts(PathParameters { id, path }): PathParts<PathParameters>,
    QueryString(query): QueryString<SignatureQuery>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    if !manager.verify(
        SIGNATURE_PURPOSE,
        &encode_claims(&id, &path, query.expires),
        &query.signature,
    ) {
        return Err(ErrorKind::Forbidden
            .with_message("the link is not valid")
            .into());
    }
    if query.expires <= Timestamp::now().as_millisecond() {
        return Err(ErrorKind::Forbidden
            .with_message("the link has expired")
            .into());
    }
    // Authorize and audit the download with a read-only session token, not as the operator.
    let read_only_token = manager
        .get_session(&Caller::operator(), &id)?
        .issue_token(true, None)?;
    let session = manager.get_session(&manager.authenticate(&read_only_token.token)?, &id)?;
    let path = FilePath::parse(&path)?;
    let mut response = send_download(&session.open_files()?, &path, &headers).await?;
    let succeeded = response.status().is_success();
    if let Some(content_type) = response.headers_mut().get_mut(CONTENT_TYPE) {
        // The path is now a directory, and the link does not grant access to its contents.
        if content_type == "application/zip" {
            return Err(build_directory_error(&path).into());
        }
        if let Some(image) = get_image_mime_type(&path).filter(|_| succeeded) {
            *content_type = HeaderValue::from_static(image);
        }
    }
    Ok(response)
}

/// Encodes the signed fields as JSON, so that their boundaries are unambiguous.
fn encode_claims(session: &str, path: &str, expires: i64) -> String {
    serde_json::json!([session, path, expires]).to_string()
}

fn build_directory_error(path: &FilePath) -> Error {
    ErrorKind::Conflict.with_message(format!("{path} is a directory; a link requires a file"))
}

/// `<img>` requires the MIME type. The response remains a sandboxed attachment, so an SVG cannot
/// run scripts.
fn get_image_mime_type(path: &FilePath) -> Option<&'static str> {
    let (_, extension) = path.name()?.rsplit_once('.')?;
    Some(match extension.to_ascii_lowercase().as_str() {
        "avif" => "image/avif",
        "gif" => "image/gif",
        "jpeg" | "jpg" => "image/jpeg",
        "png" => "image/png",
        "svg" => "image/svg+xml",
        "webp" => "image/webp",
        _ => return None,
    })
}
