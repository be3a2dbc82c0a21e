//! The server's metrics, in the OpenMetrics text format.

use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use cellblock_kernel::execution::Report;
use cellblock_model::AuditEvent;

type Labels<const N: usize> = [(&'static str, String); N];
type Durations = Family<Labels<1>, Histogram, fn() -> Histogram>;

/// Buckets from 0.5 ms to 131 s.
pub fn new_duration_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.0005, 4.0, 10))
}

pub(crate) struct Metrics {
    registry: Mutex<Registry>,
    sessions: Family<Labels<1>, Gauge>,
    pool: Gauge,
    memory: Gauge,
    events: Family<Labels<1>, Counter>,
    executions: Family<Labels<2>, Counter>,
    starts: Durations,
    cells: Durations,
}

/// The values that are sampled for each export.
pub(crate) struct Gauges {
    pub(crate) busy_count: usize,
    pub(crate) idle_count: usize,
    pub(crate) hibernated_count: usize,
    pub(crate) pooled_count: usize,
    pub(crate) memory_bytes: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        let durations = || Durations::new_with_constructor(new_duration_histogram);
        let mut metrics = Self {
            registry: Mutex::new(Registry::with_prefix("cellblock")),
            sessions: Family::default(),
            pool: Gauge::default(),
            memory: Gauge::default(),
            events: Family::default(),
            executions: Family::default(),
            starts: durations(),
            cells: durations(),
        };
        macro_rules! register {
            ($($field:ident $name:literal $help:literal)*) => {
                $(metrics.registry.get_mut().register($name, $help, metrics.$field.clone());)*
            };
        }
        register! {
            sessions "sessions" "Sessions, by status"
            pool "pool_sessions" "Warm sessions in the pool"
            memory "session_memory_bytes" "Memory in use by all sessions"
            events "events" "Entries in the audit log, by event"
            executions "executions" "Finished cells, by status and by the outcome for the variables"
            starts "session_start_seconds" "Time to start a session, by source"
            cells "execution_seconds" "Duration of cells, by status"
        }
        metrics
    }
}

impl Metrics {
    pub(crate) fn count_event(&self, event: AuditEvent) {
        self.events
            .get_or_create(&[("event", event.as_str().into())])
            .inc();
    }

    pub(crate) fn count_start(&self, was_pooled: bool, elapsed: Duration) {
        let source = if was_pooled { "pool" } else { "new" };
        self.starts
            .get_or_create(&[("source", source.into())])
            .observe(elapsed.as_secs_f64());
    }

    pub(crate) fn count_execution(&self, report: &Report) {
        let status = ("status", report.status.to_string());
        self.executions
            .get_or_create(&[status.clone(), ("variables", report.variables.to_string())])
            .inc();
        self.cells
            .get_or_create(&[status])
            .observe(report.duration_ms / 1000.0);
    }

    pub(crate) fn register(&self, name: &str, help: &str, metric: impl Metric) {
        self.registry.lock().register(name, help, metric);
    }

    pub(crate) fn export(&self, gauges: Gauges) -> String {
        for (status, count) in [
            ("busy", gauges.busy_count),
            ("idle", gauges.idle_count),
            ("hibernated", gauges.hibernated_count),
        ] {
            self.sessions
                .get_or_create(&[("status", status.into())])
                .set(count as i64);
        }
        self.pool.set(gauges.pooled_count as i64);
        self.memory.set(gauges.memory_bytes as i64);
        let mut text = String::new();
        encode(&mut text, &self.registry.lock()).expect("writing to a String cannot fail");
        text
    }
}
