//! Assigns each request an id, logs it and records its metrics.

use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use cellblock_manager::{Manager, new_duration_histogram};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use tracing::Instrument;
use uuid::Uuid;

use super::get_header;

const REQUEST_ID_HEADER: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 128;

type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Clone)]
pub(crate) struct HttpMetrics {
    requests: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram, fn() -> Histogram>,
}

impl HttpMetrics {
    pub(crate) fn register(manager: &Manager) -> Self {
        let metrics = Self {
            requests: Family::default(),
            durations: Family::new_with_constructor(new_duration_histogram),
        };
        manager.register_metric(
            "requests",
            "HTTP requests, by route and status",
            metrics.requests.clone(),
        );
        manager.register_metric(
            "request_seconds",
            "Time until the response headers are sent, by route",
            metrics.durations.clone(),
        );
        metrics
    }

    fn count_request(&self, route: &str, status: u16, elapsed: Duration) {
        self.requests
            .get_or_create(&[("route", route.into()), ("status", status.to_string())])
            .inc();
        self.durations
            .get_or_create(&[("route", route.into())])
            .observe(elapsed.as_secs_f64());
    }
}

/// Reuses a valid `X-Request-Id` from the client, so that a request can be traced across proxies
/// and nodes.
pub(crate) async fn observe_request(
    State(metrics): State<HttpMetrics>,
    mut request: Request,
    next: Next,
) -> Response {
    let is_valid_id = |id: &&str| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_graphic())
    };
    let id = get_header(request.headers(), REQUEST_ID_HEADER)
        .filter(is_valid_id)
        .map_or_else(|| Uuid::new_v4().simple().to_string(), str::to_owned);
    let id_header = HeaderValue::from_str(&id).expect("the id is printable ASCII");
    request
        .headers_mut()
        .insert(REQUEST_ID_HEADER, id_header.clone());
    let (method, route) = (
        request.method().clone(),
        request.extensions().get::<MatchedPath>().cloned(),
    );
    // Log the route's pattern. The actual path and query may contain a token or a file name.
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let (span, started) = (tracing::warn_span!("request", id), Instant::now());
    let mut response = next.run(request).instrument(span.clone()).await;
    let (status, elapsed) = (response.status().as_u16(), started.elapsed());
    metrics.count_request(route, status, elapsed);
    let duration_ms = elapsed.as_micros() as f64 / 1000.0;
    span.in_scope(
        || tracing::info!(target: "requests", %method, route, status, duration_ms, "answered"),
    );
    response.headers_mut().insert(REQUEST_ID_HEADER, id_header);
    response
}
