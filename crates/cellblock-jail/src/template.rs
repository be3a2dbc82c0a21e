//! The server's client of the template process. `forking.py` implements the other side of the
//! protocol.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, watch};

use crate::channel::{Channel, ExitWatch};
use crate::config::{Command, Stdio};
use crate::confinement::Confinement;
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::launcher::StartedInit;
use crate::protocol::{Request, START_TIMEOUT};
use crate::socket::Socket;

const FORK_STEP: &str = "fork the template into a jail";
const STAGE_STEP: &str = "fork a staged template";
/// Attached: the staged template's control socket, and the stream of memory windows.
const STAGE_REQUEST: &str = "stage";

/// Dropping it kills the template. Its forks keep running in their jails.
pub struct Template {
    /// Each fork is reparented to this init, which reports its exit.
    init: Arc<Channel>,
    pid: u32,
    process: ExitWatch,
    control: Socket,
    ready: OnceCell<Result<u64>>,
    /// Shared with staged templates. Dropping the last clone stops the task that waits for the
    /// jailer's shutdown.
    drop_sender: watch::Sender<()>,
}

/// Attached: a socket for the [`TemplateReport`]s, stdio, the namespaces, and the cgroup files to
/// join.
#[derive(Serialize)]
struct ForkRequest<'a> {
    namespaces: usize,
    cwd: &'a Path,
    #[serde(flatten)]
    confinement: &'a Confinement,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum TemplateReport {
    /// Sent by the template, with its anonymous memory in bytes.
    Ready(u64),
    /// Sent by a fork's parent or by a staged template, with the new process's PID in the server's
    /// PID namespace.
    Forked(u32),
    /// Sent by the fork, with its PID in the jail's PID namespace.
    Confined(u32),
    Error(String),
}

impl Template {
    pub(crate) async fn start(
        started_init: StartedInit,
        command: Command,
        mut shutdown: watch::Receiver<bool>,
    ) -> Result<Self> {
        let init = Channel::new(started_init.socket);
        let (control, peer_end) = Socket::pair()?;
        let (pid, process) = init
            .spawn(command, Some(peer_end), Confinement::default(), &[])
            .await?;
        let channel = Arc::clone(&init);
        let (drop_sender, mut drop_receiver) = watch::channel(());
        tokio::spawn(async move {
            tokio::select! {
                _ = drop_receiver.changed() => {}
                _ = shutdown.wait_for(|requested| *requested) => channel.close(),
            }
        });
        Ok(Self {
            init,
            pid,
            process,
            control,
            ready: OnceCell::new(),
            drop_sender,
        })
    }

    /// Forks a *staged template*: a template that also holds the memory windows read from `stream`
    /// (`staging.py` describes the format). Its forks share those pages. A jail's cgroup is never
    /// charged for them, and polling counts them only once a single process maps them, so the
    /// caller must bound the stream's size.
    ///
    /// Returns before `stream` is read. [`Self::wait_until_ready`] of the result resolves at EOF, or fails for
    /// an invalid window. The result may outlive `self`.
    pub async fn fork_staged(&self, stream: OwnedFd) -> Result<Self> {
        self.wait_until_ready().await?;
        let (control, peer_end) = Socket::pair()?;
        self.control
            .send(&STAGE_REQUEST, &[peer_end.as_fd(), stream.as_fd()])
            .await
            .map_err(|_| Error::TemplateTerminated)?;
        drop((peer_end, stream));
        let report = tokio::time::timeout(START_TIMEOUT, control.receive()).await;
        let Some((TemplateReport::Forked(pid), _)) =
            report.context(STAGE_STEP)?.context(STAGE_STEP)?
        else {
            return Err(Error::TemplateTerminated);
        };
        let (pid, process) = self
            .init
            .call_and_watch(Request::Watch { pid }, &[])
            .await?;
        // The process waits for this acknowledgement, so `pid` cannot have been reused.
        control.send(&(), &[]).await.context(STAGE_STEP)?;
        Ok(Self {
            init: Arc::clone(&self.init),
            pid,
            process,
            control,
            ready: OnceCell::new(),
            drop_sender: self.drop_sender.clone(),
        })
    }

