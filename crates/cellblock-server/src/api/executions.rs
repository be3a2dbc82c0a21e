//! Executions: running cells, and returning or streaming their results.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use cellblock_manager::output::{Entry, Follower, Format};
use cellblock_manager::{
    Caller, Cell, ErrorKind, Execution, ExecutionView, Keep, Metadata, Seconds,
};
use futures_util::future::OptionFuture;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::validate_page_size;
use crate::http::{
    ApiResult, EventStream, JsonBody, OpenSession, PathParts, QueryString, Routes, RoutingKey,
    build_gap_event, build_sse_event,
};

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(execute))
        .routes(routes!(list_executions))
        .routes(routes!(get_execution))
        .routes(routes!(cancel_execution))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ExecuteRequest {
    code: String,
    timeout_s: Option<Seconds>,
    format: Option<Format>,
    keep: Option<Keep>,
    /// With false, the answer is 202 and the execution's id.
    wait: Option<bool>,
    #[schema(value_type = Option<Object>)]
    metadata: Option<Metadata>,
    /// Environment variables for this cell alone.
    env: Option<BTreeMap<String, String>>,
    kernel_id: Option<String>,
}

/// Runs a cell. With `Accept: text/event-stream`, its events come first and the result last.
#[utoipa::path(
    post,
    path = "/v1/sessions/{id}/execute",
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header, description = "A repeat gets the first one's execution")),
    request_body = ExecuteRequest,
    responses(
        (status = OK, content((ExecutionView = "application/json"), (String = "text/event-stream"))),
        (status = ACCEPTED, body = ExecutionView),
    ),
)]
async fn execute(
    OpenSession(session): OpenSession,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ExecuteRequest>,
) -> ApiResult<Response> {
    let options = StreamOptions::from_headers(&headers)?;
    let mut cell = Cell::new(request.code);
    cell.timeout_s = request.timeout_s;
    cell.keep = request.keep.unwrap_or_default();
    cell.metadata = request.metadata.unwrap_or_default();
    cell.env = request.env.unwrap_or_default();
    cell.idempotency_key = headers
        .get("idempotency-key")
        .map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
    let execution = session
        .get_kernel(request.kernel_id.as_deref())?
        .execute(cell)
        .await?;
    let format = request.format.unwrap_or_default();
    Ok(if request.wait == Some(false) {
        (
            StatusCode::ACCEPTED,
            Json(execution.report().view(format, false)),
        )
            .into_response()
    } else if EventStream::is_requested(&headers) {
        stream_execution(session.caller(), execution, options, format)
    } else {
        Json(execution.wait().await.view(format, false)).into_response()
    })
}

/// The request headers that select which events a stream contains.
#[derive(Clone, Copy)]
pub(super) struct StreamOptions {
    pub(super) after: Option<u64>,
    /// Set by `Prefer: return=minimal`: send only keep-alives and the result.
    result_only: bool,
}

impl StreamOptions {
    pub(super) fn from_headers(headers: &HeaderMap) -> ApiResult<Self> {
        let parse = |id: &HeaderValue| {
            let id = id.to_str().ok().and_then(|id| id.parse().ok());
            id.ok_or_else(|| {
                ErrorKind::Invalid.with_message("Last-Event-ID must be a non-negative integer")
            })
        };
        Ok(Self {
            after: headers.get("last-event-id").map(parse).transpose()?,
            result_only: headers
                .get("prefer")
                .is_some_and(|prefer| prefer == "return=minimal"),
        })
    }
}

fn stream_execution(
    caller: &Caller,
    execution: Arc<Execution>,
    options: StreamOptions,
    format: Format,
) -> Response {
    // Lets a client resume if the stream breaks before the first event, while the cell is queued.
    let id = [("cellblock-execution-id", execution.id().to_owned())];
    let events = (!options.result_only).then(|| execution.follow(options.after));
    let start = Some((events, execution, options.after.unwrap_or(0)));
    let events = stream::unfold(start, move |state| async move {
        let (mut events, execution, last_id) = state?;
        let next = OptionFuture::from(events.as_mut().map(Follower::next)).await;
        let (event, last_id) = match next.flatten() {
            Some(Entry::Event { id, event }) => {
                (build_sse_event(Some(id), event.name(), &event), id)
            }
            Some(Entry::Gap { missed }) => (build_gap_event(missed), last_id),
            None => {
                let result = execution.wait().await.view(format, false);
                let id = (!options.result_only).then(|| last_id.saturating_add(1));
                return Some((build_sse_event(id, "result", &result), None));
            }
        };
        Some((event, Some((events, execution, last_id))))
    });
    (id, EventStream::respond(caller, events)).into_response()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListQuery {
    /// From 1 to 1,000; 100 by default. A page of large results is shorter.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<String>,
    format: Option<Format>,
}

#[derive(Serialize, ToSchema)]
struct ExecutionList {
    executions: Vec<ExecutionView>,
    next: Option<String>,
}

/// Lists past, running and queued executions, in the order they were sent.
#[utoipa::path(get, path = "/v1/sessions/{id}/executions", params(("id" = String, Path), ListQuery), responses((status = OK, body = ExecutionList)))]
async fn list_executions(
    OpenSession(session): OpenSession,
    QueryString(query): QueryString<ListQuery>,
) -> ApiResult<Json<ExecutionList>> {
    let page = session
        .list_executions(
            query.after.as_deref(),
            validate_page_size(query.limit, 100, 1000)?,
        )
        .await?;
    let executions = page
        .reports
        .iter()
        .map(|report| report.view(query.format.unwrap_or_default(), true))
        .collect();
    Ok(Json(ExecutionList {
        executions,
        next: page.next,
    }))
}

#[derive(Deserialize)]
struct PathParameters {
    execution_id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FetchQuery {
    format: Option<Format>,
    /// With true, the answer comes when the cell has ended.
    wait: Option<bool>,
}

/// Fetches an execution as it stands, or streams its events from `Last-Event-ID` on.
#[utoipa::path(
    get,
    path = "/v1/sessions/{id}/executions/{execution_id}",
    params(("id" = String, Path), ("execution_id" = String, Path), ("Last-Event-ID" = Option<u64>, Header, format = "uint64", maximum = 18446744073709551615u64), FetchQuery),
    responses((status = OK, content((ExecutionView = "application/json"), (String = "text/event-stream")))),
)]
async fn get_execution(
    OpenSession(session): OpenSession,
    PathParts(parameters): PathParts<PathParameters>,
    QueryString(query): QueryString<FetchQuery>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let (execution, format) = (
        session.get_execution(&parameters.execution_id).await?,
        query.format.unwrap_or_default(),
    );
    let options = StreamOptions::from_headers(&headers)?;
    if options.after.is_some() || EventStream::is_requested(&headers) {
        return Ok(stream_execution(
            session.caller(),
            execution,
            options,
            format,
        ));
    }
    let report = if query.wait == Some(true) {
        execution.wait().await
    } else {
        execution.report()
    };
    Ok(Json(report.view(format, true)).into_response())
}

/// Takes a cell out of the queue or interrupts it, and answers when it has ended.
#[utoipa::path(post, path = "/v1/sessions/{id}/executions/{execution_id}/cancel", params(("id" = String, Path), ("execution_id" = String, Path)), responses((status = OK, body = ExecutionView)))]
async fn cancel_execution(
    OpenSession(session): OpenSession,
    PathParts(parameters): PathParts<PathParameters>,
) -> ApiResult<Json<ExecutionView>> {
    let execution = session.cancel(&parameters.execution_id).await?;
    Ok(Json(execution.wait().await.view(Format::Summary, true)))
}
