//! One execution, as the supervisor builds it and as callers observe it.

use std::sync::Arc;

use cellblock_model::notice::Notice;
use cellblock_model::status::{Status, Variables};
use cellblock_workspace::FileChange;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Report;
use crate::output::{
    CellError, Collector, Event, EventLog, Follower, Format, Output, SessionEvents,
};

/// How far a stream's reader may lag before it misses events.
const MAX_EVENT_LOG_BYTES: usize = 16 << 20;

pub struct Execution {
    id: String,
    phase: Mutex<Phase>,
    events: Arc<EventLog<Event>>,
    published_report: watch::Sender<Option<Arc<Report>>>,
    stop_request: watch::Sender<Option<StopRequest>>,
}

enum Phase {
    Unfinished(Box<PartialReport>),
    Finished(Arc<Report>),
}

struct PartialReport {
    /// Lacks its outputs and its [`Ending`].
    report: Report,
    collector: Collector,
    start_time: Option<Instant>,
    session_events: Arc<SessionEvents>,
}

/// A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum StopRequest {
    Interrupt,
    /// The kernel is shutting down for this reason: skip SIGINT and the grace period.
    Abort(&'static str),
}

/// The fields of a report that are known only when the cell ends.
pub(crate) struct Ending {
    pub(crate) status: Status,
    pub(crate) variables: Variables,
    /// Replaces the kernel's own error.
    pub(crate) error: Option<CellError>,
    pub(crate) files: Vec<FileChange>,
    /// Set if the paths in `files` have been redacted.
    pub(crate) unredacted_files: Option<Vec<FileChange>>,
}

impl Execution {
    /// `max_stream_bytes` limits stdout, stderr and each display's `text/plain`.
    pub fn new(
        report: Report,
        max_stream_bytes: usize,
        session_events: Arc<SessionEvents>,
    ) -> Arc<Self> {
        session_events.publish("queued", None, || report.view(Format::Summary, true));
        let id = report.id.clone();
        let partial = PartialReport {
            report,
            collector: Collector::new(max_stream_bytes),
            start_time: None,
            session_events,
        };
        Self::with_phase(id, Phase::Unfinished(Box::new(partial)))
    }

    /// An execution that was read from the journal. It has no events.
    pub(super) fn from_stored(report: Report) -> Arc<Self> {
        let report = Arc::new(report);
        let execution = Self::with_phase(report.id.clone(), Phase::Finished(report.clone()));
        execution.publish_report(report);
        execution
    }

