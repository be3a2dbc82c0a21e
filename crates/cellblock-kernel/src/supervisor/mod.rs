//! The task that owns one kernel, and the queue in front of it.
//!
//! | type | responsibility |
//! |---|---|
//! | [`SupervisorHandle`] | what other tasks may do: queue jobs, stop them, serve frontends |
//! | `RequestQueue` | the order of jobs, and their limits |
//! | [`KernelSupervisor`] | runs one job at a time; its [`KernelGuard`] gives a caller exclusive use |
//! | `CellRun` | one cell, from the head of the queue to its report |
//! | `RequestMonitor` | the timeout, stop requests and resource limits of a running request |
//! | `RecoverableKernel` | keeps the variables across kernel processes |
//! | `StateSaver` | writes the variables to disk, as an image and as a pickle |
//! | `KernelLifecycle` | the state machine of the kernel process |

mod cell_run;
mod ending;
mod handle;
mod job;
mod lifecycle;
mod monitor;
mod notices;
mod queue;
mod recovery;
mod saving;
mod task;
#[cfg(test)]
mod tests;

pub use self::handle::SupervisorHandle;
pub use self::job::{ActivityGuard, CellJob, CellObserver, Keep};
pub use self::notices::PendingNotices;
pub use self::saving::CopyPurpose;
pub use self::task::{KernelGuard, KernelSupervisor};
