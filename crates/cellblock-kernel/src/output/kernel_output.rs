//! Parses the IOPub messages that carry output.

use cellblock_wire::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::bundle::{for_each_text, to_text};
use super::traceback::EntryDescription;
use super::{Bundle, CellError, Display};

/// Bounds the memory of parsed descriptions, which is several times their JSON.
const MAX_ERROR_METADATA_BYTES: usize = 8 << 20;
const MAX_DISPLAY_ID_BYTES: usize = 1024;
/// Further traceback entries are appended to the last, to bound the per-entry overhead.
const MAX_SEPARATE_ENTRIES: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum StreamName {
    Stdout,
    Stderr,
}

impl StreamName {
    pub const ALL: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Debug)]
pub enum Output {
    Stream {
        name: StreamName,
        text: String,
    },
    Display(Display),
    /// New content for the displays that have the same `display_id`.
    Update(Display),
    /// Erases the cell's output: immediately, or with `wait` when the next output arrives.
    Clear {
        wait: bool,
    },
    Error(CellError),
}

/// The fields of every output message. They are parsed separately, so one of the wrong type is ignored.
#[derive(Deserialize)]
struct Content<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    text: Option<&'a RawValue>,
    /// Parsed in the first pass, since it may be megabytes long.
    data: Option<Bundle>,
    metadata: Option<&'a RawValue>,
    transient: Option<&'a RawValue>,
    execution_count: Option<&'a RawValue>,
    wait: Option<&'a RawValue>,
    ename: Option<&'a RawValue>,
    evalue: Option<&'a RawValue>,
    traceback: Option<&'a RawValue>,
}

impl Output {
    /// `None` for a message that carries no output, such as `status`.
    pub fn from_message(message: &Message) -> Option<Self> {
        let content = || serde_json::from_str::<Content>(message.content.get()).ok();
        match message.msg_type() {
            "stream" => content()?.into_stream(),
            "display_data" => Some(Self::Display(content()?.into_display(false))),
            "execute_result" => Some(Self::Display(content()?.into_display(true))),
            "update_display_data" => Some(Self::Update(content()?.into_display(false))),
            "clear_output" => Some(Self::Clear {
                wait: parse_field(content()?.wait).unwrap_or(false),
            }),
            "error" => Some(Self::Error(content()?.into_error(&message.metadata))),
            _ => None,
        }
    }
}

impl Content<'_> {
    fn into_stream(self) -> Option<Output> {
        let name = parse_field(self.name).unwrap_or(StreamName::Stdout);
        Some(Output::Stream {
            name,
            text: to_text(self.text?),
        })
    }

    fn into_display(self, is_main_result: bool) -> Display {
        let transient: Bundle = parse_field(self.transient).unwrap_or_default();
        Display {
            data: self.data.unwrap_or_default(),
            metadata: parse_field(self.metadata).unwrap_or_default(),
            display_id: transient
                .text("display_id")
                .filter(|id| id.len() <= MAX_DISPLAY_ID_BYTES),
            execution_count: is_main_result.then(|| parse_field(self.execution_count).unwrap_or(0)),
        }
    }

    fn into_error(self, metadata: &RawValue) -> CellError {
        let mut traceback: Vec<String> = Vec::new();
        if let Some(entries) = self.traceback {
            for_each_text(entries, |entry| {
                match traceback.get_mut(MAX_SEPARATE_ENTRIES) {
                    Some(last) => last.extend(["\n", &entry]),
                    None => traceback.push(entry),
                }
            });
        }
        CellError {
            name: self.ename.map_or_else(|| "Error".to_owned(), to_text),
            value: self.evalue.map(to_text).unwrap_or_default(),
            descriptions: parse_descriptions(metadata, traceback.len()).unwrap_or_default(),
            traceback,
        }
    }
}

/// Returns `None` unless `metadata` has one valid description for each of `entry_count` entries.
fn parse_descriptions(metadata: &RawValue, entry_count: usize) -> Option<Vec<EntryDescription>> {
    #[derive(Deserialize)]
    struct Metadata {
        cellblock: Extension,
    }
    #[derive(Deserialize)]
    struct Extension {
        traceback: Vec<EntryDescription>,
    }
    if metadata.get().len() > MAX_ERROR_METADATA_BYTES {
        return None;
    }
    let descriptions = parse_field::<Metadata>(Some(metadata))?.cellblock.traceback;
    (descriptions.len() == entry_count).then_some(descriptions)
}

fn parse_field<T: DeserializeOwned>(field: Option<&RawValue>) -> Option<T> {
    serde_json::from_str(field?.get()).ok()
}
