//! Runs cells under a shared timeout, prints their output and saves their charts.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use cellblock_manager::output::{Bundle, CellError, Entry, Event, StreamName};
use cellblock_manager::{Cell, KernelHandle, Report, Seconds, Status};

use super::console::Console;
use super::output_directory::OutputDirectory;
use crate::stop::Stop;

const MIN_TIMEOUT: Duration = Duration::from_millis(1);

/// The display formats saved as files, in order of preference: `(mime_type, extension, is_base64)`.
const CHART_FORMATS: [(&str, &str, bool); 6] = [
    ("image/png", "png", true),
    ("image/jpeg", "jpg", true),
    ("image/gif", "gif", true),
    ("image/svg+xml", "svg", false),
    ("application/pdf", "pdf", true),
    ("application/vnd.plotly.v1+json", "plotly.json", false),
];

#[derive(Clone, Copy)]
pub(super) enum CellOutcome {
    Finished,
    /// The cell raised an exception, and the kernel is still usable.
    Raised,
    Exited(u8),
}

impl CellOutcome {
    pub(super) fn exit_code(self) -> u8 {
        match self {
            Self::Finished => 0,
            Self::Raised => 1,
            Self::Exited(code) => code,
        }
    }
}

pub(super) struct Runner<'a> {
    console: &'a Console,
    output: OutputDirectory,
    timeout: Seconds,
    elapsed: Duration,
    stop: &'a Stop,
    chart_count: usize,
    is_complete: bool,
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        console: &'a Console,
        output: OutputDirectory,
        timeout: Seconds,
        stop: &'a Stop,
    ) -> Self {
        Self {
            console,
            output,
            timeout,
            elapsed: Duration::ZERO,
            stop,
            chart_count: 0,
            is_complete: true,
        }
    }

    /// False if some output or file was lost.
    pub(super) fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub(super) async fn run(
        &mut self,
        kernel: &KernelHandle,
        code: String,
    ) -> anyhow::Result<(Arc<Report>, CellOutcome)> {
        let remaining = self.timeout.duration().saturating_sub(self.elapsed);
        let mut cell = Cell::new(code);
        cell.timeout_s = remaining.max(MIN_TIMEOUT).as_secs_f64().try_into().ok();
        let execution = kernel.execute(cell).await?;

        let (mut events, stop) = (execution.follow(None), self.stop);
        let interrupting = async {
            stop.wait_for_request().await;
            // This fails only if the session is gone, and then the cell has ended too.
            let _ = kernel.session().cancel(execution.id()).await;
            std::future::pending().await
        };
        let printing = async {
            while let Some(entry) = events.next().await {
                self.handle_event(entry).await;
            }
        };
        tokio::select! {
            () = printing => {}
            () = interrupting => {}
        }

        let report = execution.wait().await;
        self.elapsed += Duration::from_secs_f64(report.duration_ms / 1000.0);
        let outcome = self.report_outcome(&report).await;
        Ok((report, outcome))
    }

    async fn handle_event(&mut self, entry: Entry<Event>) {
        let event = match entry {
            Entry::Event { event, .. } => event,
            Entry::Gap { missed } => {
                let loss =
                    format!("{missed} output events were dropped because the reader was too slow");
                return self.report_loss(loss).await;
            }
        };
        match &*event {
            Event::Stdout { text } => self.console.write(StreamName::Stdout, text).await,
            Event::Stderr { text } => self.console.write(StreamName::Stderr, text).await,
            Event::Display { data, .. } | Event::Update { data, .. } => {
                self.handle_display(data).await
            }
            Event::Started { .. } | Event::Clear { .. } | Event::Error(_) => {}
        }
    }

    async fn handle_display(&mut self, data: &Bundle) {
        let chart = CHART_FORMATS
            .iter()
            .find_map(|&(mime_type, extension, is_base64)| {
                let raw = data.get(mime_type)?;
                let text = data.text(mime_type).unwrap_or_else(|| raw.get().into());
                match is_base64 {
                    true => Some((extension, BASE64_STANDARD.decode(text).ok()?)),
                    false => Some((extension, text.into_bytes())),
                }
            });
        if let Some((extension, bytes)) = chart {
            self.chart_count += 1;
            let name = format!("chart-{}.{extension}", self.chart_count);
            self.save(&name, bytes.as_slice()).await;
        } else if let Some(text) = data.text("text/markdown").or(data.text("text/plain")) {
            self.console.write(StreamName::Stdout, &(text + "\n")).await;
        }
    }

    async fn report_outcome(&self, report: &Report) -> CellOutcome {
        let unknown = CellError::default();
        let error = report.outputs.error().unwrap_or(&unknown);
        let traceback = || error.traceback.join("\n").trim().to_owned();
        let (outcome, message) = match report.status {
            Status::Error if error.name == "SystemExit" => match error.value.parse::<i64>() {
                Ok(code) => (CellOutcome::Exited(code as u8), String::new()),
                Err(_) => (CellOutcome::Exited(1), error.value.clone()),
            },
            Status::Error if error.traceback.is_empty() => (
                CellOutcome::Raised,
                format!("{}: {}", error.name, error.value),
            ),
            Status::Error => (CellOutcome::Raised, traceback()),
            Status::Timeout => {
                let cause = format!("cellblock: timed out after {} s", self.timeout);
                (CellOutcome::Exited(124), cause)
            }
            Status::Interrupted => (CellOutcome::Exited(130), "cellblock: interrupted".into()),
            Status::OutOfMemory => (
                CellOutcome::Exited(137),
                format!("cellblock: {}", error.value),
            ),
            Status::Crashed => match parse_exit_code(error) {
                Some(code) => (CellOutcome::Exited(code), String::new()),
                None => (
                    CellOutcome::Exited(1),
                    format!("cellblock: {}", error.value),
                ),
            },
            _ if self.stop.exit_code().is_some() => (CellOutcome::Exited(130), String::new()),
            Status::Ok | Status::Queued | Status::Running => (CellOutcome::Finished, traceback()),
        };
        if !message.is_empty() {
            let line = message + "\n";
            self.console.write(StreamName::Stderr, &line).await;
        }
        outcome
    }

    pub(super) async fn save(&mut self, path: &str, content: impl Read) {
        match tokio::task::block_in_place(|| self.output.save(path, content)) {
            Ok(host_path) => {
                self.print_message(format!("saved {}", host_path.display()))
                    .await
            }
            Err(error) => {
                self.report_loss(format!("cannot save {path}: {error:#}"))
                    .await
            }
        }
    }

    pub(super) async fn report_loss(&mut self, message: String) {
        self.is_complete = false;
        self.print_message(message).await;
    }

    /// Prints a message to standard error. `line` may contain an untrusted file name, so control
    /// characters are replaced.
    pub(super) async fn print_message(&self, line: String) {
        let line = format!(
            "cellblock: {}\n",
            line.replace(char::is_control, "\u{fffd}")
        );
        self.console.write(StreamName::Stderr, &line).await;
    }
}

/// Extracts the status passed to `os._exit`, which terminates the kernel process.
fn parse_exit_code(error: &CellError) -> Option<u8> {
    let rest = error
        .value
        .strip_prefix("The kernel ended with exit code ")?;
    rest.split('.').next()?.parse().ok()
}
