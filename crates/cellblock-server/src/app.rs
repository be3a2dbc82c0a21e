//! Combines the APIs and the middleware into one router.

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn_with_state, map_request};
use cellblock_manager::{ErrorKind, Manager, Result};

use crate::cluster::{self, Cluster};
use crate::e2b::E2bState;
use crate::http::{
    ApiError, HttpMetrics, ServerConfig, guard_body, guard_browsers, observe_request,
};
use crate::{api, e2b, jupyter, mcp, web};

pub fn build_router(manager: Manager, config: ServerConfig) -> Result<Router> {
    let e2b = E2bState::new(&manager);
    let (router, routing_table) = api::routes()
        .merge(mcp::routes(&manager))
        .merge(jupyter::routes())
        .merge(e2b::routes().with_state(e2b.clone()))
        .merge(web::routes())
        .into_parts();
    let cluster = Cluster::new(&manager, &config, routing_table, e2b.clone())?;
    // Each layer wraps the previous ones, so a request passes through them from last to first.
    let mut router = router
        .fallback(reject_unknown_route)
        .method_not_allowed_fallback(reject_method)
        .layer(from_fn_with_state(e2b, e2b::intercept_health_check));
    router = guard_browsers(router, &manager, config);
    if let Some(cluster) = cluster {
        router = router.layer(from_fn_with_state(cluster, cluster::route_request));
    }
    Ok(router
        // Each handler enforces its own body limit. An upload's is the session's disk quota.
        .layer(DefaultBodyLimit::disable())
        .layer(map_request(guard_body))
        .layer(from_fn_with_state(
            HttpMetrics::register(&manager),
            observe_request,
        ))
        .with_state(manager))
}

async fn reject_unknown_route(uri: Uri) -> ApiError {
    let error = ErrorKind::NotFound.with_message(format!("there is no route {:.200}", uri.path()));
    error.with_hint("GET /openapi.json lists the routes").into()
}

async fn reject_method(method: Method) -> (StatusCode, ApiError) {
    let error = ErrorKind::Invalid.with_message(format!("this route does not support {method}"));
    (StatusCode::METHOD_NOT_ALLOWED, error.into())
}
