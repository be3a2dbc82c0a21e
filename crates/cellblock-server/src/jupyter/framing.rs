//! Jupyter's two websocket framings. Message content is passed through without parsing.

use axum::extract::ws;
use bytes::Bytes;
use cellblock_manager::Frame;
use cellblock_wire::{Channel, Header, Message};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// The maximum size of a message, excluding its buffers.
const MAX_JSON_BYTES: usize = 32 << 20;
/// Limited because every reply and output repeats the request's header.
const MAX_HEADER_BYTES: usize = 4096;
const MAX_PART_COUNT: usize = 10_000;

/// The error becomes the reason in the close frame.
type Decoded<T = (Channel, Message)> = Result<T, String>;

#[derive(Clone, Copy)]
pub(super) enum Framing {
    /// One JSON object. With buffers: a table of 32-bit big-endian offsets, the object, the buffers.
    Json,
    /// A table of 64-bit little-endian offsets, then the channel, the four JSON parts and the buffers.
    V1,
}

#[derive(Deserialize)]
struct Incoming<'a> {
    channel: Option<Channel>,
    #[serde(borrow)]
    header: &'a RawValue,
    parent_header: Option<&'a RawValue>,
    metadata: Option<&'a RawValue>,
    content: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct Outgoing<'a> {
    header: &'a Header,
    msg_id: &'a str,
    msg_type: &'a str,
    parent_header: Parent<'a>,
    metadata: &'a RawValue,
    content: &'a RawValue,
    channel: Channel,
    /// Always empty. Some clients require the field.
    buffers: [(); 0],
}

#[derive(Serialize)]
#[serde(untagged)]
enum Parent<'a> {
    Request(&'a Header),
    Absent {},
}

impl Framing {
    pub(super) const V1_PROTOCOL: &str = "v1.kernel.websocket.jupyter.org";

    pub(super) fn decode_text(json: &[u8]) -> Decoded {
        check_size("a message's JSON", json.len(), MAX_JSON_BYTES)?;
        serde_json::from_slice::<Incoming>(json)
            .map_err(describe_parse_error)?
            .into_message()
    }

    pub(super) fn decode_binary(self, frame: &Bytes) -> Decoded {
        let parts = self.split(frame).ok_or_else(|| {
            format!("a binary message has wrong offsets, or more than {MAX_PART_COUNT} parts")
        })?;
        let ((channel, mut message), buffers) = match (self, &parts[..]) {
            (Self::Json, [json, buffers @ ..]) => (Self::decode_text(json)?, buffers),
            (Self::V1, [channel, header, parent, metadata, content, buffers @ ..]) => {
                check_size(
                    "a message's JSON",
                    metadata.len() + content.len(),
                    MAX_JSON_BYTES,
                )?;
                let mut channels = Channel::ALL.into_iter();
                let channel = channels.find(|candidate| candidate.as_str().as_bytes() == channel);
                let raw =
                    |part| serde_json::from_slice::<&RawValue>(part).map_err(describe_parse_error);
                let incoming = Incoming {
                    channel: Some(channel.ok_or("a message names an unknown channel")?),
                    header: raw(header)?,
                    parent_header: Some(raw(parent)?),
                    metadata: Some(raw(metadata)?),
                    content: Some(raw(content)?),
                };
                (incoming.into_message()?, buffers)
            }
            _ => return Err("a binary message has too few parts".into()),
        };
        message.buffers = buffers.to_vec();
        Ok((channel, message))
    }

    pub(super) fn encode(self, Frame { channel, message }: &Frame, kernel_id: &str) -> ws::Message {
        // Use one `session` value for the server, the kernel and its checkpoints. JupyterLab treats
        // a change as a kernel restart, and drops pending output.
        let header = &Header {
            session: kernel_id.into(),
            ..message.header.clone()
        };
        let parent_header = message
            .parent_header
            .as_ref()
            .map_or(Parent::Absent {}, Parent::Request);
        let Message {
            metadata,
            content,
            buffers,
            ..
        } = message;
        match self {
            Self::Json => {
                let json = to_json(&Outgoing {
                    header,
                    msg_id: &header.msg_id,
                    msg_type: &header.msg_type,
                    parent_header,
                    metadata,
                    content,
                    channel: *channel,
                    buffers: [],
                });
                match buffers.is_empty() {
                    true => ws::Message::text(json),
                    false => self.join(&[&json], buffers),
                }
            }
            Self::V1 => {
                let (header, parent) = (to_json(header), to_json(&parent_header));
                self.join(
                    &[
                        channel.as_str(),
                        &header,
                        &parent,
                        metadata.get(),
                        content.get(),
                    ],
                    buffers,
                )
            }
        }
    }

