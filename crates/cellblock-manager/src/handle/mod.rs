//! A session and its parts, as one caller may use them. Every API goes through these handles, which
//! check the caller's rights and write the audit log.

mod cell;
mod command;
mod files;
mod frontend;
mod info;
mod kernel;
mod session;

pub use self::cell::Cell;
pub use self::command::CommandHandle;
pub use self::files::{Download, FileUpload, Files};
pub use self::frontend::Frontend;
pub use self::info::{SessionInfo, SessionStatus, SessionUsage};
pub use self::kernel::KernelHandle;
pub use self::session::{IssuedToken, SessionHandle};
