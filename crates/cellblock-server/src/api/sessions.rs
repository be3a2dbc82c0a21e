//! Sessions: create, list, change, watch and delete.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use cellblock_manager::output::Entry;
use cellblock_manager::{
    IssuedToken, Loss, Manager, Metadata, Seconds, SessionHandle, SessionInfo, SettingsRequest,
};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::validate_page_size;
use crate::http::{
    ApiResult, Authenticated, BodyKeys, EventStream, JsonBody, NameKind, OpenSession, Order,
    Paginator, QueryString, Routes, RoutingKey, build_gap_event, build_sse_event, parse_json,
    parse_routing_fields,
};

pub(super) fn routes() -> Routes {
    let collection = Routes::keyed_by(RoutingKey::Body(extract_creation_keys))
        .routes(routes!(create_session, list_sessions));
    Routes::keyed_by(RoutingKey::PathId)
        .merge(collection)
        .routes(routes!(get_session, change_session, delete_session))
        .routes(routes!(follow_session))
        .routes(routes!(issue_token))
}

/// A session that starts from a snapshot must be created on the snapshot's node.
pub(super) fn extract_creation_keys(_: &HeaderMap, body: &[u8]) -> BodyKeys {
    #[derive(Default, Deserialize)]
    struct Fields {
        snapshot: Option<String>,
    }
    let Fields { snapshot } = parse_routing_fields(body);
    BodyKeys::for_session(None).with_name(NameKind::Snapshot, snapshot)
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewSession {
    #[serde(flatten)]
    session: SessionInfo,
    /// Opens this session alone.
    token: String,
    /// What its snapshot held that did not come back.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    skipped: Vec<Loss>,
}

impl NewSession {
    pub(super) fn new(session: &SessionHandle, skipped: Vec<Loss>) -> ApiResult<Self> {
        Ok(Self {
            session: session.get_info(),
            token: session.issue_token(false, None)?.token,
            skipped,
        })
    }
}

/// Creates a session.
#[utoipa::path(post, path = "/v1/sessions", request_body = Option<SettingsRequest>, responses((status = CREATED, body = NewSession)))]
async fn create_session(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    JsonBody(settings): JsonBody<SettingsRequest>,
) -> ApiResult<(StatusCode, Json<NewSession>)> {
    let created = manager.create_session(&caller, settings).await?;
    Ok((
        StatusCode::CREATED,
        Json(NewSession::new(&created.session, created.skipped)?),
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// From 1 to 1,000; 100 by default.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<String>,
    /// A JSON object: only sessions whose metadata includes it.
    metadata: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct SessionPage {
    #[schema(value_type = Vec<SessionInfo>)]
    sessions: Vec<Value>,
    next: Option<String>,
}

/// Lists sessions, oldest first.
#[utoipa::path(get, path = "/v1/sessions", params(ListQuery), responses((status = OK, body = SessionPage)))]
async fn list_sessions(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
    QueryString(query): QueryString<ListQuery>,
    paginator: Paginator,
) -> ApiResult<Response> {
    caller.require_server_token("list sessions")?;
    let limit = validate_page_size(query.limit, 100, 1000)?;
    let labels: Metadata = parse_json(query.metadata.unwrap_or_default().as_bytes())?;
    let sessions = manager.list_sessions(&caller, &labels, query.after.as_deref(), limit + 1);
    let local_items = sessions
        .into_iter()
        .map(|session| (session.cursor(), session.get_info()));
    let build_response = |sessions, next| Json(SessionPage { sessions, next });
    Ok(paginator
        .respond_with_page(local_items, (Order::OldestFirst, limit), build_response)
        .await)
}

/// Describes a session, without waking it or keeping it from being reaped.
#[utoipa::path(get, path = "/v1/sessions/{id}", params(("id" = String, Path)), responses((status = OK, body = SessionInfo)))]
async fn get_session(OpenSession(session): OpenSession) -> Json<SessionInfo> {
    Json(session.get_info())
}

/// Changes a session's settings.
#[utoipa::path(patch, path = "/v1/sessions/{id}", params(("id" = String, Path)), request_body = Option<SettingsRequest>, responses((status = OK, body = SessionInfo)))]
async fn change_session(
    OpenSession(session): OpenSession,
    JsonBody(settings): JsonBody<SettingsRequest>,
) -> ApiResult<Json<SessionInfo>> {
    session.change_settings(settings).await?;
    Ok(Json(session.get_info()))
}

/// Ends a session's processes and deletes its files.
#[utoipa::path(delete, path = "/v1/sessions/{id}", params(("id" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_session(OpenSession(session): OpenSession) -> ApiResult<StatusCode> {
    session.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Streams everything that happens in a session from now on, after a first event that describes it.
#[utoipa::path(get, path = "/v1/sessions/{id}/events", params(("id" = String, Path)), responses((status = OK, content_type = "text/event-stream", body = String)))]
async fn follow_session(OpenSession(session): OpenSession) -> Response {
    let events = stream::unfold(session.subscribe_to_events(), async |mut events| {
        let event = match events.next().await? {
            Entry::Event { event, .. } => build_sse_event(None, event.name, &event.data),
            Entry::Gap { missed } => build_gap_event(missed),
        };
        Some((event, events))
    });
    let first = build_sse_event(None, "session", &session.get_info());
    EventStream::respond(session.caller(), stream::iter([first]).chain(events))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenRequest {
    #[serde(default)]
    read_only: bool,
    expires_in_s: Option<Seconds>,
}

/// Issues a narrower token, such as one for a browser.
#[utoipa::path(post, path = "/v1/sessions/{id}/tokens", params(("id" = String, Path)), request_body = Option<TokenRequest>, responses((status = CREATED, body = IssuedToken)))]
async fn issue_token(
    OpenSession(session): OpenSession,
    JsonBody(request): JsonBody<TokenRequest>,
) -> ApiResult<(StatusCode, Json<IssuedToken>)> {
    Ok((
        StatusCode::CREATED,
        Json(session.issue_token(request.read_only, request.expires_in_s)?),
    ))
}
