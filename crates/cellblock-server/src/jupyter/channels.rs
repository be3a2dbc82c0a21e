//! The websocket that carries all of a kernel's channels.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use bytes::Bytes;
use cellblock_manager::{ErrorKind, Frontend, SessionHandle};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{FutureExt, SinkExt, StreamExt};
use serde::Deserialize;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::error::JupyterResult;
use super::extract::SelectedKernel;
use super::framing::Framing;
use super::kernels::check_may_delete;
use crate::http::{ApiResult, QueryString, wait_for_token_expiry};

/// Large enough for a file that a widget uploads.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Kept small because tungstenite zeroes the whole buffer before each read.
const READ_BUFFER_BYTES: usize = 16 << 10;
const MAX_CLIENT_NAME_BYTES: usize = 256;
/// Proxies commonly close a connection after 60 s without traffic.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const CLOSING_TIMEOUT: Duration = Duration::from_secs(5);
/// A control frame's 125 bytes, minus the status code.
const MAX_CLOSE_REASON_BYTES: usize = 123;

#[derive(Deserialize)]
pub(super) struct Query {
    /// A client-chosen identifier, used to replay messages after a reconnect.
    session_id: Option<String>,
}

pub(super) async fn open_websocket(
    SelectedKernel(kernel): SelectedKernel,
    query: ApiResult<QueryString<Query>>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> JupyterResult<Response> {
    let name = query?.0.session_id.filter(|name| !name.is_empty());
    if name
        .as_ref()
        .is_some_and(|name| name.len() > MAX_CLIENT_NAME_BYTES)
    {
        let message = format!("session_id is longer than {MAX_CLIENT_NAME_BYTES} bytes");
        return Err(ErrorKind::Invalid.with_message(message).into());
    }
    let upgrade =
        upgrade.map_err(|rejection| ErrorKind::Invalid.with_message(rejection.body_text()))?;
    let frontend = kernel.connect(name.as_deref(), check_may_delete)?;
    Ok(upgrade
        .protocols([Framing::V1_PROTOCOL])
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(READ_BUFFER_BYTES)
        .on_upgrade(move |socket| serve_websocket(socket, frontend, kernel.session().clone())))
}

async fn serve_websocket(socket: WebSocket, frontend: Frontend, session: SessionHandle) {
    let framing = socket.protocol().map_or(Framing::Json, |_| Framing::V1);
    let (mut sink, mut stream) = socket.split();
    let writing = async {
        match write_messages(&mut sink, &frontend, framing, session.id()).await {
            Ok(close_frame) => close_frame,
            // After a write error, keep reading: messages that the client already sent must still
            // run.
            Err(_) => std::future::pending().await,
        }
    };
    let close_frame = tokio::select! {
        close_frame = read_messages(&mut stream, &frontend, framing) => close_frame,
        close_frame = writing => Some(close_frame),
        () = wait_for_token_expiry(session.caller()) => Some(build_close_frame(close_code::POLICY, "the token has expired")),
    };
    drop((frontend, session));
    let closing = async {
        if close_frame.is_some() {
            sink.send(Message::Close(close_frame)).await?;
            // Drain the input. Closing with unread data sends RST, and the client would lose the
            // close frame.
            while let Some(Ok(_)) = stream.next().await {}
        }
        sink.close().await
    };
    let _ = timeout(CLOSING_TIMEOUT, closing).await;
}

/// Returns the close frame to send, or `None` if the client closed the connection.
async fn read_messages(
    stream: &mut SplitStream<WebSocket>,
    frontend: &Frontend,
    framing: Framing,
) -> Option<CloseFrame> {
    loop {
        let decoded = match stream.next().await? {
            Ok(Message::Text(text)) => Framing::decode_text(text.as_bytes()),
            Ok(Message::Binary(bytes)) => framing.decode_binary(&bytes),
            Ok(Message::Ping(_) | Message::Pong(_)) => continue,
            Ok(Message::Close(_)) => return None,
            Err(error) => return Some(build_close_frame(close_code::PROTOCOL, &error.to_string())),
        };
        match decoded {
            Ok((channel, message)) => frontend.send(channel, message).await,
            Err(cause) => return Some(build_close_frame(close_code::INVALID, &cause)),
        }
    }
}

async fn write_messages(
    sink: &mut SplitSink<WebSocket, Message>,
    frontend: &Frontend,
    framing: Framing,
    kernel_id: &str,
) -> Result<CloseFrame, axum::Error> {
    let mut pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        // Flush only when no message is ready, so that consecutive messages share one write.
        let received = match frontend.receive().now_or_never() {
            Some(received) => received,
            None => {
                sink.flush().await?;
                tokio::select! {
                    received = frontend.receive() => received,
                    _ = pings.tick() => {
                        sink.feed(Message::Ping(Bytes::new())).await?;
                        continue;
                    }
                }
            }
        };
        match received {
            Ok(frame) => sink.feed(framing.encode(&frame, kernel_id)).await?,
            Err(error) if error.kind == ErrorKind::NotFound => {
                return Ok(build_close_frame(close_code::NORMAL, &error.message));
            }
            Err(error) => return Ok(build_close_frame(close_code::POLICY, &error.message)),
        }
    }
}

fn build_close_frame(code: u16, reason: &str) -> CloseFrame {
    let reason = reason[..reason.floor_char_boundary(MAX_CLOSE_REASON_BYTES)].into();
    CloseFrame { code, reason }
}
