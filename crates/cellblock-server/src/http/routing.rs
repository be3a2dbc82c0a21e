//! Routes, each with the key by which a cluster chooses the node that handles it.

use std::collections::HashMap;

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::MethodRouter;
use cellblock_manager::{Manager, parse_node_index};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::openapi::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

/// The part of a request that identifies its node. If a request lacks that part, it is routed as
/// by `Token`.
#[derive(Clone, Copy)]
pub(crate) enum RoutingKey {
    /// A session token goes to its session's node. Any other request is handled locally.
    Token,
    /// The path parameter `{id}` is an id that a node generated.
    PathId,
    /// The path parameter `{id}` is a snapshot's id or name.
    PathSnapshot,
    /// This header contains a session id.
    Header(&'static str),
    /// As `Header`. Without the header, the node that can verify the URL's signature.
    HeaderOrSignature(&'static str),
    /// This function extracts the keys from the headers and body of a `POST`.
    Body(fn(&HeaderMap, &[u8]) -> BodyKeys),
    /// The body is a credential that only one node knows; the other nodes return 403.
    Credential,
}

pub(crate) struct BodyKeys {
    /// Looked up in order. The node that has the first match handles the request.
    pub(crate) names: Vec<(NameKind, String)>,
    /// Applies if no name matches.
    pub(crate) target: Target,
}

/// A kind of name that clients choose. Unlike an id, such a name does not encode its node.
/// The serialized variant names are sent between nodes.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum NameKind {
    Snapshot,
    NotebookPath,
    /// The idempotency key of an E2B sandbox's creation.
    CreationKey,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Target {
    Node(usize),
    AnyNodeWithCapacity,
    AllNodes,
}

impl BodyKeys {
    /// Targets the node of `session_id` if it is a valid id, and otherwise any node with capacity.
    pub(crate) fn for_session(session_id: Option<&str>) -> Self {
        let node = session_id.and_then(parse_node_index);
        node.map_or(Target::AnyNodeWithCapacity, |node| {
            Target::Node(node.into())
        })
        .into()
    }

    pub(crate) fn with_name(mut self, kind: NameKind, name: Option<String>) -> Self {
        self.names.extend(name.map(|name| (kind, name)));
        self
    }
}

impl From<Target> for BodyKeys {
    fn from(target: Target) -> Self {
        Self {
            names: Vec::new(),
            target,
        }
    }
}

/// Parses the fields that routing needs. A malformed body yields none; its handler rejects it.
pub(crate) fn parse_routing_fields<T: DeserializeOwned + Default>(body: &[u8]) -> T {
    serde_json::from_slice(body).unwrap_or_default()
}

/// Routing keys by path pattern. A pattern with no entry has the key `Token`.
pub(crate) type RoutingTable = HashMap<String, RoutingKey>;

/// A router builder that records a routing key for every route.
pub(crate) struct Routes<S = Manager> {
    router: OpenApiRouter<S>,
    table: RoutingTable,
    /// The key of the routes that are added next.
    key: RoutingKey,
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    /// Starts a group of routes that have `key`.
    pub(crate) fn keyed_by(key: RoutingKey) -> Self {
        Self {
            router: OpenApiRouter::new(),
            table: RoutingTable::new(),
            key,
        }
    }

    pub(crate) fn route(mut self, path: &str, handlers: MethodRouter<S>) -> Self {
        self.router = self.router.route(path, handlers);
        self.declare_path(path)
    }

    /// Adds handlers from `utoipa_axum::routes!`, which also appear in the OpenAPI document.
    pub(crate) fn routes(mut self, handlers: UtoipaMethodRouter<S>) -> Self {
        for path in handlers.1.paths.keys() {
            self = self.declare_path(path);
        }
        self.router = self.router.routes(handlers);
        self
    }

    /// Records the key for `path` without adding a handler, for a path that middleware serves.
    pub(crate) fn declare_path(mut self, path: &str) -> Self {
        if !matches!(self.key, RoutingKey::Token) {
            self.table.insert(path.to_owned(), self.key);
        }
        self
    }

    /// Adds the routes of `other`, which keep their own keys.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        self.router = self.router.merge(other.router);
        self.table.extend(other.table);
        self
    }

    pub(crate) fn with_state(self, state: S) -> Routes {
        Routes {
            router: self.router.with_state(state),
            table: self.table,
            key: self.key,
        }
    }

    pub(crate) fn to_openapi(&self) -> OpenApi {
        self.router.get_openapi().clone()
    }

    pub(crate) fn into_parts(self) -> (Router<S>, RoutingTable) {
        (self.router.into(), self.table)
    }
}
