//! Derives a cell's [`Ending`] from the kernel's reply, from its exit, or from why it was stopped.

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Status;
use cellblock_wire::Message;
use serde::Deserialize;
use serde_json::Value;

use super::lifecycle::TerminatedKernel;
use super::monitor::StopCause;
use crate::execution::{Ending, Execution, StopRequest};
use crate::host::KernelSettings;
use crate::output::{CellError, Output, StreamName};

/// The fields of an `execute_reply` that the server reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ReplyContent {
    status: ReplyStatus,
    ename: String,
    evalue: String,
    payload: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReplyStatus {
    Ok,
    #[default]
    #[serde(other)]
    Failed,
}

#[derive(Deserialize)]
struct ReplyMetadata {
    /// Imported packages of which the cell installed another version.
    replaced: Vec<String>,
}

/// Also adds the reply's pager text and restart notice to `execution`.
pub(super) fn from_reply(reply: Option<&Message>, execution: &Execution) -> Ending {
    let content: ReplyContent = reply
        .and_then(|reply| reply.parse().ok())
        .unwrap_or_default();
    // The result of `df?` is a payload for the frontend's pager.
    let pages = content
        .payload
        .iter()
        .filter_map(|payload| payload["data"]["text/plain"].as_str());
    for page in pages {
        execution.push_output(Output::Stream {
            name: StreamName::Stdout,
            text: format!("{page}\n"),
        });
    }
    let metadata = reply.and_then(|reply| serde_json::from_str(reply.metadata.get()).ok());
    if let Some(ReplyMetadata { replaced }) = metadata {
        let message = format!(
            "Restart the session to use the new version of {:.1000}: the old one is already imported.",
            replaced.join(", ")
        );
        execution.add_notice(Notice::new(NoticeCode::RestartRequired, message));
    }
    match (content.status, execution.get_error()) {
        (ReplyStatus::Ok, None) => Ending::default(),
        (_, Some(_)) => Ending {
            status: Status::Error,
            ..Ending::default()
        },
        (ReplyStatus::Failed, None) => {
            let name = if content.ename.is_empty() {
                "Error"
            } else {
                &content.ename
            };
            Ending::failure(Status::Error, name, content.evalue)
        }
    }
}

/// The traceback of `kernel_error`, which shows where the cell was interrupted, is prepended.
pub(super) fn from_stop_cause(cause: StopCause, kernel_error: Option<CellError>) -> Ending {
    let (status, name, message) = match cause {
        StopCause::Timeout(timeout) => {
            let seconds = timeout.as_nanos() as f64 / 1e9;
            let message = format!("The cell ran for more than its timeout of {seconds} s.");
            (Status::Timeout, "TimeoutError", message)
        }
        StopCause::Requested(StopRequest::Interrupt) => (
            Status::Interrupted,
            "KeyboardInterrupt",
            "The cell was interrupted.".into(),
        ),
        StopCause::Requested(StopRequest::Abort(reason)) => (
            Status::Interrupted,
            "Cancelled",
            format!("The cell was ended: {reason}."),
        ),
        StopCause::QuotaViolation(violation) => (Status::Error, "DiskQuotaExceeded", violation),
    };
    let mut ending = Ending::failure(status, name, message);
    if let Some((error, kernel_error)) = ending.error.as_mut().zip(kernel_error) {
        error.prepend_traceback(kernel_error);
    }
    ending
}

/// For a kernel that exited although the server had not stopped it.
pub(super) fn from_crash(kernel: &TerminatedKernel, settings: &KernelSettings) -> Ending {
    let (status, name) = match kernel.was_killed_for_memory() {
        true => (Status::OutOfMemory, "OutOfMemory"),
        false => (Status::Crashed, "KernelCrashed"),
    };
    let mut ending = Ending::failure(status, name, describe_crash(kernel, settings));
    if let Some(error) = &mut ending.error {
        error
            .traceback
            .splice(..0, extract_python_stack(&kernel.exit.crash_report));
    }
    ending
}

pub(super) fn describe_crash(kernel: &TerminatedKernel, settings: &KernelSettings) -> String {
    if kernel.was_killed_for_memory() {
        format!(
            "The session ran out of memory: limits.memory_mb is {}.",
            settings.memory_mb
        )
    } else if let Some(violation) = &kernel.exit.protocol_violation {
        format!("The kernel broke the protocol and was ended: {violation}.")
    } else {
        format!("The kernel ended with {}.", kernel.exit.status)
    }
}

/// The lines of `faulthandler`'s report, from the innermost frame to that of the cell.
fn extract_python_stack(crash_report: &str) -> impl Iterator<Item = String> {
    let start = crash_report
        .find("Fatal Python error")
        .unwrap_or(crash_report.len());
    let is_internal =
        |line: &str| line.ends_with(" in run_code") || line.starts_with("Extension modules");
    crash_report[start..]
        .lines()
        .take_while(move |line| !is_internal(line))
        .filter(|line| !line.is_empty())
        .map(str::to_owned)
}
