//! Forwards one request to another node, including streamed bodies and websockets.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::UPGRADE;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::{IntoResponse, Response};
use cellblock_manager::{Error, ErrorKind, Result};
use hyper::upgrade::OnUpgrade;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use crate::http::{ApiError, Tls};

/// Marks a request from another node. It grants no rights: the receiver still checks the token.
const FORWARD_MODE_HEADER: &str = "cellblock-passed-on";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Shorter than a server's own idle timeout, so that a pooled connection is never already closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// `TCP_USER_TIMEOUT`: how long data or keep-alive probes may remain unacknowledged.
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(120);

/// What the receiving node must do with a forwarded request.
#[derive(Clone, Copy)]
pub(super) enum ForwardMode {
    Handle,
    HandleIfCapacity,
    /// Respond with the local items of a list, and their cursors.
    ListQuery,
    /// Look up the name in the body.
    NameQuery,
    /// Respond with 200 if the URL's signature is valid on this node.
    SignerQuery,
}

impl ForwardMode {
    /// These values must not change: nodes of different releases exchange them in a rolling restart.
    fn as_str(self) -> &'static str {
        match self {
            Self::Handle => "answer",
            Self::HandleIfCapacity => "if-room",
            Self::ListQuery => "share",
            Self::NameQuery => "who-holds",
            Self::SignerQuery => "if-signer",
        }
    }

    /// Returns `None` for a client's request. An unknown value means `Handle`.
    pub(super) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let value = headers.get(FORWARD_MODE_HEADER)?;
        let modes = [
            Self::HandleIfCapacity,
            Self::ListQuery,
            Self::NameQuery,
            Self::SignerQuery,
        ];
        let mode = modes.into_iter().find(|mode| value == mode.as_str());
        Some(mode.unwrap_or(Self::Handle))
    }
}

pub(super) struct Forwarder {
    client: Client<HttpsConnector<HttpConnector>, Body>,
}

pub(super) struct ForwardError {
    error: Error,
    /// False if the connection failed, so the node cannot have received the request.
    pub(super) was_sent: bool,
}

impl IntoResponse for ForwardError {
    /// Adds `Cellblock-Outcome` if `was_sent`. Clients assume that any other 503 had no effect.
    fn into_response(self) -> Response {
        let outcome_header = self.was_sent.then_some([("cellblock-outcome", "unknown")]);
        (outcome_header, ApiError(self.error)).into_response()
    }
}

impl Forwarder {
    pub(super) fn new(tls: Option<&Tls>, is_https: bool) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(IDLE_TIMEOUT));
        tcp.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
        let tls_config = Tls::build_peer_config(tls, is_https)?;
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls_config)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);
        Ok(Self { client })
    }

    pub(super) async fn send(
        &self,
        node: usize,
        address: &Uri,
        mut request: Request,
        mode: ForwardMode,
    ) -> Result<Response, ForwardError> {
        let mut target = address.clone().into_parts();
        target.path_and_query = Some(
            request
                .uri()
                .path_and_query()
                .cloned()
                .unwrap_or(PathAndQuery::from_static("/")),
        );
        *request.uri_mut() = Uri::from_parts(target).expect("it has a scheme, a host and a path");
        *request.version_mut() = Version::HTTP_11;
        request
            .headers_mut()
            .insert(FORWARD_MODE_HEADER, HeaderValue::from_static(mode.as_str()));
        let upgrade = request
            .headers()
            .contains_key(UPGRADE)
            .then(|| hyper::upgrade::on(&mut request));
        let mut response = self.client.request(request).await.map_err(|error| {
            tracing::warn!(node, ?error, "cannot reach a peer");
            let message = format!("node {node}, which must handle this request, is unreachable");
            ForwardError {
                error: ErrorKind::Unavailable
                    .with_message(message)
                    .with_hint("its sessions will be available again when it restarts"),
                was_sent: !error.is_connect(),
            }
        })?;
        if let Some(client) =
            upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            tokio::spawn(relay_websocket(client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Body::new))
    }
}

async fn relay_websocket(client: OnUpgrade, owner: OnUpgrade) {
    if let Ok((client, owner)) = tokio::try_join!(client, owner) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(owner))
            .await;
    }
}