    /// The size in bytes of each integer in the offset table.
    fn offset_width(self) -> usize {
        match self {
            Self::Json => 4,
            Self::V1 => 8,
        }
    }

    fn split(self, frame: &Bytes) -> Option<Vec<Bytes>> {
        let read_number = |index: usize| {
            let bytes = frame.get(index * self.offset_width()..)?;
            let number = match self {
                Self::Json => u32::from_be_bytes(*bytes.first_chunk()?).into(),
                Self::V1 => u64::from_le_bytes(*bytes.first_chunk()?),
            };
            usize::try_from(number).ok()
        };
        let count = read_number(0).filter(|count| *count <= MAX_PART_COUNT)?;
        let mut offsets: Vec<usize> = (1..=count).map(read_number).collect::<Option<_>>()?;
        // Only V1's table includes the end of the last part, and some clients omit it there too.
        if matches!(self, Self::Json) || offsets.last() != Some(&frame.len()) {
            offsets.push(frame.len());
        }
        offsets.is_sorted().then(|| {
            offsets
                .windows(2)
                .map(|bounds| frame.slice(bounds[0]..bounds[1]))
                .collect()
        })
    }

    fn join(self, texts: &[&str], buffers: &[Bytes]) -> ws::Message {
        let texts = texts.iter().map(|text| text.as_bytes());
        let parts: Vec<&[u8]> = texts
            .chain(buffers.iter().map(|buffer| &buffer[..]))
            .collect();
        let count = parts.len() + usize::from(matches!(self, Self::V1));
        let mut offsets = vec![(count + 1) * self.offset_width()];
        for part in &parts {
            offsets.push(offsets[offsets.len() - 1] + part.len());
        }
        let mut frame = Vec::with_capacity(offsets[parts.len()]);
        for &number in [count].iter().chain(&offsets[..count]) {
            match self {
                Self::Json => frame.extend((number as u32).to_be_bytes()),
                Self::V1 => frame.extend((number as u64).to_le_bytes()),
            }
        }
        parts.iter().for_each(|part| frame.extend_from_slice(part));
        ws::Message::binary(frame)
    }
}

impl Incoming<'_> {
    /// Fills in the header fields that kernels require and minimal clients omit.
    fn into_message(self) -> Decoded {
        let received: Header = read_header(self.header)?;
        if received.msg_type.is_empty() {
            return Err("a message has no header.msg_type".into());
        }
        let mut message = Message::new(
            &received.msg_type,
            &received.session,
            &Map::<String, Value>::new(),
        );
        let header = &mut message.header;
        header.username = received.username;
        for (field, received) in [
            (&mut header.msg_id, received.msg_id),
            (&mut header.date, received.date),
            (&mut header.version, received.version),
        ] {
            if !received.is_empty() {
                *field = received;
            }
        }
        let parent = self
            .parent_header
            .map(read_header::<Option<Header>>)
            .transpose()?
            .flatten();
        message.parent_header = parent.filter(|parent| !parent.msg_id.is_empty());
        for (part, received) in [
            (&mut message.metadata, self.metadata),
            (&mut message.content, self.content),
        ] {
            if let Some(received) = received {
                *part = received.to_owned();
            }
        }
        Ok((self.channel.unwrap_or(Channel::Shell), message))
    }
}

fn read_header<T: DeserializeOwned>(json: &RawValue) -> Decoded<T> {
    check_size("a message's header", json.get().len(), MAX_HEADER_BYTES)?;
    serde_json::from_str(json.get()).map_err(describe_parse_error)
}

fn check_size(subject: &str, bytes: usize, limit: usize) -> Decoded<()> {
    match bytes > limit {
        true => Err(format!("{subject} is {bytes} bytes; the limit is {limit}")),
        false => Ok(()),
    }
}

fn describe_parse_error(error: serde_json::Error) -> String {
    format!("a message is malformed: {error}")
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a message is JSON")
}
