//! Encodes a cell's events as the JSON lines of E2B's code interpreter.

use std::collections::BTreeMap;
use std::time::Duration;

use cellblock_manager::output::{Bundle, Entry, Event};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::http::to_json_line;

/// Prints are coalesced, because the SDK stores each line as a list item and programs expect one
/// `print` in one item.
const COALESCE_INTERVAL: Duration = Duration::from_millis(100);
const COALESCE_BYTES: usize = 1 << 20;
/// The display in which the kernel's adapter sends an exception message that exceeds the usual
/// limit.
const FULL_ERROR_MIME_TYPE: &str = "application/vnd.cellblock.e2b.error";
const FORMATS: [(&str, &str); 11] = [
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("application/vnd.cellblock.e2b.data+json", "data"),
    ("application/vnd.cellblock.e2b.chart+json", "chart"),
];

#[derive(Default)]
pub(super) struct OutputEncoder {
    buffer: String,
    stdout: String,
    stderr: String,
    /// When the coalesced prints must be sent.
    flush_deadline: Option<Instant>,
    full_error: Option<String>,
}

#[derive(Serialize)]
struct ResultLine<'a> {
    r#type: &'static str,
    is_main_result: bool,
    text: Option<&'a str>,
    #[serde(flatten)]
    formats: BTreeMap<&'static str, &'a RawValue>,
    extra: BTreeMap<&'a str, &'a RawValue>,
}

impl OutputEncoder {
    pub(super) fn flush_deadline(&self) -> Option<Instant> {
        self.flush_deadline
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.buffer.is_empty() || self.stdout.len() + self.stderr.len() >= COALESCE_BYTES
    }

    pub(super) fn take(&mut self) -> String {
        self.flush_prints();
        std::mem::take(&mut self.buffer)
    }

    pub(super) fn add_entry(&mut self, entry: &Entry) {
        let event = match entry {
            Entry::Event { event, .. } => event,
            Entry::Gap { missed } => return self.push_warning(&format_gap_message(*missed)),
        };
        match &**event {
            Event::Started {
                execution_count, ..
            } => self
                .push(&json!({"type": "number_of_executions", "execution_count": execution_count})),
            Event::Stdout { text } => self.schedule_flush().stdout += text,
            Event::Stderr { text } => self.schedule_flush().stderr += text,
            Event::Display { data, .. } if data.get(FULL_ERROR_MIME_TYPE).is_some() => {
                self.full_error = data.text(FULL_ERROR_MIME_TYPE);
            }
            Event::Display {
                data,
                is_main_result,
                ..
            } => self.push_result(data, *is_main_result),
            // The SDK cannot update or clear output. The error is sent when the cell ends.
            Event::Update { .. } | Event::Clear { .. } | Event::Error(_) => {}
        }
    }

    /// Reports on stderr a notice that E2B's protocol cannot represent.
    pub(super) fn push_warning(&mut self, message: &str) {
        self.schedule_flush().stderr += &format!("[Cellblock] {message}\n");
    }

    pub(super) fn push_error(&mut self, name: &str, value: &str, traceback: &str) {
        let full_error = self.full_error.take();
        let value = full_error.as_deref().unwrap_or(value);
        self.push(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}));
    }

    fn push_result(&mut self, data: &Bundle, is_main_result: bool) {
        let text = data.text("text/plain");
        let mut line = ResultLine {
            r#type: "result",
            is_main_result,
            text: text.as_deref().map(strip_quotes),
            formats: BTreeMap::new(),
            extra: BTreeMap::new(),
        };
        for (mime_type, value) in data
            .iter()
            .filter(|(mime_type, _)| *mime_type != "text/plain")
        {
            match FORMATS
                .iter()
                .find(|(candidate, _)| *candidate == mime_type)
            {
                Some((_, field)) => line.formats.insert(field, value),
                None => line.extra.insert(mime_type, value),
            };
        }
        self.push(&line);
    }

    fn schedule_flush(&mut self) -> &mut Self {
        self.flush_deadline
            .get_or_insert_with(|| Instant::now() + COALESCE_INTERVAL);
        self
    }

    fn push(&mut self, line: &impl Serialize) {
        self.flush_prints();
        append_line(&mut self.buffer, line);
    }

    fn flush_prints(&mut self) {
        self.flush_deadline = None;
        for (name, text) in [("stdout", &mut self.stdout), ("stderr", &mut self.stderr)] {
            if !text.is_empty() {
                let (text, timestamp) = (
                    std::mem::take(text),
                    Timestamp::now().as_nanosecond() as i64,
                );
                append_line(
                    &mut self.buffer,
                    &json!({"type": name, "text": text, "timestamp": timestamp}),
                );
            }
        }
    }
}

pub(super) fn format_gap_message(missed: u64) -> String {
    format!("{missed} output events were dropped because the client read too slowly.")
}

fn append_line(buffer: &mut String, line: &impl Serialize) {
    buffer.push_str(&to_json_line(line));
    buffer.push('\n');
}

/// E2B returns a string's `repr` without its quotes.
fn strip_quotes(text: &str) -> &str {
    let strip = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    strip('\'').or_else(|| strip('"')).unwrap_or(text)
}
