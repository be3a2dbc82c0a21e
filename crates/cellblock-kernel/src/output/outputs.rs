//! A cell's output after folding and truncation.

use cellblock_model::notice::Notice;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::cell_error::StoredCellError;
use super::{CellError, Display, SharedJson, StreamName};

/// The shape in which a result gives a cell's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// `stdout`, `stderr` and `results`.
    #[default]
    Summary,
    /// Ordered nbformat `outputs`.
    Notebook,
    /// One compact text, for a model.
    Text,
}

/// One MIME type of a displayed object.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ResultEntry {
    /// The number of the displayed object, the same for each of its types.
    pub output: u64,
    #[serde(rename = "type")]
    pub mime_type: String,
    /// JSON for a JSON type, base64 for a binary one, and otherwise text.
    #[schema(value_type = Value)]
    pub data: SharedJson,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub metadata: Option<SharedJson>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Item {
    Stream { name: StreamName, text: String },
    Display { output: u64, display: Display },
    Error(#[serde(with = "StoredCellError")] CellError),
}

impl Item {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Stream { text, .. } => text.len(),
            Self::Display { display, .. } => display.bytes(),
            Self::Error(error) => error.bytes(),
        }
    }

    pub(super) fn as_error(&self) -> Option<&CellError> {
        match self {
            Self::Error(error) => Some(error),
            _ => None,
        }
    }
}

/// A cell's output, in order. It holds raw JSON, so store it with serde_json as text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outputs {
    items: Vec<Item>,
    notices: Vec<Notice>,
}

impl Outputs {
    /// Merges adjacent items of the same stream.
    pub(super) fn new(ordered: impl Iterator<Item = Item>, notices: Vec<Notice>) -> Self {
        let mut items = Vec::new();
        for item in ordered {
            match (items.last_mut(), item) {
                (
                    Some(Item::Stream { name, text }),
                    Item::Stream {
                        name: next,
                        text: next_text,
                    },
                ) if *name == next => {
                    text.push_str(&next_text);
                }
                (_, item) => items.push(item),
            }
        }
        Self { items, notices }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Item> {
        self.items.iter()
    }

    pub fn stdout(&self) -> String {
        self.join_stream(StreamName::Stdout)
    }

    pub fn stderr(&self) -> String {
        self.join_stream(StreamName::Stderr)
    }

    pub fn results(&self) -> Vec<ResultEntry> {
        let mut entries = Vec::new();
        for item in self {
            if let Item::Display { output, display } = item {
                entries.extend(display.data.iter().map(|(mime_type, data)| ResultEntry {
                    output: *output,
                    mime_type: mime_type.to_owned(),
                    data: data.clone(),
                    metadata: display.metadata.get(mime_type).cloned(),
                }));
            }
        }
        entries
    }

    /// The last error. A cell can show a traceback and still succeed.
    pub fn error(&self) -> Option<&CellError> {
        self.iter().rev().find_map(Item::as_error)
    }

    pub fn truncated(&self) -> bool {
        !self.notices.is_empty()
    }

    /// One notice for each kind of truncation.
    pub fn notices(&self) -> Vec<Notice> {
        self.notices.clone()
    }

    /// The approximate memory usage.
    pub fn bytes(&self) -> usize {
        self.iter()
            .map(|item| size_of::<Item>() + item.bytes())
            .sum()
    }

    fn join_stream(&self, stream: StreamName) -> String {
        let texts = self.iter().filter_map(|item| match item {
            Item::Stream { name, text } if *name == stream => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

impl<'a> IntoIterator for &'a Outputs {
    type Item = &'a Item;
    type IntoIter = std::slice::Iter<'a, Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
