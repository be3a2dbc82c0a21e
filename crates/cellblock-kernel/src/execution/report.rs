//! The result of an execution, and its three output formats.

use std::fmt;

use cellblock_model::ids::generate_id;
use cellblock_model::notice::Notice;
use cellblock_model::redaction::Redactor;
use cellblock_model::status::{Status, Variables};
use cellblock_workspace::FileChange;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::MAIN_KERNEL;
use crate::output::{CellError, Collector, Format, Outputs, ResultEntry};

/// The limits of the `text` format.
const MAX_TEXT_CHARACTERS: usize = 20_000;
const MAX_FILES_IN_TEXT: usize = 20;

/// The hashes of an idempotency key and of the code that it was first used for. Stored on disk.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct IdempotencyRecord {
    key: Uuid,
    code: Uuid,
}

impl IdempotencyRecord {
    fn new(key: &str, kernel_id: &str, code: &str) -> Self {
        let hash = |text: &str| Uuid::from_slice(&Sha256::digest(text)[..16]).expect("16 bytes");
        Self {
            key: hash(key),
            code: match kernel_id {
                MAIN_KERNEL => hash(code),
                _ => hash(&format!("{kernel_id}\0{code}")),
            },
        }
    }

    pub(super) fn has_same_key(self, other: Self) -> bool {
        self.key == other.key
    }
}

/// Stored as a line of the session's journal, so its fields are part of the on-disk format.
#[derive(Clone, Deserialize, Serialize)]
pub struct Report {
    pub id: String,
    pub kernel_id: String,
    pub code: String,
    pub metadata: Map<String, Value>,
    pub execution_count: Option<u32>,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub duration_ms: f64,
    pub status: Status,
    pub variables: Variables,
    pub outputs: Outputs,
    pub files: Vec<FileChange>,
    /// Excludes the truncation notices, which are in `outputs`.
    pub notices: Vec<Notice>,
    #[serde(rename = "claim")]
    pub(super) idempotency: Option<IdempotencyRecord>,
    #[serde(skip)]
    pub(super) unredacted_files: Option<Vec<FileChange>>,
}

/// The result of a cell. Which of the output fields it has depends on `format`.
#[derive(Serialize, ToSchema)]
#[schema(as = Execution)]
pub struct ExecutionView {
    pub id: String,
    pub kernel_id: String,
    pub execution_count: Option<u32>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    pub duration_ms: f64,
    pub status: Status,
    pub variables: Variables,
    /// Given when an execution is fetched, not to the caller who has just sent it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr: Option<String>,
    pub error: Option<CellError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub results: Option<Vec<ResultEntry>>,
    /// Outputs as nbformat has them, in the `notebook` format.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    pub outputs: Option<Box<RawValue>>,
    /// Everything that a model should read, in the `text` format.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    pub files: Vec<FileChange>,
    pub truncated: bool,
    pub notices: Vec<Notice>,
    #[schema(value_type = Object)]
    pub metadata: Map<String, Value>,
}

impl Report {
    /// The report of a cell that has just been submitted, with `code` and `metadata` redacted.
    pub fn new_queued(
        kernel_id: &str,
        code: &str,
        metadata: &Map<String, Value>,
        idempotency_key: Option<&str>,
        redactor: Option<&Redactor>,
    ) -> Self {
        let mut report = Self {
            id: generate_id(),
            kernel_id: kernel_id.into(),
            code: code.into(),
            metadata: metadata.clone(),
            execution_count: None,
            created_at: Timestamp::now(),
            started_at: None,
            duration_ms: 0.0,
            status: Status::Queued,
            variables: Variables::Kept,
            outputs: Outputs::default(),
            files: Vec::new(),
            notices: Vec::new(),
            idempotency: idempotency_key.map(|key| IdempotencyRecord::new(key, kernel_id, code)),
            unredacted_files: None,
        };
        if let Some(redactor) = redactor {
            redactor.redact_text(&mut report.code);
            let json = to_raw_value(metadata).expect("metadata is JSON");
            if let Some(json) = redactor.redact_json(&json, 0) {
                report.metadata = serde_json::from_str(json.get()).expect("it is still an object");
            }
        }
        report
    }

    /// `files` with the paths by which they can be opened, unless the report was read from disk.
    pub fn get_unredacted_files(&self) -> &[FileChange] {
        self.unredacted_files.as_ref().unwrap_or(&self.files)
    }

    /// The report that remains in the journal if the server crashes before it stores the result.
    pub(super) fn to_crash_placeholder(&self) -> Self {
        let message = "The server stopped without warning before it had stored this cell's result. The cell may have run, in part or in full.";
        let mut collector = Collector::new(0);
        collector.set_error(CellError::new("ServerStopped", message.into()));
        Self {
            status: Status::Crashed,
            variables: Variables::Lost,
            outputs: collector.finish(),
            ..self.clone()
        }
    }

    pub(super) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a report is JSON")
    }

    pub fn view(&self, format: Format, with_code: bool) -> ExecutionView {
        let outputs = &self.outputs;
        let is_summary = matches!(format, Format::Summary);
        let is_text = matches!(format, Format::Text);
        let mut error = outputs.error().cloned();
        if let Some(error) = error.as_mut().filter(|_| is_text) {
            // `text` has a short traceback, and the full one would only cost a model tokens.
            error.traceback.clear();
        }
        ExecutionView {
            id: self.id.clone(),
            kernel_id: self.kernel_id.clone(),
            execution_count: self.execution_count,
            started_at: self.started_at,
            duration_ms: self.duration_ms,
            status: self.status,
            variables: self.variables,
            code: with_code.then(|| self.code.clone()),
            stdout: is_summary.then(|| outputs.stdout()),
            stderr: is_summary.then(|| outputs.stderr()),
            results: is_summary.then(|| outputs.results()),
            outputs: matches!(format, Format::Notebook)
                .then(|| to_raw_value(&outputs.notebook()).expect("outputs are JSON")),
            text: is_text.then(|| self.text(MAX_TEXT_CHARACTERS)),
            files: self.files.clone(),
            truncated: outputs.truncated(),
            notices: [self.notices.clone(), outputs.notices()].concat(),
            metadata: self.metadata.clone(),
            error,
        }
    }

    /// The output within `max_characters` characters, then the files that changed and the notices.
    pub fn text(&self, max_characters: usize) -> String {
        let mut lines = vec![self.outputs.text(max_characters).trim_end().to_owned()];
        if !self.files.is_empty() {
            let describe = |file: &FileChange| {
                let change = fmt::from_fn(|formatter| file.change.serialize(formatter));
                format!("{} ({change})", file.path)
            };
            let mut files: Vec<_> = self
                .files
                .iter()
                .take(MAX_FILES_IN_TEXT)
                .map(describe)
                .collect();
            if self.files.len() > MAX_FILES_IN_TEXT {
                files.push(format!("and {} more", self.files.len() - MAX_FILES_IN_TEXT));
            }
            lines.push(format!("[files] {}", files.join(", ")));
        }
        lines.extend(
            self.notices
                .iter()
                .map(|notice| format!("[{}] {}", notice.code, notice.message)),
        );
        lines.retain(|line| !line.is_empty());
        lines.join("\n")
    }
}
