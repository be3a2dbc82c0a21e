//! The page's static files and their content security policies.

use axum::extract::State;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use cellblock_manager::{ErrorKind, Manager};

use crate::http::{ApiResult, Authenticated, PathParts};

/// Requires Trusted Types and allows no policy, so no string can be parsed as markup or script. The
/// comma starts a second policy. A frame must satisfy both, so it can navigate only to
/// `/page/frame`.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' data:; connect-src 'self'; frame-src 'self'; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none', frame-src *:*/page/frame";

/// For the frame that runs a cell's HTML output. It has an opaque origin, and no network source is
/// allowed.
const FRAME_POLICY: &str = "sandbox allow-scripts; default-src 'none'; \
    script-src 'unsafe-inline' 'unsafe-eval' data: blob:; style-src 'unsafe-inline' data:; \
    img-src data: blob:; media-src data: blob:; font-src data:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'self'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("page/", $name)))),*]
    };
}

const ASSETS: &[(&str, &str)] = embed![
    "api.js",
    "base.css",
    "cell.js",
    "composer.js",
    "dialogs.js",
    "displays.js",
    "dom.js",
    "events.js",
    "files.js",
    "format.js",
    "frames.js",
    "highlight.js",
    "history.js",
    "icon.svg",
    "layout.css",
    "main.js",
    "markdown.js",
    "notebook.css",
    "notebook.js",
    "outputs.js",
    "scheduling.js",
    "session.js",
    "sessions.css",
    "sessions.js",
    "sign-in.js",
    "uploads.js",
    "usage.js",
    "variables.js",
];

pub(super) async fn serve_page() -> Response {
    build_response("index.html", PAGE_POLICY, include_str!("page/index.html"))
}

pub(super) async fn serve_frame() -> impl IntoResponse {
    // CSP does not cover WebRTC, preconnects or DNS prefetches.
    let no_connections = [
        ("connection-allowlist", "()"),
        ("x-dns-prefetch-control", "off"),
    ];
    let frame = build_response("frame.html", FRAME_POLICY, include_str!("page/frame.html"));
    (no_connections, frame)
}

pub(super) async fn serve_asset(PathParts(name): PathParts<String>) -> ApiResult<Response> {
    let asset = ASSETS.iter().find(|(asset_name, _)| *asset_name == name);
    let (name, text) = asset.ok_or_else(|| {
        ErrorKind::NotFound.with_message(format!("the page has no file {name:.200}"))
    })?;
    Ok(build_response(name, PAGE_POLICY, *text))
}

/// Serves the environment's plotly.js, whose version matches the figures that its plotly produces.
pub(super) async fn serve_plotly(
    State(manager): State<Manager>,
    _: Authenticated,
) -> ApiResult<Response> {
    let packages = manager.site_packages();
    let script = tokio::fs::read(packages.join("plotly/package_data/plotly.min.js"))
        .await
        .map_err(|error| {
            ErrorKind::NotFound.with_message(format!("the environment has no plotly.js: {error}"))
        })?;
    // The page passes the script to frames. Served as `text/plain`, it cannot run in the page
    // itself.
    Ok(build_response("plotly.txt", PAGE_POLICY, script))
}

fn build_response(name: &str, policy: &'static str, body: impl IntoResponse) -> Response {
    let content_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, policy),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}
