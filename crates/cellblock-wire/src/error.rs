//! Connection errors and protocol violations.

use std::io;

use crate::{Channel, MAX_HEADER_BYTES};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection to the kernel is closed")]
    Closed,
    #[error("the kernel sent {violation} on its {channel} channel")]
    Violation {
        channel: Channel,
        violation: Violation,
    },
    #[error("ZeroMQ failed on the kernel's {channel} channel: {cause}")]
    ZeroMq {
        channel: Channel,
        cause: zeromq::ZmqError,
    },
    #[error("the kernel has stopped reading its {0} channel")]
    QueueFull(Channel),
    #[error("a message of {bytes} bytes is over the limit of {limit}")]
    TooLarge { bytes: usize, limit: usize },
    #[error("only the kernel can send on the iopub channel")]
    ReceiveOnly,
    #[error("unexpected content in {msg_type}: {cause}")]
    Content {
        msg_type: String,
        cause: serde_json::Error,
    },
    #[error("could not relay the kernel's socket: {0}")]
    Io(#[from] io::Error),
}

/// A protocol violation by the kernel, which closes the connection.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("an invalid ZeroMQ handshake")]
    Handshake,
    #[error("a ZeroMQ frame with the unexpected flags {0:#04x}")]
    FrameFlags(u8),
    #[error("a message of more than {limit} bytes")]
    MessageTooLarge { limit: usize },
    #[error("a message of more than {limit} parts")]
    TooManyParts { limit: usize },
    #[error("a message with missing parts")]
    MissingParts,
    #[error("a message with an invalid signature")]
    BadSignature,
    #[error("a header of more than {MAX_HEADER_BYTES} bytes")]
    HeaderTooLarge,
    #[error("malformed JSON ({0})")]
    MalformedJson(String),
}

impl Violation {
    pub(crate) fn into_error(self, channel: Channel) -> Error {
        Error::Violation {
            channel,
            violation: self,
        }
    }
}

impl From<serde_json::Error> for Violation {
    fn from(error: serde_json::Error) -> Self {
        Self::MalformedJson(error.to_string())
    }
}
