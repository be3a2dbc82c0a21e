//! Jupyter's kernel API. Each kernel is a session with the same id.

mod channels;
mod error;
mod extract;
mod framing;
mod kernels;
mod sessions;

use axum::Extension;
use axum::routing::{get, post};
use jiff::Timestamp;

pub(crate) use self::sessions::find_session_by_path;
use crate::http::{BodyKeys, Routes, RoutingKey};

pub(crate) fn routes() -> Routes {
    let start_time = Extension(kernels::StartTime(Timestamp::now()));
    let creation = Routes::keyed_by(RoutingKey::Body(|_, _| BodyKeys::for_session(None))).route(
        "/api/kernels",
        get(kernels::list_kernels).post(kernels::create_kernel),
    );
    let kernel = Routes::keyed_by(RoutingKey::PathId)
        .route(
            "/api/kernels/{id}",
            get(kernels::get_kernel).delete(kernels::delete_kernel),
        )
        .route(
            "/api/kernels/{id}/interrupt",
            post(kernels::interrupt_kernel),
        )
        .route("/api/kernels/{id}/restart", post(kernels::restart_kernel))
        .route("/api/kernels/{id}/channels", get(channels::open_websocket));
    Routes::keyed_by(RoutingKey::Token)
        .route("/api", get(kernels::get_version))
        .route("/api/status", get(kernels::get_status).layer(start_time))
        .route("/api/kernelspecs", get(kernels::list_specs))
        .route("/api/kernelspecs/{id}", get(kernels::get_spec))
        .merge(creation)
        .merge(kernel)
        .merge(sessions::routes())
}
