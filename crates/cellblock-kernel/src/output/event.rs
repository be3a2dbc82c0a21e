use serde::Serialize;
use utoipa::ToSchema;

use super::{Bundle, CellError, Weight};

/// Something that a cell did, as it happens. It serializes as the event's data, without its name.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Event {
    Started {
        id: String,
        execution_count: u64,
    },
    /// The text has no ANSI sequences, and still has each `\r`.
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Display {
        /// The number that this object has in the result.
        output: u64,
        data: Bundle,
        metadata: Bundle,
        display_id: Option<String>,
        /// Whether this is the value of the cell's last expression.
        is_main_result: bool,
    },
    /// New content for the displays with this id, which may be those of an earlier cell.
    Update {
        data: Bundle,
        metadata: Bundle,
        display_id: String,
    },
    Clear {
        wait: bool,
    },
    Error(CellError),
}

impl Event {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Started { .. } => "started",
            Self::Stdout { .. } => "stdout",
            Self::Stderr { .. } => "stderr",
            Self::Display { .. } => "display",
            Self::Update { .. } => "update",
            Self::Clear { .. } => "clear",
            Self::Error(_) => "error",
        }
    }
}

impl Weight for Event {
    fn weight(&self) -> usize {
        match self {
            Self::Started { id: text, .. } | Self::Stdout { text } | Self::Stderr { text } => {
                text.capacity()
            }
            Self::Display {
                data,
                metadata,
                display_id,
                ..
            } => data.bytes() + metadata.bytes() + display_id.as_ref().map_or(0, String::len),
            Self::Update {
                data,
                metadata,
                display_id,
            } => data.bytes() + metadata.bytes() + display_id.len(),
            Self::Clear { .. } => 0,
            Self::Error(error) => error.bytes(),
        }
    }
}
