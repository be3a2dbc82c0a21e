//! The Connect protocol, with JSON messages and no compression.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use bytes::BufMut;
use cellblock_manager::Seconds;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use super::access::{RunningSandbox, fail_on_token_expiry};
use super::error::{E2bError, E2bResult};
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{JsonBody, NO_BUFFERING_HEADER, get_header, parse_json};

const MESSAGE_FLAGS: u8 = 0;
const END_OF_STREAM_FLAGS: u8 = 2;
const MAX_MESSAGE_BYTES: u32 = 32 << 20;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);

/// A response stream. An error ends it.
pub(super) type Messages = BoxStream<'static, E2bResult<Value>>;

fn build_error_body(E2bError { status, message }: &E2bError) -> Value {
    let code = match status.as_u16() {
        400 | 413 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        409 => "already_exists",
        429 => "resource_exhausted",
        502 | 503 => "unavailable",
        504 => "deadline_exceeded",
        507 => "failed_precondition",
        _ => "internal",
    };
    json!({"code": code, "message": message})
}

/// Routes a method that has one request message and one response message.
pub(super) fn unary<T, F>(
    method: impl Fn(Sandbox, T) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter<E2bState>
where
    T: DeserializeOwned + Send + 'static,
    F: Future<Output = E2bResult<Value>> + Send + 'static,
{
    post(
        move |sandbox: E2bResult<RunningSandbox>, request: Request| async move {
            let result = async move {
                let RunningSandbox(sandbox) = sandbox?;
                let JsonBody(message) = JsonBody::from_request(request, &()).await?;
                method(sandbox, message).await
            };
            match result.await {
                Ok(message) => Json(message).into_response(),
                Err(error) => (error.status, Json(build_error_body(&error))).into_response(),
            }
        },
    )
}

/// Routes a streaming method. `keep_alive` is sent whenever the response is idle for
/// `KEEP_ALIVE_INTERVAL`.
pub(super) fn streaming<F>(
    keep_alive: Option<Value>,
    method: impl Fn(Sandbox, RequestStream) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter<E2bState>
where
    F: Future<Output = E2bResult<Messages>> + Send + 'static,
{
    post(
        move |sandbox: E2bResult<RunningSandbox>, request: Request| async move {
            let opened = async move {
                let RunningSandbox(sandbox) = sandbox?;
                let caller = sandbox.session.caller().clone();
                let messages = method(sandbox, RequestStream::new(request)?).await?;
                Ok(fail_on_token_expiry(messages, &caller).boxed())
            };
            let messages = opened
                .await
                .unwrap_or_else(|error| stream::iter([Err(error)]).boxed());
            build_stream_response(messages, keep_alive)
        },
    )
}

fn build_stream_response(messages: Messages, keep_alive: Option<Value>) -> Response {
    let frames = stream::unfold(Some((messages, keep_alive)), async |state| {
        let (mut messages, keep_alive) = state?;
        let idle_timeout = keep_alive
            .as_ref()
            .map_or(Duration::MAX, |_| KEEP_ALIVE_INTERVAL);
        let message = match timeout(idle_timeout, messages.next()).await {
            Ok(Some(Ok(message))) => message,
            Err(_) => json!(keep_alive),
            Ok(Some(Err(error))) => {
                return Some((
                    encode_frame(
                        END_OF_STREAM_FLAGS,
                        &json!({"error": build_error_body(&error)}),
                    ),
                    None,
                ));
            }
            Ok(None) => return Some((encode_frame(END_OF_STREAM_FLAGS, &json!({})), None)),
        };
        Some((
            encode_frame(MESSAGE_FLAGS, &message),
            Some((messages, keep_alive)),
        ))
    });
    let headers = [
        (CONTENT_TYPE.as_str(), "application/connect+json"),
        NO_BUFFERING_HEADER,
    ];
    (headers, Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

fn encode_frame(flags: u8, message: &Value) -> Vec<u8> {
    let (json, mut frame) = (message.to_string(), vec![flags]);
    frame.put_u32(json.len() as u32);
    frame.put(json.as_bytes());
    frame
}

/// The request of a streaming method.
pub(super) struct RequestStream {
    body: StreamReader<BoxStream<'static, io::Result<bytes::Bytes>>, bytes::Bytes>,
    /// The client's timeout for the whole call, from `Connect-Timeout-Ms`.
    pub(super) timeout: Option<Seconds>,
}

impl RequestStream {
    fn new(request: Request) -> E2bResult<Self> {
        let timeout = parse_timeout(request.headers())?;
        let chunks = request
            .into_body()
            .into_data_stream()
            .map_err(io::Error::other);
        Ok(Self {
            body: StreamReader::new(chunks.boxed()),
            timeout,
        })
    }

    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> E2bResult<Option<T>> {
        let map_read_error =
            |error: io::Error| E2bError::invalid(format!("the request is incomplete: {error}"));
        if self
            .body
            .fill_buf()
            .await
            .map_err(map_read_error)?
            .is_empty()
        {
            return Ok(None);
        }
        let flags = self.body.read_u8().await.map_err(map_read_error)?;
        let length = self.body.read_u32().await.map_err(map_read_error)?;
        if flags != MESSAGE_FLAGS {
            return Err(E2bError::invalid(
                "a message must be JSON in an envelope, and not compressed",
            ));
        }
        if length > MAX_MESSAGE_BYTES {
            let message =
                format!("the message is {length} bytes; the limit is {MAX_MESSAGE_BYTES}");
            return Err(E2bError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let mut json = Vec::new();
        let mut message = (&mut self.body).take(length.into());
        if message
            .read_to_end(&mut json)
            .await
            .map_err(map_read_error)?
            < length as usize
        {
            return Err(map_read_error(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(Some(parse_json(&json)?))
    }

    /// Reads the request of a method that takes exactly one message.
    pub(super) async fn read_single<T: DeserializeOwned>(&mut self) -> E2bResult<T> {
        let message = self
            .next()
            .await?
            .ok_or_else(|| E2bError::invalid("the request has no message"))?;
        // Read to the end of the body: until then, hyper does not detect a client disconnect.
        match self.next::<Value>().await? {
            None => Ok(message),
            Some(_) => Err(E2bError::invalid("this method takes one message")),
        }
    }
}

fn parse_timeout(headers: &HeaderMap) -> E2bResult<Option<Seconds>> {
    let read = |text: &str| {
        let seconds = text
            .parse::<u64>()
            .ok()
            .and_then(|ms| (ms as f64 / 1000.0).try_into().ok());
        seconds
            .ok_or_else(|| E2bError::invalid("Connect-Timeout-Ms must be a number of milliseconds"))
    };
    get_header(headers, "connect-timeout-ms")
        .map(read)
        .transpose()
}
