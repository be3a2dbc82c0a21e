//! Outputs in the form of nbformat 4.

use serde::Serialize;

use super::{Bundle, Display, Item, Outputs, StreamName};

#[derive(Serialize)]
#[serde(tag = "output_type", rename_all = "snake_case")]
enum NotebookOutput<'a> {
    Stream {
        name: StreamName,
        text: &'a str,
    },
    DisplayData {
        data: &'a Bundle,
        metadata: &'a Bundle,
    },
    ExecuteResult {
        execution_count: u64,
        data: &'a Bundle,
        metadata: &'a Bundle,
    },
    Error {
        ename: &'a str,
        evalue: &'a str,
        traceback: &'a [String],
    },
}

impl Outputs {
    /// The `outputs` of a notebook's code cell.
    pub fn notebook(&self) -> impl Serialize + Send {
        self.iter().map(NotebookOutput::from).collect::<Vec<_>>()
    }
}

impl<'a> From<&'a Item> for NotebookOutput<'a> {
    fn from(item: &'a Item) -> Self {
        match item {
            Item::Stream { name, text } => Self::Stream { name: *name, text },
            Item::Display {
                display:
                    Display {
                        data,
                        metadata,
                        execution_count,
                        ..
                    },
                ..
            } => match *execution_count {
                Some(execution_count) => Self::ExecuteResult {
                    execution_count,
                    data,
                    metadata,
                },
                None => Self::DisplayData { data, metadata },
            },
            Item::Error(error) => Self::Error {
                ename: &error.name,
                evalue: &error.value,
                traceback: &error.traceback,
            },
        }
    }
}
