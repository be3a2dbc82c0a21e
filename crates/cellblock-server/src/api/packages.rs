//! Installing packages.

use axum::Json;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use cellblock_manager::output::Entry;
use cellblock_manager::{Installation, Seconds};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::http::{
    ApiResult, ErrorBody, EventStream, JsonBody, OpenSession, Routes, RoutingKey, build_sse_event,
};

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId).routes(routes!(install_packages))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct InstallRequest {
    /// Requirements, such as `jieba` or `numpy==2.2.*`.
    packages: Vec<String>,
    timeout_s: Option<Seconds>,
}

/// Installs into the session's virtualenv. With `Accept: text/event-stream`, the log comes as `stdout` events.
#[utoipa::path(
    post,
    path = "/v1/sessions/{id}/packages",
    params(("id" = String, Path)),
    request_body = InstallRequest,
    responses((status = OK, content((Installation = "application/json"), (String = "text/event-stream")))),
)]
async fn install_packages(
    OpenSession(session): OpenSession,
    headers: HeaderMap,
    JsonBody(request): JsonBody<InstallRequest>,
) -> ApiResult<Response> {
    let (log, installing) = session.install(request.packages, request.timeout_s)?;
    if !EventStream::is_requested(&headers) {
        return Ok(Json(installing.await?).into_response());
    }
    let progress = stream::unfold(log, async |mut log| {
        loop {
            if let Entry::Event { event, .. } = log.next().await? {
                return Some((build_sse_event(None, event.name(), &event), log));
            }
        }
    });
    let final_event = stream::once(installing).map(|installed| match installed {
        Ok(installation) => build_sse_event(None, "result", &installation),
        Err(error) => build_sse_event(None, "error", &ErrorBody::from(error)),
    });
    Ok(EventStream::respond(
        session.caller(),
        progress.chain(final_event),
    ))
}
