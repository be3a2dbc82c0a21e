//! Shortens a traceback for a model, using the descriptions that the Python kernel sends with it.
//!
//! An entry without a description, such as one from another language's kernel, is kept whole.

use serde::{Deserialize, Serialize};

use super::CellError;

/// The longest prefix of the error's message that is searched for in the traceback.
const MAX_MESSAGE_PREFIX_BYTES: usize = 80;

/// What the traceback entry at the same index contains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum EntryDescription {
    /// The horizontal rule or the `Traceback (most recent call last)` line.
    Heading,
    Frame(TracebackFrame),
    #[default]
    Text,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct TracebackFrame {
    /// Such as `Cell In[4], line 2` or `File pandas/core/frame.py:4102`.
    location: String,
    function: Option<String>,
    /// The failing line. A frame in compiled code has none.
    source: Option<String>,
    is_library: bool,
    /// Each exception of a chain has one innermost frame.
    is_innermost: bool,
}

impl EntryDescription {
    pub(super) fn texts_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let fields = match self {
            Self::Frame(frame) => [
                Some(&mut frame.location),
                frame.function.as_mut(),
                frame.source.as_mut(),
            ],
            Self::Heading | Self::Text => [None, None, None],
        };
        fields.into_iter().flatten()
    }

    pub(super) fn bytes(&self) -> usize {
        let Self::Frame(frame) = self else {
            return size_of::<Self>();
        };
        let texts = frame
            .function
            .iter()
            .chain(&frame.source)
            .chain([&frame.location]);
        size_of::<Self>() + texts.map(String::len).sum::<usize>()
    }
}

impl TracebackFrame {
    fn format(&self) -> String {
        let function = self
            .function
            .as_ref()
            .map_or_default(|name| format!(", in {name}"));
        let source = self
            .source
            .as_ref()
            .map_or_default(|line| format!("\n    {line}"));
        format!("{}{function}{source}", self.location)
    }
}

/// The failing line of each of the user's frames and of the innermost one, then the message.
pub(super) fn format_short_traceback(error: &CellError) -> String {
    let mut lines: Vec<String> = Vec::new();
    let mut hidden_count = 0;
    for (index, entry) in error.traceback.iter().enumerate() {
        let line = match error.descriptions.get(index) {
            Some(EntryDescription::Heading) => continue,
            Some(EntryDescription::Frame(frame)) if frame.is_library && !frame.is_innermost => {
                hidden_count += 1;
                continue;
            }
            Some(EntryDescription::Frame(frame)) => frame.format(),
            Some(EntryDescription::Text) | None => entry.trim_matches('\n').to_owned(),
        };
        match std::mem::take(&mut hidden_count) {
            0 => {}
            1 => lines.push("[... 1 library frame ...]".to_owned()),
            count => lines.push(format!("[... {count} library frames ...]")),
        }
        lines.push(line);
    }
    lines.dedup();

    let mut text = lines.join("\n");
    let CellError { name, value, .. } = error;
    // Only a prefix is compared: the rest may be truncated, and a syntax error appends a file name.
    let prefix = value
        .split(['(', '\n'])
        .next()
        .unwrap_or_default()
        .trim_end();
    let prefix = &prefix[..prefix.floor_char_boundary(MAX_MESSAGE_PREFIX_BYTES)];
    if !text
        .lines()
        .any(|line| line.starts_with(name) && line.contains(prefix))
    {
        text += &format!("\n{name}: {value}");
    }
    text.trim_start_matches('\n').to_owned()
}
