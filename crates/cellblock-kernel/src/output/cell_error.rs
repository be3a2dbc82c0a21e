//! The exception, or the failure of the kernel, that ended a cell.

use cellblock_model::ansi::strip_ansi;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::traceback::EntryDescription;
use super::truncation::{format_marker, truncate_middle};

/// The limit on an error's name, on its value and on each entry of its traceback.
pub const MAX_ERROR_TEXT_BYTES: usize = 16 * 1024;
/// A longer traceback keeps its first and last entries.
pub const MAX_TRACEBACK_ENTRIES: usize = 128;

/// Why a cell failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CellError {
    pub name: String,
    pub value: String,
    /// Joined by line breaks, these are the traceback. One entry may hold several lines.
    pub traceback: Vec<String>,
    /// Describes the entries of `traceback` by index. It may be shorter, or empty.
    #[serde(skip)]
    pub(super) descriptions: Vec<EntryDescription>,
}

/// The form in the journal. Unlike the API's, it includes the descriptions.
#[derive(Serialize, Deserialize)]
#[serde(remote = "CellError")]
pub(super) struct StoredCellError {
    name: String,
    value: String,
    traceback: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    descriptions: Vec<EntryDescription>,
}

impl CellError {
    /// An error that the server produces. Its traceback is the line that Python would end with.
    pub(crate) fn new(name: &str, value: String) -> Self {
        Self {
            name: name.into(),
            traceback: vec![format!("{name}: {value}")],
            value,
            descriptions: Vec::new(),
        }
    }

    /// Requires that this error was created by [`Self::new`], and so has no descriptions.
    pub(crate) fn prepend_traceback(&mut self, earlier: Self) {
        self.traceback.splice(..0, earlier.traceback);
        self.descriptions = earlier.descriptions;
    }

    pub fn bytes(&self) -> usize {
        let entries = self
            .traceback
            .iter()
            .map(|entry| size_of::<String>() + entry.len());
        let descriptions = self.descriptions.iter().map(EntryDescription::bytes);
        self.name.len() + self.value.len() + entries.chain(descriptions).sum::<usize>()
    }

    /// Strips ANSI sequences and applies the limits. Returns the number of omitted bytes.
    pub(super) fn normalize(&mut self) -> usize {
        let mut omitted_bytes = 0;
        let entry_count = self.traceback.len();
        if entry_count > MAX_TRACEBACK_ENTRIES {
            let middle = MAX_TRACEBACK_ENTRIES / 2..entry_count - MAX_TRACEBACK_ENTRIES / 2 + 1;
            if !self.descriptions.is_empty() {
                self.descriptions
                    .resize(entry_count, EntryDescription::Text);
                self.descriptions
                    .splice(middle.clone(), [EntryDescription::Text]);
                self.descriptions.shrink_to_fit();
            }
            let marker = format_marker(middle.len(), "entries");
            let removed = self.traceback.splice(middle, [marker.trim().to_owned()]);
            omitted_bytes = removed.map(|entry| entry.len() + 1).sum();
            self.traceback.shrink_to_fit();
        }
        let texts = [&mut self.name, &mut self.value]
            .into_iter()
            .chain(&mut self.traceback);
        omitted_bytes += texts.map(normalize_text).sum::<usize>();
        // These repeat parts of the entries, so their omitted bytes are not counted.
        for text in self
            .descriptions
            .iter_mut()
            .flat_map(EntryDescription::texts_mut)
        {
            normalize_text(text);
        }
        omitted_bytes
    }
}

fn normalize_text(text: &mut String) -> usize {
    *text = strip_ansi(std::mem::take(text));
    let omitted_bytes = truncate_middle(text, MAX_ERROR_TEXT_BYTES);
    text.shrink_to_fit();
    omitted_bytes
}
