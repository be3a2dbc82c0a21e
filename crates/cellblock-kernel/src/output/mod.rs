//! Converts a kernel's output to results and events.
//!
//! Pipe bytes (through a [`Utf8Decoder`]) and IOPub messages both become an [`Output`], after the
//! router has redacted them. A cell's [`Collector`] strips ANSI sequences from each and returns an
//! [`Event`] for the [`EventLog`]. It then folds `\r` redraws and applies the size limits. The
//! result is the cell's [`Outputs`], which can be rendered in each [`Format`].

mod bundle;
mod cell_error;
mod collector;
mod decoder;
mod display;
mod event;
mod event_log;
mod kernel_output;
mod notebook;
mod outputs;
mod session_events;
mod stream;
#[cfg(test)]
mod tests;
mod text;
mod traceback;
mod truncation;

pub use bundle::{Bundle, SharedJson};
pub use cell_error::{CellError, MAX_ERROR_TEXT_BYTES, MAX_TRACEBACK_ENTRIES};
pub use collector::{Collector, MAX_DISPLAYS, MAX_DISPLAYS_BYTES};
pub use decoder::Utf8Decoder;
pub use display::{Display, MAX_DISPLAY_BYTES};
pub use event::Event;
pub use event_log::{Entry, EventLog, Follower, Weight};
pub use kernel_output::{Output, StreamName};
pub use outputs::{Format, Item, Outputs, ResultEntry};
pub use session_events::{SessionEvent, SessionEvents};
