//! Programs that run in a session's jail alongside its kernels.
//!
//! A task owns each command, so a command outlives the request that started it. It dies with the jail.

mod decoder;
mod report;
mod request;
mod stdio;
mod supervisor;
mod table;
mod transcript;

pub(crate) use self::decoder::{RedactingDecoder, SettingsSource};
pub(crate) use self::report::Termination;
pub use self::report::{CommandReport, CommandStatus};
pub(crate) use self::request::check_commands_allowed;
pub use self::request::{CommandRequest, CommandSignal, TerminalSize, TimeLimit};
pub(crate) use self::stdio::resize_terminal;
pub(crate) use self::supervisor::{CommandContext, CommandSupervisor};
pub(crate) use self::table::{Command, CommandTable, Controls};
pub use self::transcript::OutputReader;
