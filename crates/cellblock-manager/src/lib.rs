//! Sessions and their lifecycle, independent of HTTP.
//!
//! An API adapter authenticates a [`Caller`], opens a [`SessionHandle`] through the [`Manager`], and
//! translates its protocol into calls on that handle. The handle enforces rights, limits and policy,
//! and writes the audit log, once for all adapters.
//!
//! Each module depends only on those to its right:
//!
//! ```text
//! manager → handle → session → {admission, audit → metrics, command → runtime} → store → config
//! ```
//!
//! `access` (tokens) and `precheck` depend only on `config`.

mod access;
mod admission;
mod audit;
mod command;
pub mod config;
mod handle;
mod manager;
mod metrics;
mod precheck;
mod runtime;
mod session;
mod store;

/// Programs that run in a session's jail alongside its kernels.
pub mod commands {
    pub use crate::command::{
        CommandReport, CommandRequest, CommandSignal, CommandStatus, OutputReader, TerminalSize,
        TimeLimit,
    };
    pub use crate::handle::CommandHandle;
}

pub use access::{Caller, Credentials};
pub use cellblock_kernel::connection::{Frame, InterruptMode, KernelSpec, Loss};
pub use cellblock_kernel::execution::{Execution, ExecutionPage, ExecutionView, Report};
pub use cellblock_kernel::host::KernelInfo;
pub use cellblock_kernel::output::{self, SessionEvent};
pub use cellblock_kernel::supervisor::Keep;
pub use cellblock_kernel::{MAIN_KERNEL, Recovered};
pub use cellblock_model::ids::parse_node_index;
pub use cellblock_model::notice::{Notice, NoticeCode};
pub use cellblock_model::settings::{
    AdapterState, Deadline, DeadlineAction, Limits, LimitsRequest, MEBIBYTE, Metadata, Network,
    NotebookBinding, Origin, PYTHON_KERNEL, Profile, SandboxOptions, Seconds, Secrets, Settings,
    SettingsRequest,
};
pub use cellblock_model::status::{Status, Variables};
pub use cellblock_model::{Error, ErrorKind, Result};
pub use config::Config;
pub use handle::{
    Cell, Download, FileUpload, Files, Frontend, IssuedToken, KernelHandle, SessionHandle,
    SessionInfo, SessionStatus, SessionUsage,
};
pub use manager::{Created, Manager, OneShot, OneShotReport, ShutdownReport};
pub use metrics::new_duration_histogram;
pub use session::packages::{InstallStatus, Installation, InstalledPackage};
pub use store::SnapshotInfo;
