//! A Jupyter message. Its metadata and content remain raw JSON until they are parsed.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::{Error, Result};

pub const PROTOCOL_VERSION: &str = "5.3";

/// A field that is missing, or is not a string, reads as empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Header {
    pub msg_id: String,
    pub msg_type: String,
    pub session: String,
    pub username: String,
    pub date: String,
    pub version: String,
    /// Any further fields, such as `subshell_id`.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl From<Map<String, Value>> for Header {
    fn from(mut fields: Map<String, Value>) -> Self {
        let mut take = |name| match fields.remove(name) {
            Some(Value::String(text)) => text,
            _ => String::new(),
        };
        Self {
            msg_id: take("msg_id"),
            msg_type: take("msg_type"),
            session: take("session"),
            username: take("username"),
            date: take("date"),
            version: take("version"),
            other: fields,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Message {
    pub header: Header,
    /// `None` is `{}` on the wire.
    pub parent_header: Option<Header>,
    pub metadata: Box<RawValue>,
    pub content: Box<RawValue>,
    pub buffers: Vec<Bytes>,
}

impl Message {
    /// Creates a message with a new id and the current time.
    ///
    /// # Panics
    ///
    /// If `content` cannot be serialized as JSON, such as a map whose keys are tuples.
    pub fn new(msg_type: &str, session: &str, content: &impl Serialize) -> Self {
        Self {
            header: Header {
                msg_id: Uuid::new_v4().to_string(),
                msg_type: msg_type.to_owned(),
                session: session.to_owned(),
                username: "cellblock".to_owned(),
                date: format!("{:.6}", jiff::Timestamp::now()),
                version: PROTOCOL_VERSION.to_owned(),
                other: Map::new(),
            },
            parent_header: None,
            metadata: to_raw_value(&Map::new()).expect("an empty map is JSON"),
            content: to_raw_value(content).expect("message content has a JSON form"),
            buffers: Vec::new(),
        }
    }

    #[must_use]
    pub fn with_parent(mut self, parent: &Header) -> Self {
        self.parent_header = Some(parent.clone());
        self
    }

    pub fn msg_type(&self) -> &str {
        &self.header.msg_type
    }

    /// The id of the request that caused this message.
    pub fn parent_id(&self) -> Option<&str> {
        let id = self.parent_header.as_ref()?.msg_id.as_str();
        (!id.is_empty()).then_some(id)
    }

    /// Deserializes the content as `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.content.get()).map_err(|cause| Error::Content {
            msg_type: self.header.msg_type.clone(),
            cause,
        })
    }
}
