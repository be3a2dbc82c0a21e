//! A cell that has been validated and is waiting to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cellblock_model::status::Status;
use cellblock_wire::{Channel, Message};
use serde::Deserialize;
use serde_json::value::to_raw_value;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::connection::{FrontendSubscribers, build_server_message};
use crate::execution::{Ending, Execution, Report};
use crate::frontend::{ExecuteRequest, send_reply};

/// An opaque value that is dropped when its request has finished.
pub type ActivityGuard = Box<dyn Send + Sync>;

/// When a cell's changes to variables stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    /// As in Jupyter: even those made before an exception.
    #[default]
    Always,
    OnSuccess,
    Never,
}

impl Keep {
    pub(super) fn keeps_changes(self, status: Status) -> bool {
        self == Self::Always || self == Self::OnSuccess && status == Status::Ok
    }
}

/// Receives one cell's report. It is dropped after the checkpoint that follows the cell.
pub trait CellObserver: Send + Sync {
    /// Called before any waiter receives the report.
    fn record_result(&self, report: &Report);
    /// Called after the waiters have been woken, so that its duration does not delay them.
    fn store_result(&self, report: &Report);
}

pub struct CellJob {
    pub execution: Arc<Execution>,
    pub code: String,
    /// `None` for the session's default.
    pub timeout: Option<Duration>,
    pub keep: Keep,
    /// Environment variables for this cell alone.
    pub env: BTreeMap<String, String>,
    /// A module of `cellblock_kernel` whose `enter_cell(shell)` context is entered for this cell.
    pub adapter: Option<&'static str>,
    /// The `execute_request`, if a Jupyter frontend sent the cell.
    pub frontend_request: Option<Message>,
    pub observer: Box<dyn CellObserver>,
}

impl CellJob {
    pub(super) fn parse_options(&self) -> ExecuteRequest {
        let request = self.frontend_request.as_ref();
        request
            .and_then(|request| request.parse().ok())
            .unwrap_or_default()
    }

    /// The `session` field of the header of the frontend's request.
    pub(super) fn frontend_session(&self) -> Option<&str> {
        Some(&self.frontend_request.as_ref()?.header.session)
    }

    pub(super) fn build_execute_request(&self, execution_count: u32) -> Message {
        let default_content = json!({"code": self.code, "silent": false, "store_history": true, "user_expressions": {}, "allow_stdin": false});
        let mut request = (self.frontend_request.clone())
            .unwrap_or_else(|| build_server_message("execute_request", &default_content));
        let content = request.parse::<Value>().ok().filter(Value::is_object);
        let mut content = content.unwrap_or(default_content);
        // The server owns the queue, so the kernel must not abort later requests.
        content["stop_on_error"] = false.into();
        let mut metadata: Map<_, _> =
            serde_json::from_str(request.metadata.get()).unwrap_or_default();
        let options =
            json!({"execution_count": execution_count, "env": self.env, "adapter": self.adapter});
        metadata.insert("cellblock".into(), options);
        request.content = to_raw_value(&content).expect("a value is JSON");
        request.metadata = to_raw_value(&metadata).expect("a value is JSON");
        request
    }

    /// Finishes the execution without running it.
    pub(super) fn cancel(self, subscribers: &FrontendSubscribers, reason: &str) {
        if let Some(request) = &self.frontend_request {
            send_reply(
                subscribers,
                Channel::Shell,
                &request.header,
                json!({"status": "aborted"}),
            );
        }
        let message = format!("The cell did not run: {reason}.");
        let ending = Ending::failure(Status::Interrupted, "Cancelled", message);
        self.publish_report(self.execution.finish(ending));
    }

    pub(super) fn publish_report(&self, report: Arc<Report>) {
        self.observer.record_result(&report);
        self.execution.publish_report(report.clone());
        self.observer.store_result(&report);
    }
}
