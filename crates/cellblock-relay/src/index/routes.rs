//! The relay's routes: `/simple/{project}/` and `/files/{project}/{filename}`.

use hyper::header::{ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, USER_AGENT, VARY};
use hyper::http::request::Parts;
use hyper::http::response::Builder;
use hyper::{Method, StatusCode};
use percent_encoding::percent_decode_str;

use super::policy::PolicyError;
use super::single_flight::FetchLimiter;
use super::{Index, delivery, html, json};
use crate::http::{HttpError, Request, Response};

const PLAIN_HTML: &str = "text/html";

pub(super) async fn handle_request(
    index: &Index,
    limiter: &FetchLimiter,
    request: Request,
) -> Response {
    let (request, _) = request.into_parts();
    if !matches!(request.method, Method::GET | Method::HEAD) {
        let mut response = HttpError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "the package index is read-only",
        )
        .to_response();
        response
            .headers_mut()
            .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    let path = percent_decode_str(request.uri.path()).decode_utf8_lossy();
    match path.splitn(5, '/').collect::<Vec<_>>()[..] {
        ["", "simple", name] | ["", "simple", name, ""] if !name.is_empty() => {
            serve_page(index, limiter, &request, name)
                .await
                .unwrap_or_else(|error| build_page_error_response(&request, &error))
        }
        ["", "files", name, filename] => serve_file(index, limiter, &request, name, filename)
            .await
            .unwrap_or_else(|error| error.to_response()),
        _ => HttpError::new(
            StatusCode::NOT_FOUND,
            "only /simple/{package}/ and the files that it lists are served",
        )
        .to_response(),
    }
}

async fn serve_page(
    index: &Index,
    limiter: &FetchLimiter,
    request: &Parts,
    name: &str,
) -> Result<Response, HttpError> {
    let project = index.policy.check_project(name)?;
    let page = index.pages.get(&project, limiter).await?;
    let accept = request
        .headers
        .get(ACCEPT)
        .and_then(|accept| accept.to_str().ok());
    let media_type = negotiate_media_type(accept.unwrap_or_default());
    let range = if media_type == json::MEDIA_TYPE {
        page.json
    } else {
        page.html
    };
    let head = Builder::new()
        .header(CONTENT_TYPE, media_type)
        .header(VARY, "Accept")
        .header(CACHE_CONTROL, "no-cache");
    delivery::send_range(head, page.entry.file, range)
}

async fn serve_file(
    index: &Index,
    limiter: &FetchLimiter,
    request: &Parts,
    name: &str,
    filename: &str,
) -> Result<Response, HttpError> {
    let project = index.policy.check_project(name)?;
    let page = index.pages.get(&project, limiter).await?;
    let download = index.files.get(&project, page, filename, limiter).await?;
    delivery::send_file(request, download).await
}

/// Returns the supported media type with the highest quality value in `accept`. Ties go to the
/// first.
fn negotiate_media_type(accept: &str) -> &'static str {
    let mut best = (PLAIN_HTML, 0.0);
    for offer in accept.split(',') {
        let mut parts = offer.split(';').map(str::trim);
        let media_type = match parts.next().unwrap_or_default() {
            json::MEDIA_TYPE | "application/vnd.pypi.simple.latest+json" => json::MEDIA_TYPE,
            html::MEDIA_TYPE | "application/vnd.pypi.simple.latest+html" => html::MEDIA_TYPE,
            PLAIN_HTML => PLAIN_HTML,
            _ => continue,
        };
        let quality: f32 = parts
            .find_map(|part| part.strip_prefix("q=")?.parse().ok())
            .unwrap_or(1.0);
        if quality > best.1 {
            best = (media_type, quality);
        }
    }
    best.0
}

/// Adapts an error response so that the installer prints its message.
fn build_page_error_response(request: &Parts, error: &HttpError) -> Response {
    let mut response = error.to_response();
    let agent = request
        .headers
        .get(USER_AGENT)
        .map(HeaderValue::as_bytes)
        .unwrap_or_default();
    if agent.starts_with(b"uv/") && error.status == StatusCode::FORBIDDEN {
        // uv reports 403 as an authentication failure and discards the message.
        *response.status_mut() = StatusCode::UNPROCESSABLE_ENTITY;
    } else if agent.starts_with(b"pip/")
        && error.status != StatusCode::NOT_FOUND
        && let Ok(media_type) =
            HeaderValue::try_from(format!("text/plain; error=\"{}\"", error.to_header_text()))
    {
        // pip hides a page's error status, but prints an unsupported `Content-Type` in a warning.
        *response.status_mut() = StatusCode::OK;
        response.headers_mut().insert(CONTENT_TYPE, media_type);
    }
    response
}

impl From<PolicyError> for HttpError {
    fn from(error: PolicyError) -> Self {
        match error {
            PolicyError::InvalidName(_) => Self::new(StatusCode::BAD_REQUEST, error),
            PolicyError::Denied(_) | PolicyError::NotAllowed(_) => {
                Self::new(StatusCode::FORBIDDEN, error)
            }
        }
    }
}