    /// Resolves when the template has called `serve_forks()`, or has failed before that.
    pub async fn wait_until_ready(&self) -> Result<()> {
        self.anonymous_bytes().await.map(drop)
    }

    /// The anonymous memory that a new fork shares with the template.
    pub(crate) async fn anonymous_bytes(&self) -> Result<u64> {
        let receive_first_report = || async {
            let step = "start the template";
            match self.control.receive().await.context(step)? {
                Some((TemplateReport::Ready(bytes), _)) => Ok(bytes),
                Some((TemplateReport::Error(cause), _)) => Err(Error::failed(step, cause)),
                _ => Err(Error::failed(
                    step,
                    format!("it exited with {}", self.wait_for_exit().await),
                )),
            }
        };
        self.ready.get_or_init(receive_first_report).await.clone()
    }

    pub async fn wait_for_exit(&self) -> Exit {
        self.process.wait().await
    }

    /// Returns the fork's PID in the jail, and a subscription to its exit.
    pub(crate) async fn fork(
        &self,
        stdio: &Stdio,
        namespaces: &[OwnedFd],
        procs_files: &[OwnedFd],
        confinement: &Confinement,
        cwd: &Path,
    ) -> Result<(u32, ExitWatch)> {
        let (reports, peer_end) = Socket::pair()?;
        let mut descriptors = vec![peer_end.as_fd()];
        descriptors.extend(stdio.descriptors());
        descriptors.extend(namespaces.iter().chain(procs_files).map(AsFd::as_fd));
        let request = ForkRequest {
            namespaces: namespaces.len(),
            cwd,
            confinement,
        };
        self.control
            .send(&request, &descriptors)
            .await
            .map_err(|_| Error::TemplateTerminated)?;
        drop(peer_end);
        tokio::time::timeout(START_TIMEOUT, self.receive_fork_reports(reports))
            .await
            .context(FORK_STEP)?
    }

    /// The fork's parent exits only when `reports` is closed, so the fork cannot be reaped before
    /// the template's init watches it.
    async fn receive_fork_reports(&self, reports: Socket) -> Result<(u32, ExitWatch)> {
        let (mut pid, mut fork) = (None, None::<ExitWatch>);
        loop {
            if let Some(pid) = pid
                && let Some(fork) = fork.take()
            {
                return Ok((pid, fork));
            }
            let fork_exit = async {
                match &fork {
                    Some(fork) => fork.wait().await,
                    None => std::future::pending().await,
                }
            };
            let report = tokio::select! {
                biased;
                report = reports.receive() => report.context(FORK_STEP)?,
                exit = fork_exit => {
                    // A final report may still be queued on the socket.
                    reports.close();
                    let report = reports.receive().await.context(FORK_STEP)?;
                    Some(report.ok_or_else(|| Error::failed(FORK_STEP, format!("the fork exited with {exit}")))?)
                }
            };
            match report {
                Some((TemplateReport::Forked(pid), _)) => {
                    let watch_result = self.init.call_and_watch(Request::Watch { pid }, &[]).await;
                    fork = Some(watch_result.map_err(|_| Error::TemplateTerminated)?.1);
                }
                Some((TemplateReport::Confined(jail_pid), _)) => pid = Some(jail_pid),
                Some((TemplateReport::Error(cause), _)) => {
                    return Err(Error::failed(FORK_STEP, cause));
                }
                _ => return Err(Error::TemplateTerminated),
            }
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // The idle fork, which waits for the next request, exits when the control socket closes.
        if !self.process.has_exited() {
            self.init.notify(Request::Signal {
                pid: self.pid,
                signal: libc::SIGKILL,
                to_group: false,
            });
        }
    }
}
