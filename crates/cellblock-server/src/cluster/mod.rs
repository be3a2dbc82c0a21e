//! Middleware that lets several servers share one address. A session's id encodes the node that
//! owns it, and any node forwards a request to that owner, as the route's `RoutingKey` directs.
//! Scheduling, membership and restarts are left to Kubernetes.

mod destination;
mod forward;
mod names;
mod peers;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use cellblock_manager::{Manager, Result};

use self::destination::{Destination, find_destination};
use self::forward::ForwardMode;
use self::peers::{Peers, build_request};
use crate::e2b::E2bState;
use crate::http::{
    ApiResult, BodyKeys, ListScope, NameKind, RoutingTable, ServerConfig, Target, read_body,
};

/// The largest JSON body that any route accepts.
const MAX_BODY_MEBIBYTES: u64 = 64;
/// Lower than `MAX_BODY_MEBIBYTES`, because a credential's sender is not yet authenticated.
const MAX_CREDENTIAL_MEBIBYTES: u64 = 1;

pub(crate) struct Cluster {
    manager: Manager,
    e2b: E2bState,
    table: RoutingTable,
    peers: Arc<Peers>,
}

impl Cluster {
    /// Returns `None` for a standalone server, whose `config.peers` is empty.
    pub(crate) fn new(
        manager: &Manager,
        config: &ServerConfig,
        table: RoutingTable,
        e2b: E2bState,
    ) -> Result<Option<Arc<Self>>> {
        if config.peers.is_empty() {
            return Ok(None);
        }
        let local_node = manager.config().node.into();
        Ok(Some(Arc::new(Self {
            manager: manager.clone(),
            e2b,
            table,
            peers: Arc::new(Peers::new(local_node, &config.peers, config.tls.as_ref())?),
        })))
    }

    async fn route_client_request(&self, request: Request, next: Next) -> ApiResult<Response> {
        let (mut parts, body) = request.into_parts();
        parts
            .extensions
            .insert(ListScope::Cluster(self.peers.clone()));
        let local_node = self.peers.local_node;
        let (node, unreachable) = match find_destination(&self.manager, &self.table, &parts) {
            Destination::Local => (local_node, None),
            Destination::Node(node) => (node, None),
            Destination::Signer if self.e2b.can_verify_url(&parts) => (local_node, None),
            Destination::Signer => (
                self.peers.find_signer(&parts).await.unwrap_or(local_node),
                None,
            ),
            Destination::SnapshotOwner(name) => {
                let names = vec![(NameKind::Snapshot, name)];
                let owner = names::find_owner(&self.manager, &self.peers, &parts, names).await?;
                owner.map_or((local_node, None), |(node, unreachable)| {
                    (node, Some(unreachable))
                })
            }
            Destination::CredentialIssuer => {
                let body = read_body(Request::new(body), MAX_CREDENTIAL_MEBIBYTES).await?;
                return Ok(self.dispatch_to_issuer(&parts, &body, next).await);
            }
            Destination::FromBody(extract_keys) => {
                let body = read_body(Request::new(body), MAX_BODY_MEBIBYTES).await?;
                let keys = extract_keys(&parts.headers, &body);
                return self.route_by_body(&parts, &body, keys, next).await;
            }
        };
        let response = self
            .dispatch(node, Request::from_parts(parts, body), next)
            .await;
        Ok((unreachable, response).into_response())
    }

    async fn route_by_body(
        &self,
        parts: &Parts,
        body: &Bytes,
        keys: BodyKeys,
        next: Next,
    ) -> ApiResult<Response> {
        let request = build_request(parts, body);
        let owner = names::find_owner(&self.manager, &self.peers, parts, keys.names).await?;
        Ok(match (owner, keys.target) {
            (Some((node, unreachable)), _) => {
                (unreachable, self.dispatch(node, request, next).await).into_response()
            }
            (None, Target::Node(node)) => self.dispatch(node, request, next).await,
            (None, Target::AnyNodeWithCapacity) => {
                self.dispatch_by_capacity(parts, body, next).await
            }
            (None, Target::AllNodes) => {
                self.peers.broadcast(parts, body).await;
                next.run(request).await
            }
        })
    }

    async fn dispatch(&self, node: usize, request: Request, next: Next) -> Response {
        match self.peers.is_remote(node) {
            true => self
                .peers
                .send(node, request, ForwardMode::Handle)
                .await
                .into_response(),
            false => next.run(request).await,
        }
    }

    async fn dispatch_to_issuer(&self, parts: &Parts, body: &Bytes, next: Next) -> Response {
        let is_unknown = |status| status == StatusCode::FORBIDDEN;
        let local_response = next.run(build_request(parts, body)).await;
        if !is_unknown(local_response.status()) {
            return local_response;
        }
        let sending = self
            .peers
            .send_until_accepted(parts, body, ForwardMode::Handle, is_unknown);
        sending.await.unwrap_or(local_response)
    }

    /// Prefers this node, and otherwise uses the next one that has capacity.
    async fn dispatch_by_capacity(&self, parts: &Parts, body: &Bytes, next: Next) -> Response {
        let mut local_response = None;
        if self.manager.check_capacity().is_ok() {
            let response = next.clone().run(build_request(parts, body)).await;
            if !is_capacity_error(response.status()) {
                return response;
            }
            local_response = Some(response);
        }
        let sending = self.peers.send_until_accepted(
            parts,
            body,
            ForwardMode::HandleIfCapacity,
            is_capacity_error,
        );
        match sending.await.or(local_response) {
            Some(response) => response,
            // No node has capacity. The local handler formats the error for its API's clients.
            None => next.run(build_request(parts, body)).await,
        }
    }

    /// Never forwards the request again, so a routing loop is impossible.
    async fn handle_peer_request(
        &self,
        mode: ForwardMode,
        request: Request,
        next: Next,
    ) -> ApiResult<Response> {
        let (mut parts, body) = request.into_parts();
        match mode {
            ForwardMode::Handle => {}
            ForwardMode::HandleIfCapacity => self.manager.check_capacity()?,
            ForwardMode::ListQuery => _ = parts.extensions.insert(ListScope::PeerQuery),
            ForwardMode::NameQuery => {
                return names::handle_name_query(&self.manager, Request::new(body)).await;
            }
            ForwardMode::SignerQuery if self.e2b.can_verify_url(&parts) => {
                return Ok(StatusCode::OK.into_response());
            }
            ForwardMode::SignerQuery => return Ok(StatusCode::NOT_FOUND.into_response()),
        }
        Ok(next.run(Request::from_parts(parts, body)).await)
    }
}

pub(crate) async fn route_request(
    State(cluster): State<Arc<Cluster>>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    match ForwardMode::from_headers(request.headers()) {
        None => cluster.route_client_request(request, next).await,
        Some(mode) => cluster.handle_peer_request(mode, request, next).await,
    }
}

fn is_capacity_error(status: StatusCode) -> bool {
    matches!(
        status,
        StatusCode::TOO_MANY_REQUESTS
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::INSUFFICIENT_STORAGE
    )
}
