//! Applies a route's `RoutingKey` to a request's path, headers and token.

use axum::extract::MatchedPath;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use cellblock_manager::{Manager, parse_node_index};
use percent_encoding::percent_decode_str;

use crate::http::{BodyKeys, RoutingKey, RoutingTable, find_valid_token, get_header};

pub(super) enum Destination {
    Local,
    Node(usize),
    /// The node with the newest snapshot of this name or id.
    SnapshotOwner(String),
    /// The node that can verify the URL's signature.
    Signer,
    /// The first node that does not return 403.
    CredentialIssuer,
    FromBody(fn(&HeaderMap, &[u8]) -> BodyKeys),
}

pub(super) fn find_destination(
    manager: &Manager,
    table: &RoutingTable,
    request: &Parts,
) -> Destination {
    let pattern = request.extensions.get().map_or("", MatchedPath::as_str);
    let key = table.get(pattern).copied().unwrap_or(RoutingKey::Token);
    let path_id = get_id_parameter(pattern, request.uri.path());
    let id = match key {
        RoutingKey::PathId => path_id,
        RoutingKey::Header(name) | RoutingKey::HeaderOrSignature(name) => {
            get_header(&request.headers, name)
        }
        _ => None,
    };
    match (id.and_then(parse_node_index), key) {
        (Some(node), _) => return Destination::Node(node.into()),
        (None, RoutingKey::HeaderOrSignature(_)) => return Destination::Signer,
        (None, RoutingKey::Credential) => return Destination::CredentialIssuer,
        _ => {}
    }
    // An unauthenticated request must not cause its body to be buffered, or peers to be queried.
    let Some((_, caller)) = find_valid_token(manager, &request.headers, &request.uri) else {
        return Destination::Local;
    };
    match (caller.session().and_then(parse_node_index), key, path_id) {
        (Some(node), ..) => Destination::Node(node.into()),
        (_, RoutingKey::PathSnapshot, Some(name)) => {
            Destination::SnapshotOwner(percent_decode_str(name).decode_utf8_lossy().into_owned())
        }
        (_, RoutingKey::Body(extract_keys), _) if request.method == Method::POST => {
            Destination::FromBody(extract_keys)
        }
        _ => Destination::Local,
    }
}

/// Returns the segment of `path` that matched `{id}` in `pattern`, still percent-encoded.
fn get_id_parameter<'a>(pattern: &str, path: &'a str) -> Option<&'a str> {
    let index = pattern.split('/').position(|segment| segment == "{id}")?;
    path.split('/').nth(index)
}
