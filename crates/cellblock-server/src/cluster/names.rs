//! Finds the node that has a client-chosen name, by querying every node.

use axum::Json;
use axum::extract::Request;
use axum::http::Method;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use cellblock_manager::{Caller, ErrorKind, Manager, Result, parse_node_index};
use serde::{Deserialize, Serialize};

use super::forward::ForwardMode;
use super::peers::Peers;
use crate::http::{ApiResult, NameKind, UnreachableNodes, find_valid_token, parse_json, read_body};
use crate::{e2b, jupyter};

/// No stored name is longer. JSON-escaped, a name of this length fits in `MAX_QUERY_MEBIBYTES`.
const MAX_NAME_BYTES: usize = 64 << 10;
const MAX_QUERY_MEBIBYTES: u64 = 1;

/// The body of a `ForwardMode::NameQuery` request. The response is the cursor of the session or
/// snapshot with `name` that `token` can access, or null.
#[derive(Deserialize, Serialize)]
struct NameQuery {
    token: String,
    kind: NameKind,
    name: String,
}

impl NameQuery {
    fn find_local_cursor(&self, manager: &Manager, caller: &Caller) -> Option<String> {
        let name = &self.name;
        Some(match self.kind {
            NameKind::Snapshot => manager.get_snapshot(caller, name).ok()?.cursor(),
            NameKind::NotebookPath => {
                jupyter::find_session_by_path(manager, caller, name)?.cursor()
            }
            NameKind::CreationKey => {
                e2b::find_session_by_idempotency_key(manager, caller, name)?.cursor()
            }
        })
    }
}

pub(super) async fn handle_name_query(manager: &Manager, request: Request) -> ApiResult<Response> {
    let query: NameQuery = parse_json(&read_body(request, MAX_QUERY_MEBIBYTES).await?)?;
    let caller = manager.authenticate(&query.token)?;
    Ok(Json(query.find_local_cursor(manager, &caller)).into_response())
}

/// Returns the node that has the first of `names` that exists, and the nodes that did not respond
/// and so might have a newer match.
pub(super) async fn find_owner(
    manager: &Manager,
    peers: &Peers,
    request: &Parts,
    names: Vec<(NameKind, String)>,
) -> Result<Option<(usize, UnreachableNodes)>> {
    let Some((token, caller)) = find_valid_token(manager, &request.headers, &request.uri) else {
        return Ok(None);
    };
    for (kind, name) in names
        .into_iter()
        .filter(|(_, name)| name.len() <= MAX_NAME_BYTES)
    {
        let is_snapshot = matches!(kind, NameKind::Snapshot);
        // Treat a UUID as an id only if its suffix is a valid node index; a name can be a UUID too.
        if let Some(node) = parse_node_index(&name).map(usize::from)
            && is_snapshot
            && node < peers.node_count()
        {
            return Ok(Some((node, UnreachableNodes::default())));
        }
        let token = token.clone();
        let query = NameQuery { token, kind, name };
        let (owner, unreachable) = find_newest_match(manager, peers, &caller, &query).await;
        // With a node unreachable, a 404 could be wrong, and a delete could hit an older snapshot.
        if let Some(node) = unreachable.0.first()
            && is_snapshot
            && (owner.is_none() || request.method == Method::DELETE)
        {
            let error = ErrorKind::Unavailable.with_message(format!(
                "node {node} is unreachable, and may have the newest snapshot with this name"
            ));
            return Err(error.with_hint("try again later, or use the snapshot's id"));
        }
        if let Some(node) = owner {
            return Ok(Some((node, unreachable)));
        }
    }
    Ok(None)
}

async fn find_newest_match(
    manager: &Manager,
    peers: &Peers,
    caller: &Caller,
    query: &NameQuery,
) -> (Option<usize>, UnreachableNodes) {
    let (mut parts, ()) = Request::new(()).into_parts();
    parts.method = Method::POST;
    let body = serde_json::to_vec(query).expect("a query serializes to JSON");
    let (mut cursors, unreachable) = peers
        .query_all(&parts, &body.into(), ForwardMode::NameQuery)
        .await;
    cursors.push((peers.local_node, query.find_local_cursor(manager, caller)));
    let matches = cursors
        .into_iter()
        .filter_map(|(node, cursor)| Some((cursor?, node)));
    (matches.max().map(|(_, node)| node), unreachable)
}
