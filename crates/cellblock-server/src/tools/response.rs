//! The result of a tool call.

use cellblock_manager::{Error, ErrorKind};
use serde::Serialize;
use utoipa::ToSchema;

use super::MAX_TEXT_CHARACTERS;
use super::images::Image;

#[derive(Serialize, ToSchema)]
#[schema(as = ToolAnswer)]
pub(crate) struct ToolResponse {
    /// For the model to read.
    pub(crate) text: String,
    /// For the model to look at.
    pub(crate) images: Vec<Image>,
    pub(crate) is_error: bool,
    /// The session that the call used or made, from the tools that can make one.
    #[serde(skip_serializing_if = "Option::is_none")]
    session_id: Option<String>,
}

impl ToolResponse {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            images: Vec::new(),
            is_error: false,
            session_id: None,
        }
    }

    /// Joins `lines`, truncating at a line boundary to `MAX_TEXT_CHARACTERS`.
    pub(super) fn from_lines(lines: impl IntoIterator<Item = String>) -> Self {
        let (mut lines, mut kept, mut length) = (lines.into_iter(), Vec::new(), 0);
        while let Some(line) = lines.next() {
            length += line.chars().count() + 1;
            if length > MAX_TEXT_CHARACTERS {
                kept.push(format!("[... {} lines left out ...]", lines.count() + 1));
                break;
            }
            kept.push(line);
        }
        Self::new(kept.join("\n"))
    }

    pub(crate) fn into_error(self) -> Self {
        Self {
            is_error: true,
            ..self
        }
    }

    pub(super) fn with_session_id(self, id: &str) -> Self {
        Self {
            text: format!("session_id: {id}\n{}", self.text),
            session_id: Some(id.to_owned()),
            ..self
        }
    }
}

impl From<Error> for ToolResponse {
    fn from(error: Error) -> Self {
        if error.kind == ErrorKind::Internal {
            tracing::error!(%error, "a tool call failed");
        }
        let hint = error.hint.map(|hint| format!("\nhint: {hint}"));
        let (code, hint) = (error.kind.code(), hint.unwrap_or_default());
        Self::new(format!("{code}: {}{hint}", error.message)).into_error()
    }
}

/// Returns the serialized name of a unit variant, or of any value that serializes to a string.
pub(super) fn serialize_to_string(variant: impl Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}
