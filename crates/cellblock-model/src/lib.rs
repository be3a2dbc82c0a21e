//! The types that every layer of the server shares. This crate performs no I/O.

pub mod ansi;
mod audit;
mod error;
pub mod ids;
pub mod notice;
pub mod redaction;
pub mod secrets;
pub mod settings;
pub mod status;
pub mod tasks;

pub use audit::AuditEvent;
pub use error::{Error, ErrorKind, IoContext, Result};
