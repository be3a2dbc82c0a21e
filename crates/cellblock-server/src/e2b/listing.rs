//! Sandbox lists, details and metrics.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use axum::routing::get;
use cellblock_manager::{MEBIBYTE, Metadata};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{ApiKey, SelectedSandbox};
use super::error::{E2bError, E2bParts, E2bResult};
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{Order, Paginator, QueryString, Routes, RoutingKey};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;
/// The interval over which CPU usage is measured.
const CPU_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::PathId)
        .merge(Routes::keyed_by(RoutingKey::Token).route("/v2/sandboxes", get(list_sandboxes)))
        .route(
            "/sandboxes/{id}",
            get(async |SelectedSandbox(sandbox): SelectedSandbox| Json(sandbox.describe())),
        )
        .route("/sandboxes/{id}/metrics", get(get_metrics))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    limit: Option<usize>,
    next_token: Option<String>,
    order: Option<Order>,
}

impl Paging {
    /// Responds with one page of `items`. Each item has a cursor that sorts by creation time.
    pub(super) async fn respond<T>(
        &self,
        paginator: Paginator,
        items: impl Iterator<Item = (String, T)>,
        describe: impl Fn(&T) -> Value,
    ) -> E2bResult<Response> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_SIZE);
        if !(1..=MAX_PAGE_SIZE).contains(&limit) {
            return Err(E2bError::invalid(format!(
                "limit is {limit}; it must be from 1 to {MAX_PAGE_SIZE}"
            )));
        }
        let order = self.order.unwrap_or(Order::NewestFirst);
        let compare = |first: &String, second: &String| match order {
            Order::OldestFirst => first.cmp(second),
            Order::NewestFirst => second.cmp(first),
        };
        let is_after_cursor = |cursor: &String| {
            self.next_token
                .as_ref()
                .is_none_or(|last| compare(last, cursor).is_lt())
        };
        let mut items: Vec<_> = items
            .filter(|(cursor, _)| is_after_cursor(cursor))
            .collect();
        items.sort_by(|first, second| compare(&first.0, &second.0));
        let local_items: Vec<_> = items
            .into_iter()
            .take(limit + 1)
            .map(|(cursor, item)| (cursor, describe(&item)))
            .collect();
        let build_response =
            |page, next: Option<String>| (next.map(|next| [("x-next-token", next)]), Json(page));
        Ok(paginator
            .respond_with_page(local_items, (order, limit), build_response)
            .await)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between.
    state: Option<String>,
    started_after: Option<Timestamp>,
    template: Option<String>,
}

async fn list_sandboxes(
    State(e2b): State<E2bState>,
    ApiKey(caller): ApiKey,
    E2bParts(QueryString(filter)): E2bParts<QueryString<Filter>>,
    E2bParts(QueryString(paging)): E2bParts<QueryString<Paging>>,
    paginator: Paginator,
) -> E2bResult<Response> {
    let labels = parse_metadata_filter(filter.metadata.as_deref().unwrap_or_default());
    let matches_filter = |sandbox: &Sandbox| {
        let state = if sandbox.is_paused() {
            "paused"
        } else {
            "running"
        };
        filter
            .state
            .as_ref()
            .is_none_or(|states| states.split(',').any(|requested| requested == state))
            && filter
                .template
                .as_ref()
                .is_none_or(|name| *name == sandbox.options.template)
            && filter
                .started_after
                .is_none_or(|time| sandbox.session.get_info().created_at >= time)
    };
    let sandboxes = Sandbox::list(&e2b.manager, &caller, &labels).filter(matches_filter);
    paging
        .respond(
            paginator,
            sandboxes.map(|sandbox| (sandbox.session.cursor(), sandbox)),
            Sandbox::describe,
        )
        .await
}

/// The filter is a nested query string, whose keys and values the SDK percent-encodes twice.
fn parse_metadata_filter(filter: &str) -> Metadata {
    let unescape = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let decode = |text: &str| unescape(&unescape(text));
    let pairs = filter.split('&').filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .map(|(key, value)| (decode(key), decode(value).into()))
        .collect()
}

#[derive(Deserialize)]
struct TimeRange {
    start: Option<i64>,
    end: Option<i64>,
}

/// Returns a single current sample. No history is stored.
async fn get_metrics(
    SelectedSandbox(sandbox): SelectedSandbox,
    E2bParts(QueryString(range)): E2bParts<QueryString<TimeRange>>,
) -> E2bResult<Json<Vec<Value>>> {
    let now = Timestamp::now();
    // Allow one second: the SDK rounds an `end` of "now" down, and the request takes time to
    // arrive.
    let is_in_range = range.start.is_none_or(|start| start <= now.as_second())
        && range.end.is_none_or(|end| end >= now.as_second() - 1);
    if !is_in_range || sandbox.is_paused() {
        return Ok(Json(Vec::new()));
    }
    let session = sandbox.session;
    let usage = || {
        session
            .get_info()
            .usage
            .map_or((0.0, 0.0), |usage| (usage.cpu_s, usage.memory_mb))
    };
    let ((cpu_before, _), started) = (usage(), Instant::now());
    tokio::time::sleep(CPU_SAMPLE_INTERVAL).await;
    let ((cpu_after, memory_mb), limits) = (usage(), session.settings().limits);
    let cpu_fraction = (cpu_after - cpu_before) / started.elapsed().as_secs_f64() / limits.cpus;
    Ok(Json(vec![json!({
        "timestamp": now,
        "timestampUnix": now.as_second(),
        "cpuCount": limits.cpus.ceil() as u64,
        "cpuUsedPct": (cpu_fraction * 100.0).clamp(0.0, 100.0),
        "memUsed": (memory_mb * MEBIBYTE as f64) as u64,
        "memTotal": limits.memory_mb * MEBIBYTE,
        "memCache": 0,
        "diskUsed": session.measure_disk_usage().await?,
        "diskTotal": limits.disk_mb * MEBIBYTE,
    })]))
}
