//! Undo, hibernation, snapshots and forks.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use cellblock_manager::{Loss, Manager, Recovered, SessionInfo, SnapshotInfo};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::kernels::{KernelSelector, SelectedKernel};
use super::sessions::NewSession;
use crate::http::{
    ApiResult, Authenticated, JsonBody, OpenSession, Paginator, PathParts, Routes, RoutingKey,
};

pub(super) fn routes() -> Routes {
    let list = Routes::keyed_by(RoutingKey::Token).routes(routes!(list_snapshots));
    let snapshot =
        Routes::keyed_by(RoutingKey::PathSnapshot).routes(routes!(get_snapshot, delete_snapshot));
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(undo))
        .routes(routes!(hibernate))
        .routes(routes!(fork))
        .routes(routes!(take_snapshot))
        .merge(list)
        .merge(snapshot)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UndoRequest {
    /// The call is refused unless this is the last cell.
    execution_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Undone {
    execution_id: String,
    #[serde(flatten)]
    recovered: Recovered,
}

/// Takes the variables back to where the last cell found them. Files stay as they are.
#[utoipa::path(post, path = "/v1/sessions/{id}/undo", params(("id" = String, Path), KernelSelector), request_body = Option<UndoRequest>, responses((status = OK, body = Undone)))]
async fn undo(
    SelectedKernel(kernel): SelectedKernel,
    JsonBody(request): JsonBody<UndoRequest>,
) -> ApiResult<Json<Undone>> {
    let (execution_id, recovered) = kernel.undo(request.execution_id).await?;
    Ok(Json(Undone {
        execution_id,
        recovered,
    }))
}

#[derive(Serialize, ToSchema)]
struct Hibernated {
    #[serde(flatten)]
    session: SessionInfo,
    skipped: Vec<Loss>,
}

/// Saves the variables and ends every process. The next cell wakes the session.
#[utoipa::path(post, path = "/v1/sessions/{id}/hibernate", params(("id" = String, Path)), responses((status = OK, body = Hibernated)))]
async fn hibernate(OpenSession(session): OpenSession) -> ApiResult<Json<Hibernated>> {
    let skipped = session.hibernate().await?;
    Ok(Json(Hibernated {
        session: session.get_info(),
        skipped,
    }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ForkRequest {
    /// From 1 to 64; 1 by default.
    #[schema(minimum = 1, maximum = 64)]
    count: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Forked {
    sessions: Vec<NewSession>,
    skipped: Vec<Loss>,
}

/// Makes independent sessions that each start as this one is now.
#[utoipa::path(post, path = "/v1/sessions/{id}/fork", params(("id" = String, Path)), request_body = Option<ForkRequest>, responses((status = CREATED, body = Forked)))]
async fn fork(
    OpenSession(session): OpenSession,
    JsonBody(request): JsonBody<ForkRequest>,
) -> ApiResult<(StatusCode, Json<Forked>)> {
    let (forks, skipped) = session.fork(request.count.unwrap_or(1)).await?;
    let sessions = forks
        .iter()
        .map(|fork| NewSession::new(fork, Vec::new()))
        .collect::<ApiResult<_>>()?;
    Ok((StatusCode::CREATED, Json(Forked { sessions, skipped })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SnapshotRequest {
    name: Option<String>,
}

/// Stores the session's variables, files and packages, for new sessions to start from.
#[utoipa::path(post, path = "/v1/sessions/{id}/snapshots", params(("id" = String, Path)), request_body = Option<SnapshotRequest>, responses((status = CREATED, body = SnapshotInfo)))]
async fn take_snapshot(
    OpenSession(session): OpenSession,
    JsonBody(request): JsonBody<SnapshotRequest>,
) -> ApiResult<(StatusCode, Json<SnapshotInfo>)> {
    Ok((
        StatusCode::CREATED,
        Json(session.take_snapshot(request.name).await?),
    ))
}

#[derive(Serialize, ToSchema)]
struct SnapshotList {
    #[schema(value_type = Vec<SnapshotInfo>)]
    snapshots: Vec<serde_json::Value>,
}

/// Lists snapshots, oldest first.
#[utoipa::path(get, path = "/v1/snapshots", responses((status = OK, body = SnapshotList)))]
async fn list_snapshots(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    paginator: Paginator,
) -> ApiResult<Response> {
    let local_items = manager
        .list_snapshots(&caller)?
        .into_iter()
        .map(|snapshot| (snapshot.cursor(), snapshot));
    Ok(paginator
        .respond_with_all(local_items, |snapshots| Json(SnapshotList { snapshots }))
        .await)
}

/// Describes a snapshot, by its id or its name.
#[utoipa::path(get, path = "/v1/snapshots/{id}", params(("id" = String, Path)), responses((status = OK, body = SnapshotInfo)))]
async fn get_snapshot(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    PathParts(id): PathParts<String>,
) -> ApiResult<Json<SnapshotInfo>> {
    Ok(Json(manager.get_snapshot(&caller, &id)?))
}

/// Deletes a snapshot. Sessions that started from it are not touched.
#[utoipa::path(delete, path = "/v1/snapshots/{id}", params(("id" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_snapshot(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    PathParts(id): PathParts<String>,
) -> ApiResult<StatusCode> {
    manager.delete_snapshot(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
