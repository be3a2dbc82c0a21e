//! The native HTTP API. Doc comments on handlers and on schema types are published in
//! `/openapi.json`.

mod commands;
mod executions;
mod files;
mod kernels;
mod links;
mod one_shot;
mod openapi;
mod packages;
mod sessions;
mod state;
mod tools;

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use cellblock_manager::{ErrorKind, Manager};
use serde_json::{Value, json};

use utoipa_axum::routes;

use crate::http::{ApiResult, Authenticated, Routes, RoutingKey};

pub(crate) fn routes() -> Routes {
    let routes = Routes::keyed_by(RoutingKey::Token)
        .routes(routes!(health))
        .routes(routes!(metrics))
        .merge(sessions::routes())
        .merge(executions::routes())
        .merge(kernels::routes())
        .merge(files::routes())
        .merge(packages::routes())
        .merge(state::routes())
        .merge(one_shot::routes())
        .merge(commands::routes())
        .merge(links::routes())
        .merge(tools::routes());
    let document = Json(openapi::build_document(routes.to_openapi()));
    routes.route("/openapi.json", get(async move |_: Authenticated| document))
}

/// Answers 200 while sessions can be created.
#[utoipa::path(get, path = "/health", security(()), responses((status = OK, body = Object)))]
async fn health(State(manager): State<Manager>) -> ApiResult<Json<Value>> {
    manager.check_ready()?;
    Ok(Json(
        json!({"status": "ok", "version": env!("CARGO_PKG_VERSION")}),
    ))
}

/// Counts and timings, in the OpenMetrics text format that Prometheus reads.
#[utoipa::path(get, path = "/metrics", responses((status = OK, content_type = "application/openmetrics-text", body = String)))]
async fn metrics(
    State(manager): State<Manager>,
    Authenticated(caller): Authenticated,
) -> ApiResult<impl IntoResponse> {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok((
        [(CONTENT_TYPE, content_type)],
        manager.export_metrics(&caller).await?,
    ))
}

/// Returns `requested` or `default`. Fails if the value is outside `1..=maximum`.
fn validate_page_size(
    requested: Option<usize>,
    default: usize,
    maximum: usize,
) -> ApiResult<usize> {
    match requested.unwrap_or(default) {
        size if (1..=maximum).contains(&size) => Ok(size),
        size => Err(ErrorKind::Invalid
            .with_message(format!("limit is {size}; it must be from 1 to {maximum}"))
            .into()),
    }
}
