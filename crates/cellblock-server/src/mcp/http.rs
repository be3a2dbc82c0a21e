//! MCP over streamable HTTP. The transport is stateless: each request carries its own token.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use axum::routing::post;
use cellblock_manager::{Caller, ErrorKind, MEBIBYTE, Manager, Result};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use rmcp::RoleServer;
use rmcp::model::RequestId;
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use tokio::sync::Notify;
use uuid::Uuid;

use super::handler::{Handler, MAX_MESSAGE_MEBIBYTES, Transport};
use crate::http::{
    ApiResult, Authenticated, BodyKeys, NO_BUFFERING_HEADER, Routes, RoutingKey, Target,
    parse_routing_fields, read_body, wait_for_token_expiry,
};
use crate::tools::{Progress, SessionArgument};

/// A client that uses `initialize` cancels a call by request id, in a separate HTTP request. It
/// receives a random value for this header, which distinguishes its request ids from other
/// clients'.
const CLIENT_ID_HEADER: &str = "mcp-session-id";
const CANCEL_METHOD: &str = "notifications/cancelled";

type Service = StreamableHttpService<Handler<HttpTransport>, NeverSessionManager>;

#[derive(Clone)]
struct HttpTransport {
    manager: Manager,
    cancellable: Arc<Mutex<HashMap<CallKey, Arc<Notify>>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CallKey {
    client: HeaderValue,
    /// The token's session and read-only flag. Only a token with the same scope can cancel the
    /// call.
    scope: (Option<String>, bool),
    request: RequestId,
}

/// The fields of a JSON-RPC message that this layer reads. rmcp validates the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    method: String,
    params: Parameters,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Parameters {
    request_id: Option<RequestId>,
    arguments: Option<SessionArgument>,
}

pub(crate) fn routes(manager: &Manager) -> Routes {
    let transport = HttpTransport {
        manager: manager.clone(),
        cancellable: Arc::default(),
    };
    let handler = Handler::new(transport.clone(), manager.config());
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes((MAX_MESSAGE_MEBIBYTES * MEBIBYTE) as usize)
        // `guard_browsers` checks Host and Origin for every route.
        .disable_allowed_hosts()
        .disable_allowed_origins();
    let service = Service::new(move || Ok(handler.clone()), Arc::default(), config);
    let route = post(async move |Authenticated(caller), request: Request| {
        transport.handle_request(&service, caller, request).await
    });
    Routes::keyed_by(RoutingKey::Body(extract_routing_keys))
        .route("/mcp", route.clone())
        .route("/mcp/", route)
}

fn extract_routing_keys(_: &HeaderMap, body: &[u8]) -> BodyKeys {
    let Envelope { method, params } = parse_routing_fields(body);
    match method.as_str() {
        // A cancellation has only a request id, which does not identify the call's node.
        CANCEL_METHOD => Target::AllNodes.into(),
        _ => params.arguments.unwrap_or_default().to_keys(),
    }
}

impl HttpTransport {
    async fn handle_request(
        &self,
        service: &Service,
        caller: Caller,
        request: Request,
    ) -> ApiResult<Response> {
        let (mut parts, body) = request.into_parts();
        let body = read_body(Request::new(body), MAX_MESSAGE_MEBIBYTES).await?;
        parts.extensions.insert(caller);
        let Envelope { method, params } = parse_routing_fields(&body);
        if method == CANCEL_METHOD
            && let Some(key) = params.request_id.and_then(|id| CallKey::new(&parts, id))
            && let Some(cancellation) = self.cancellable.lock().get(&key)
        {
            cancellation.notify_one();
        }
        let request = Request::from_parts(parts, Body::from(body));
        let mut response = service.handle(request).await.map(Body::new);
        let headers = response.headers_mut();
        headers.insert(
            NO_BUFFERING_HEADER.0,
            HeaderValue::from_static(NO_BUFFERING_HEADER.1),
        );
        if method == "initialize" {
            let client = Uuid::new_v4().to_string().try_into();
            headers.insert(CLIENT_ID_HEADER, client.expect("a UUID is ASCII"));
        }
        Ok(response)
    }
}

impl CallKey {
    fn new(parts: &Parts, request: RequestId) -> Option<Self> {
        let caller: &Caller = parts.extensions.get()?;
        Some(Self {
            client: parts.headers.get(CLIENT_ID_HEADER)?.clone(),
            scope: (caller.session().map(str::to_owned), caller.is_read_only()),
            request,
        })
    }
}

impl Transport for HttpTransport {
    async fn resolve_caller(
        &self,
        context: &RequestContext<RoleServer>,
        _: &Progress,
    ) -> Result<(Manager, Caller)> {
        let parts = context.extensions.get::<Parts>();
        let caller = parts
            .and_then(|parts| parts.extensions.get::<Caller>())
            .ok_or_else(|| ErrorKind::Unauthorized.with_message("the request has no token"))?;
        Ok((self.manager.clone(), caller.clone()))
    }

    async fn wait_for_cancellation(&self, context: &RequestContext<RoleServer>) {
        let (parts, cancellation) = (context.extensions.get::<Parts>(), Arc::new(Notify::new()));
        let key = parts.and_then(|parts| CallKey::new(parts, context.id.clone()));
        let _registration = key.map(|key| {
            self.cancellable
                .lock()
                .insert(key.clone(), cancellation.clone());
            CancellationRegistration {
                transport: self,
                key,
            }
        });
        let caller = parts.and_then(|parts| parts.extensions.get::<Caller>());
        tokio::select! {
            // rmcp cancels the context when the connection closes.
            () = context.ct.cancelled() => {}
            () = cancellation.notified() => {}
            Some(()) = OptionFuture::from(caller.map(wait_for_token_expiry)) => {}
        }
    }
}

/// Removes a call from `HttpTransport::cancellable` on drop.
struct CancellationRegistration<'a> {
    transport: &'a HttpTransport,
    key: CallKey,
}

impl Drop for CancellationRegistration<'_> {
    fn drop(&mut self) {
        self.transport.cancellable.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_routed_by_its_session_argument_and_not_its_request_id() {
        let id = "00000000-0000-4000-8000-000000000002";
        for (body, expected) in [
            (
                r#"{"id":1,"method":"tools/call","params":{"arguments":{"session_id":"ID"}}}"#,
                Target::Node(2),
            ),
            (
                r#"{"id":"ID","method":"tools/call","params":{"arguments":{"code":"1"}}}"#,
                Target::AnyNodeWithCapacity,
            ),
            (
                r#"{"id":"ID","method":"ping"}"#,
                Target::AnyNodeWithCapacity,
            ),
            (
                r#"{"method":"notifications/cancelled","params":{"requestId":1}}"#,
                Target::AllNodes,
            ),
            ("", Target::AnyNodeWithCapacity),
        ] {
            let keys = extract_routing_keys(&HeaderMap::new(), body.replace("ID", id).as_bytes());
            assert_eq!(keys.target, expected, "{body}");
        }
    }
}
