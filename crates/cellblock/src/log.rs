//! Logging and error messages, on standard error.

use std::io::{IsTerminal, Stderr};

use serde::Deserialize;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::SubscriberBuilder;
use tracing_subscriber::fmt::format::{self, DefaultFields};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LogConfig {
    format: Format,
    /// Whether to log each request. By default, true only with the JSON format.
    requests: Option<bool>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Text,
    Json,
}

impl LogConfig {
    /// Whether output goes to a log collector or systemd's journal instead of a terminal.
    pub(crate) fn is_collected(&self) -> bool {
        self.format == Format::Json || std::env::var_os("JOURNAL_STREAM").is_some()
    }

    pub(crate) fn start(&self) {
        let is_json = self.format == Format::Json;
        let requests = if self.requests.unwrap_or(is_json) {
            "info"
        } else {
            "off"
        };
        let log = create_subscriber(&format!("warn,cellblock=info,requests={requests}"));
        if is_json {
            log.json().flatten_event(true).with_span_list(false).init();
        } else {
            log.init();
        }
    }
}

/// Installs the warnings-only subscriber that every command except `serve` uses.
pub(crate) fn show_warnings() {
    // Admission warns if the host's limits allow fewer than 1,000 sessions, which matters only to a
    // server.
    create_subscriber("warn,cellblock_manager::admission=error").init();
}

/// Prints `error` with its causes, and its hint if it has one.
pub(crate) fn print_error(error: &anyhow::Error) {
    eprintln!("error: {error:#}");
    if let Some(hint) = error
        .downcast_ref::<cellblock_manager::Error>()
        .and_then(|error| error.hint.as_ref())
    {
        eprintln!("hint: {hint}");
    }
}

fn create_subscriber(
    default_filter: &str,
) -> SubscriberBuilder<DefaultFields, format::Format, EnvFilter, fn() -> Stderr> {
    let filter = EnvFilter::try_from_env("CELLBLOCK_LOG");
    tracing_subscriber::fmt()
        .with_env_filter(filter.unwrap_or_else(|_| EnvFilter::new(default_filter)))
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
}
