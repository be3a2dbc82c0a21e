//! Snapshots, which E2B treats as templates.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{delete, get, post};
use cellblock_manager::SnapshotInfo;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{ApiKey, SelectedSandbox};
use super::error::{E2bBody, E2bError, E2bParts, E2bResult};
use super::listing::Paging;
use super::state::E2bState;
use crate::http::{JsonBody, Paginator, PathParts, QueryString, Routes, RoutingKey};

pub(super) fn routes() -> Routes<E2bState> {
    let reject_other_methods = async || E2bError::unsupported("custom templates");
    Routes::keyed_by(RoutingKey::PathId)
        .route("/sandboxes/{id}/snapshots", post(create_snapshot))
        .merge(Routes::keyed_by(RoutingKey::Token).route("/snapshots", get(list_snapshots)))
        .merge(Routes::keyed_by(RoutingKey::PathSnapshot).route(
            "/templates/{id}",
            delete(delete_snapshot).fallback(reject_other_methods),
        ))
}

fn describe_snapshot(snapshot: &SnapshotInfo) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}

#[derive(Deserialize)]
struct SnapshotRequest {
    name: Option<String>,
    memory: Option<bool>,
}

async fn create_snapshot(
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<SnapshotRequest>>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    if request.memory == Some(false) {
        return Err(E2bError::unsupported(
            "a snapshot of only the files: restart the contexts, and take a full one",
        ));
    }
    let snapshot = sandbox.session.take_snapshot(request.name).await?;
    Ok((StatusCode::CREATED, Json(describe_snapshot(&snapshot))))
}

#[derive(Deserialize)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

async fn list_snapshots(
    State(e2b): State<E2bState>,
    ApiKey(caller): ApiKey,
    E2bParts(QueryString(filter)): E2bParts<QueryString<Filter>>,
    E2bParts(QueryString(paging)): E2bParts<QueryString<Paging>>,
    paginator: Paginator,
) -> E2bResult<Response> {
    let matches_filter = |snapshot: &SnapshotInfo| {
        let is_named = |name: &String| snapshot.name.as_ref() == Some(name) || snapshot.id == *name;
        filter
            .sandbox
            .as_ref()
            .is_none_or(|id| *id == snapshot.session_id)
            && filter.name.as_ref().is_none_or(is_named)
    };
    let snapshots = e2b
        .manager
        .list_snapshots(&caller)?
        .into_iter()
        .filter(matches_filter);
    let snapshots = snapshots.map(|snapshot| (snapshot.cursor(), snapshot));
    paging
        .respond(paginator, snapshots, describe_snapshot)
        .await
}

async fn delete_snapshot(
    State(e2b): State<E2bState>,
    ApiKey(caller): ApiKey,
    E2bParts(PathParts(id)): E2bParts<PathParts<String>>,
) -> E2bResult<StatusCode> {
    e2b.manager.delete_snapshot(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
