//! Wraps each request body: adds a read timeout, and drains what a handler leaves unread.

use std::io;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::header::EXPECT;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

/// The maximum wait for the next chunk of a body.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(30);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

/// The remainder of a request body.
struct UnreadBody {
    chunks: Option<BodyDataStream>,
    /// With `Expect: 100-continue`, false until the first read, which sends `100 Continue`.
    is_client_sending: bool,
}

impl Drop for UnreadBody {
    /// Drains the body. Most clients read the response only after sending the whole request, so
    /// closing the socket would give them `EPIPE` instead of the error response.
    fn drop(&mut self) {
        if let Some(chunks) = self.chunks.take().filter(|_| self.is_client_sending) {
            tokio::spawn(timeout(
                DISCARD_TIMEOUT,
                chunks.all(|chunk| std::future::ready(chunk.is_ok())),
            ));
        }
    }
}

pub(crate) async fn guard_body(request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let is_client_sending = !request.headers().contains_key(EXPECT);
    request.map(|body| {
        let unread = UnreadBody {
            chunks: Some(body.into_data_stream()),
            is_client_sending,
        };
        Body::from_stream(stream::try_unfold(unread, read_next_chunk).fuse())
    })
}

async fn read_next_chunk(mut unread: UnreadBody) -> io::Result<Option<(Bytes, UnreadBody)>> {
    unread.is_client_sending = true;
    let Some(chunks) = &mut unread.chunks else {
        return Ok(None);
    };
    let cause = match timeout(CHUNK_TIMEOUT, chunks.next()).await {
        Ok(Some(Ok(chunk))) => return Ok(Some((chunk, unread))),
        Ok(None) => None,
        Ok(Some(Err(error))) => Some(io::Error::other(error)),
        Err(_) => Some(io::Error::other(format!(
            "no data was received for {CHUNK_TIMEOUT:?}"
        ))),
    };
    unread.chunks = None;
    cause.map_or(Ok(None), Err)
}
