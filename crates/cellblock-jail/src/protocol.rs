//! The messages between the server and its helper processes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Limits, Usage};
use crate::confinement::Confinement;
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::socket::{self, Socket};

/// The `argv[0]` that makes the server's binary run as a helper.
pub(crate) const HELPER_NAME: &str = "cellblock-jail";
/// The timeout for a process to start. Another process of the jail can stop it before `execve`.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(30);
/// The [`Call::id`] of a request that gets no reply.
pub(crate) const NO_REPLY: u64 = 0;

/// The first message to a helper, which responds with [`report_ready`] or [`report_failure`].
#[derive(Serialize, Deserialize)]
pub(crate) enum HelperRole<Plan> {
    /// Creates the parent user namespace of the template and all jails, and exits when the server
    /// has opened it and closed the socket.
    UserNamespace,
    /// Enters the attached user namespace, if any, then forks an init for each `Plan` received.
    /// Removes `cgroup_paths` after the server has disconnected and the last init has exited.
    Builder { cgroup_paths: Vec<PathBuf> },
    /// Runs as init on a guest kernel, where the builder cannot fork it.
    GuestInit(Plan),
}

/// Init responds with an [`Event::Reply`] that has the same `id`, unless that is [`NO_REPLY`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    pub id: u64,
    pub request: Request,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Attached: a pipe for a start-up error, the program's descriptors, and the cgroup files to
    /// join. The reply has the PID, and [`Event::Exited`] follows with the call's ID.
    Spawn(Program),
    /// [`Event::Exited`] follows with the call's ID.
    Watch {
        pid: u32,
    },
    /// Cancels the [`Event::Exited`] of the call `id`.
    Unwatch {
        id: u64,
    },
    Signal {
        pid: u32,
        signal: i32,
        to_group: bool,
    },
    KillDescendants {
        pid: u32,
        /// On the host's `CLOCK_BOOTTIME`.
        started_after: Duration,
        excluded_pids: Vec<u32>,
    },
    KillOrphans,
    ClearSharedMemory,
    /// The reply has the jail's namespaces attached, in `setns` order. The fork that enters them
    /// shares `inherited_bytes` with the template, which do not count against the memory limit.
    OpenNamespaces {
        inherited_bytes: u64,
    },
    /// The reply is 1 if the jail's programs have a time namespace with a clock offset.
    HasTimeNamespace,
    /// The reply is the previous next PID, or 0 if init cannot set it.
    SetNextPid(u32),
    /// The reply has the listening socket attached.
    Listen(SocketAddr),
    /// The reply has an unconnected socket of this address's family attached.
    CreateSocket(SocketAddr),
    /// Listens on a guest's network, and forwards connections through the attached socket.
    StartBridge(SocketAddr),
    SetLimits(Limits),
    /// The reply follows the [`Event::UsageChanged`] of a new poll, if the usage has changed.
    MeasureUsage,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Program {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    pub terminal: bool,
    /// The program starts with descriptors `0..descriptor_count` open.
    pub descriptor_count: usize,
    pub confinement: Confinement,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// `result` is the PID for `Spawn` and `Watch`, and 0 unless the request states otherwise.
    Reply {
        id: u64,
        result: Result<u32>,
    },
    Exited {
        id: u64,
        exit: Exit,
    },
    UsageChanged(Usage),
    /// Sent only by a guest init, whose processes are not in the host's `/proc`.
    PidsChanged(Vec<u32>),
}

/// Sends this helper's PID to the server, as its first message.
pub(crate) fn report_ready(server: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    socket::send(server, &Result::<u32>::Ok(std::process::id()), descriptors)
        .context("send the helper's PID to the server")
}

/// Sends `result` to the server in place of [`report_ready`], if it is an error.
pub(crate) fn report_failure(server: impl AsFd, result: Result<()>) {
    if result.is_err() {
        let _ = socket::send(server, &result, &[]);
    }
}

/// Receives the helper's PID and descriptors, or its error, within [`START_TIMEOUT`].
pub(crate) async fn receive_ready(socket: &Socket, step: &str) -> Result<(u32, Vec<OwnedFd>)> {
    let response = tokio::time::timeout(START_TIMEOUT, socket.receive::<Result<u32>>()).await;
    match response.context(step)?.context(step)? {
        Some((pid, descriptors)) => Ok((pid?, descriptors)),
        None => Err(Error::failed(
            step,
            "the helper process exited without a response",
        )),
    }
}
