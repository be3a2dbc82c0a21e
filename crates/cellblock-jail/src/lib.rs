//! Jails for untrusted processes: namespaces, mounts, cgroups, seccomp and gVisor.
//!
//! The server never forks or changes its own namespaces. It sends plans as plain data to
//! single-threaded helper processes, which make the system calls:
//!
//! ```text
//! server ── builder ─┬─ init (PID 1 of a jail) ── spawned commands, orphans
//!                    ├─ init ...
//!                    └─ init of the template ─┬─ template ── a fork that waits for a request
//!                                             └─ forks that have entered a jail
//! ```
//!
//! Each helper holds one socket to the server, and cleans up when that socket closes.
//!
//! A module imports only from its own row, without cycles, and from the rows below it:
//!
//! | layer | modules |
//! |---|---|
//! | entry points | `diagnose`, `jailer` (server process), `helper` (helper processes) |
//! | handles | `probe`, `jail`, `template`, `launcher` |
//! | isolation | `backend`: all that differs between the values of [`Isolation`] |
//! | init and its client | `init`, `channel`, `protocol` |
//! | Linux interfaces | `cgroup`, `clock`, `confinement`, `seccomp`, `privileges`, `procfs`, `socket`, `storage`, `sys` |
//! | types and utilities | `capture`, `config`, `error`, `exit`, `task` |

mod backend;
mod capture;
mod cgroup;
mod channel;
mod clock;
mod config;
mod confinement;
mod diagnose;
mod error;
mod exit;
mod helper;
mod init;
mod jail;
mod jailer;
mod launcher;
mod privileges;
mod probe;
mod procfs;
mod protocol;
mod seccomp;
mod socket;
mod storage;
mod sys;
mod task;
mod template;

pub use config::{
    BaseEnvironment, Command, Enforcement, HostConfig, Isolation, JailSpec, LimitEvents, Limits,
    Mechanism, Mount, Owner, Paths, ResumeSpec, Stdio, Storage, Usage,
};
pub use diagnose::{Finding, diagnose};
pub use error::{Error, Result};
pub use exit::Exit;
pub use helper::run_helper_if_requested;
pub use jail::{Jail, Process};
pub use jailer::Jailer;
pub use storage::remove_tree;
pub use template::Template;
