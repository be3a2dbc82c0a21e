//! A command's status, as the API reports it. The doc comments are part of the OpenAPI document.

use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CommandStatus {
    Running,
    Ok,
    /// It exited with a code other than 0.
    Error,
    Timeout,
    OutOfMemory,
    /// A signal ended it, or the disk limit, or the end of the session's processes.
    Killed,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[schema(as = Command)]
pub struct CommandReport {
    pub id: String,
    /// As the session's processes see it.
    pub pid: u32,
    pub argv: Vec<String>,
    pub cwd: String,
    pub terminal: bool,
    pub status: CommandStatus,
    /// After a signal, 128 plus its number, as in a shell.
    pub exit_code: Option<i32>,
    /// Why it ended, unless it exited by itself.
    pub reason: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Timestamp,
    pub duration_ms: f64,
    /// Without ANSI sequences, and capped like a cell's. Absent from a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncated: Option<bool>,
}

#[derive(Clone)]
pub(crate) struct Termination {
    pub(crate) status: CommandStatus,
    pub(crate) exit_code: i32,
    pub(crate) reason: Option<String>,
    pub(crate) duration: std::time::Duration,
}
