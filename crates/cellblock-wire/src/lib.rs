//! Jupyter messages, their signatures and ZeroMQ channels.
//!
//! The kernel is untrusted. Its bytes pass three checks before they reach a [`Receiver`]: frame
//! headers (`frames`), the signature (`codec`) and the JSON (`json`).

mod channel;
mod codec;
mod connect;
mod error;
mod frames;
mod json;
mod key;
mod limits;
mod message;
mod receiver;
mod relay;
mod sender;
mod streams;

pub use channel::{Channel, render_connection_file};
pub use connect::connect;
pub use error::{Error, Result, Violation};
pub use key::Key;
pub use limits::{Limits, MAX_HEADER_BYTES};
pub use message::{Header, Message, PROTOCOL_VERSION};
pub use receiver::Receiver;
pub use sender::{MAX_QUEUED_MESSAGES, Sender};
pub use streams::Streams;
