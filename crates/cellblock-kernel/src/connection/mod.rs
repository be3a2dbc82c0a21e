//! One kernel process and the server's connections to it. The kernel is an untrusted peer.

mod control;
mod endpoint;
mod jail;
mod kernel;
mod launch;
mod pipe;
mod reader;
mod redaction;
mod router;
mod snapshot_writer;
mod spec;
mod subscribers;

pub(crate) use self::control::{CONTROL_TIMEOUT, ControlRequest};
pub use self::control::{ControlError, KernelConfiguration, Loss};
#[cfg(test)]
pub(crate) use self::jail::SIGINT;
pub use self::jail::{
    CheckpointProcesses, JailDescription, KernelJail, KernelProcess, LimitCounters, SharedProcess,
};
pub(crate) use self::jail::{SIGCONT, SIGKILL, SIGSTOP};
pub use self::kernel::KernelConnection;
pub(crate) use self::kernel::KernelExit;
pub use self::launch::KernelLaunch;
pub use self::router::MessageRouter;
pub(crate) use self::router::RequestProgress;
pub(crate) use self::snapshot_writer::SnapshotWriter;
pub use self::spec::{InterruptMode, KernelSpec};
pub use self::subscribers::{Frame, FrontendSubscribers, SubscriberId};
pub(crate) use self::subscribers::{build_server_message, estimate_message_bytes};
