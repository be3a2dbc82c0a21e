//! HTTP server code shared by the index relay and the proxy.

use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;
use std::{fmt, io, iter};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};

use crate::connection::Connection;

const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_REASON_CHARACTERS: usize = 600;

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Request = hyper::Request<Incoming>;
pub(crate) type Response = hyper::Response<Body>;

/// Serves requests until the connection closes or is upgraded to a tunnel.
pub(crate) async fn serve<ResponseFuture>(
    connection: Connection,
    handle_request: impl Fn(Request) -> ResponseFuture,
) where
    ResponseFuture: Future<Output = Response>,
{
    let service = service_fn(move |request| {
        let response = handle_request(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT)
        .max_header_size(MAX_HEADER_BYTES)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(connection), service)
        .with_upgrades();
    if let Err(error) = served.await {
        tracing::debug!(%error, "a connection from a jail ended early");
    }
}

pub(crate) fn build_body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

/// An HTTP error whose message is safe to show inside the jail.
#[derive(Clone, Debug)]
pub(crate) struct HttpError {
    pub(crate) status: StatusCode,
    cause: String,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self {
            status,
            cause: cause.to_string(),
        }
    }

    /// A 502 error for an upstream failure. The message ends with the root cause of `error`.
    pub(crate) fn bad_gateway(context: impl fmt::Display, error: &(dyn Error + 'static)) -> Self {
        let root_cause = iter::successors(Some(error), |&error| error.source())
            .last()
            .unwrap_or(error);
        Self::new(StatusCode::BAD_GATEWAY, format!("{context}: {root_cause}"))
    }

    /// Returns the message as printable ASCII, for a reason phrase or a quoted header value.
    pub(crate) fn to_header_text(&self) -> String {
        let printable = |character| match character {
            '"' | '\\' => '\'',
            ' '..='~' => character,
            _ => '?',
        };
        self.cause
            .chars()
            .take(MAX_REASON_CHARACTERS)
            .map(printable)
            .collect()
    }

    /// Puts the message in both the reason phrase, which Python's clients show, and an RFC 9457
    /// body, which uv shows.
    pub(crate) fn to_response(&self) -> Response {
        let problem = serde_json::json!({ "status": self.status.as_u16(), "detail": self.cause });
        let mut response = Response::new(build_body(problem.to_string()));
        *response.status_mut() = self.status;
        response.headers_mut().insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/problem+json"),
        );
        if let Ok(reason) = ReasonPhrase::try_from(self.to_header_text()) {
            response.extensions_mut().insert(reason);
        }
        response
    }
}

impl fmt::Display for HttpError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)
    }
}