    fn with_phase(id: String, phase: Phase) -> Arc<Self> {
        Arc::new(Self {
            id,
            phase: Mutex::new(phase),
            events: Arc::new(EventLog::new(MAX_EVENT_LOG_BYTES)),
            published_report: watch::Sender::new(None),
            stop_request: watch::Sender::new(None),
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Reads the events after the one with the id `after`. They end when the report is published.
    pub fn follow(&self, after: Option<u64>) -> Follower<Event> {
        self.events.follow(after)
    }

    /// Waits for the final report. Cancel-safe.
    pub async fn wait(&self) -> Arc<Report> {
        let mut receiver = self.published_report.subscribe();
        let report = receiver.wait_for(Option::is_some).await;
        let report = report.ok().and_then(|report| report.clone());
        report.expect("the sender is a field of self")
    }

    /// The final report, or else a copy with the output so far.
    pub fn report(&self) -> Arc<Report> {
        match &*self.phase.lock() {
            Phase::Finished(report) => report.clone(),
            Phase::Unfinished(partial) => Arc::new(Report {
                outputs: partial.collector.snapshot(),
                duration_ms: partial.elapsed_ms(),
                ..partial.report.clone()
            }),
        }
    }

    /// Interrupts the cell, now or when it starts. Does nothing once it has finished.
    pub fn interrupt(&self) {
        self.request_stop(StopRequest::Interrupt);
    }

    pub(super) fn is_finished(&self) -> bool {
        self.published_report.borrow().is_some()
    }

    /// The approximate memory of its events and outputs.
    pub(super) fn estimate_bytes(&self) -> usize {
        self.events.bytes() + self.report().outputs.bytes()
    }

    pub(crate) fn request_stop(&self, stop: StopRequest) {
        self.stop_request.send_if_modified(|current| {
            let overrides = *current < Some(stop);
            if overrides {
                *current = Some(stop);
            }
            overrides
        });
    }

    pub(crate) fn is_stop_requested(&self) -> bool {
        self.stop_request.borrow().is_some()
    }

    pub(crate) fn subscribe_to_stop_requests(&self) -> watch::Receiver<Option<StopRequest>> {
        self.stop_request.subscribe()
    }

    pub(crate) fn start(&self, execution_count: u32) {
        self.with_partial(|partial| {
            partial.start_time = Some(Instant::now());
            partial.report.started_at = Some(Timestamp::now());
            partial.report.status = Status::Running;
            partial.report.execution_count = Some(execution_count);
            let event = Event::Started {
                id: self.id.clone(),
                execution_count: execution_count.into(),
            };
            self.emit_event(partial, event);
        });
    }

    pub(crate) fn push_output(&self, output: Output) {
        self.with_partial(|partial| {
            if let Some(event) = partial.collector.push(output) {
                self.emit_event(partial, event);
            }
        });
    }

    pub(crate) fn add_notice(&self, notice: Notice) {
        self.with_partial(|partial| partial.report.notices.push(notice));
    }

    /// The latest error that the kernel has reported.
    pub(crate) fn get_error(&self) -> Option<CellError> {
        self.with_partial(|partial| partial.collector.error().cloned())?
    }

    /// Builds the final report. Waiters receive it only through [`Self::publish_report`].
    pub(crate) fn finish(&self, ending: Ending) -> Arc<Report> {
        let mut phase = self.phase.lock();
        let partial = match &mut *phase {
            Phase::Unfinished(partial) => partial,
            Phase::Finished(report) => return report.clone(),
        };
        let mut collector = std::mem::replace(&mut partial.collector, Collector::new(0));
        if let Some(error) = ending.error {
            collector.set_error(error);
            if let Some(error) = collector.error() {
                self.emit_event(partial, Event::Error(error.clone()));
            }
        }
        let report = Arc::new(Report {
            status: ending.status,
            variables: ending.variables,
            files: ending.files,
            unredacted_files: ending.unredacted_files,
            outputs: collector.finish(),
            duration_ms: partial.elapsed_ms(),
            ..partial.report.clone()
        });
        partial
            .session_events
            .publish("result", None, || report.view(Format::Summary, true));
        *phase = Phase::Finished(report.clone());
        report
    }

    pub(crate) fn publish_report(&self, report: Arc<Report>) {
        self.published_report.send_replace(Some(report));
        self.events.close();
    }

    /// Returns `None`, without calling `access`, once the execution has finished.
    fn with_partial<T>(&self, access: impl FnOnce(&mut PartialReport) -> T) -> Option<T> {
        match &mut *self.phase.lock() {
            Phase::Unfinished(partial) => Some(access(partial)),
            Phase::Finished(_) => None,
        }
    }

    fn emit_event(&self, partial: &PartialReport, event: Event) {
        partial
            .session_events
            .publish(event.name(), Some(&self.id), || &event);
        self.events.push(event);
    }
}

impl PartialReport {
    fn elapsed_ms(&self) -> f64 {
        self.start_time
            .map_or(0.0, |time| time.elapsed().as_micros() as f64 / 1000.0)
    }
}

impl Ending {
    /// An ending with an error that the server produced.
    pub(crate) fn failure(status: Status, error_name: &str, message: String) -> Self {
        Self {
            status,
            error: Some(CellError::new(error_name, message)),
            ..Self::default()
        }
    }
}

impl Default for Ending {
    fn default() -> Self {
        Self {
            status: Status::Ok,
            variables: Variables::Kept,
            error: None,
            files: Vec::new(),
            unredacted_files: None,
        }
    }
}
