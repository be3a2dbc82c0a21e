//! E2B's API, compatible with its unmodified SDK. A sandbox is a session, and a context is a
//! kernel.
//!
//! E2B's three services share one port here: the control plane, the code interpreter, and the
//! daemon for files and commands, which mostly uses the Connect protocol.

mod access;
mod bash;
mod connect;
mod contexts;
mod creation;
mod error;
mod filesystem;
mod interpreter;
mod lifecycle;
mod listing;
mod output;
mod processes;
mod sandbox;
mod signers;
mod snapshots;
mod state;
mod system_files;
mod transfers;
mod watchers;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::any;

use self::access::{SANDBOX_ID_HEADER, open_sandbox};
pub(crate) use self::creation::find_session_by_idempotency_key;
use self::error::E2bError;
use crate::http::{Routes, RoutingKey};

pub(crate) use self::state::E2bState;

const HEALTH_PATH: &str = "/health";

pub(crate) fn routes() -> Routes<E2bState> {
    let templates = "custom templates: install packages in a sandbox, and start from its snapshot";
    let unsupported_routes = [
        ("/templates", templates),
        ("/templates/{id}/{*rest}", templates),
        ("/v2/templates", templates),
        ("/v2/templates/{*rest}", templates),
        ("/v3/templates", templates),
        ("/volumes", "volumes"),
        ("/volumes/{*rest}", "volumes"),
        ("/secrets", "stored secrets"),
        ("/secrets/{*rest}", "stored secrets"),
        ("/sandboxes/{id}/logs", "sandbox logs"),
        ("/v2/sandboxes/{id}/logs", "sandbox logs"),
        (
            "/sandboxes/{id}/network",
            "changing the network of a sandbox that exists",
        ),
    ];
    let routes = unsupported_routes.into_iter().fold(
        Routes::keyed_by(RoutingKey::Token),
        |routes, (path, feature)| {
            routes.route(path, any(async move || E2bError::unsupported(feature)))
        },
    );
    routes
        .merge(creation::routes())
        .merge(lifecycle::routes())
        .merge(listing::routes())
        .merge(snapshots::routes())
        .merge(interpreter::routes())
        .merge(contexts::routes())
        .merge(transfers::routes())
        .merge(filesystem::routes())
        .merge(watchers::routes())
        .merge(processes::routes())
        .merge(Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER)).declare_path(HEALTH_PATH))
}

/// Serves a sandbox's health check. It has the same path as the server's, plus a sandbox id header.
pub(crate) async fn intercept_health_check(
    State(e2b): State<E2bState>,
    request: Request,
    next: Next,
) -> Response {
    if request.uri().path() != HEALTH_PATH || !request.headers().contains_key(SANDBOX_ID_HEADER) {
        return next.run(request).await;
    }
    let (parts, _) = request.into_parts();
    let sandbox = open_sandbox(&e2b, &parts.headers).await;
    sandbox.map(|_| StatusCode::NO_CONTENT).into_response()
}
