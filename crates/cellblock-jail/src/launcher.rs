//! The server's client of the builder process.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::{getegid, geteuid};
use tokio::process::Child;
use tokio::sync::Mutex;

use crate::backend::InitPlan;
use crate::config::Owner;
use crate::error::{Context, Error, Result};
use crate::privileges::USER_ID;
use crate::protocol::{HELPER_NAME, HelperRole, START_TIMEOUT, receive_ready};
use crate::socket::Socket;

pub(crate) struct Launcher {
    /// The parent user namespace of the template and all jails. The server holds this descriptor so
    /// that the namespace outlives a builder or template that exits.
    namespace: Option<OwnedFd>,
    cgroup_paths: Vec<PathBuf>,
    /// `None` after [`Self::shutdown`].
    builder: Mutex<Option<HelperProcess>>,
}

struct HelperProcess {
    process: Child,
    socket: Socket,
}

/// An init that has reported readiness.
pub(crate) struct StartedInit {
    pub socket: Socket,
    pub pid: u32,
    pub pidfd: OwnedFd,
    pub proc_directory: OwnedFd,
    pub storage_tmpfs: Option<OwnedFd>,
}

impl Launcher {
    pub(crate) async fn start(
        namespace: Option<OwnedFd>,
        cgroup_paths: Vec<PathBuf>,
    ) -> Result<Self> {
        let mut launcher = Self {
            namespace,
            cgroup_paths,
            builder: Mutex::default(),
        };
        launcher.builder = Mutex::new(Some(launcher.start_builder().await?));
        Ok(launcher)
    }

    async fn start_builder(&self) -> Result<HelperProcess> {
        HelperProcess::start(
            HelperRole::Builder {
                cgroup_paths: self.cgroup_paths.clone(),
            },
            self.namespace.as_ref(),
        )
        .await
    }

    pub(crate) async fn start_init(&self, plan: &InitPlan) -> Result<StartedInit> {
        let (socket, peer_end) = Socket::pair()?;
        {
            let mut builder = self.builder.lock().await;
            let builder = builder.as_mut().ok_or(Error::JailTerminated)?;
            if !matches!(builder.process.try_wait(), Ok(None)) {
                tracing::warn!("the jail builder process has exited; restarting it");
                *builder = self.start_builder().await?;
            }
            builder
                .socket
                .send(plan, &[peer_end.as_fd()])
                .await
                .context("send a plan to the builder")?;
        }
        drop(peer_end);
        let (pid, descriptors) = receive_ready(&socket, "build a jail").await?;
        let mut descriptors = descriptors.into_iter();
        match (descriptors.next(), descriptors.next()) {
            (Some(pidfd), Some(proc_directory)) => Ok(StartedInit {
                socket,
                pid,
                pidfd,
                proc_directory,
                storage_tmpfs: descriptors.next(),
            }),
            _ => Err(rustix::io::Errno::MFILE).context("receive a jail's descriptors"),
        }
    }

    /// Waits up to [`START_TIMEOUT`] for every init to exit and the cgroups to be removed.
    pub(crate) async fn shutdown(&self) {
        if let Some(mut builder) = self.builder.lock().await.take() {
            builder.socket.close();
            let _ = tokio::time::timeout(START_TIMEOUT, builder.process.wait()).await;
        }
    }
}

impl HelperProcess {
    async fn start(role: HelperRole<InitPlan>, descriptors: Option<&OwnedFd>) -> Result<Self> {
        let (socket, peer_end) = Socket::pair()?;
        let descriptors: Vec<_> = descriptors.map(AsFd::as_fd).into_iter().collect();
        socket
            .send(&role, &descriptors)
            .await
            .context("send a role to a helper process")?;
        let process = tokio::process::Command::new("/proc/self/exe")
            .arg0(HELPER_NAME)
            .env_clear()
            .current_dir("/")
            .stdin(peer_end)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("start a helper process")?;
        receive_ready(&socket, "start a helper process").await?;
        Ok(Self { process, socket })
    }
}

/// Creates the shared user namespace, which maps the jail user to [`USER_ID`].
pub(crate) async fn create_user_namespace(owner: Option<Owner>) -> Result<OwnedFd> {
    let mut helper = HelperProcess::start(HelperRole::UserNamespace, None).await?;
    let proc_path = PathBuf::from(format!("/proc/{}", helper.process.id().unwrap_or_default()));
    let write_maps = || {
        // UID 0 is mapped so that the builder can run as root and the server can write to a tmpfs
        // created in this namespace. The jails' own namespaces do not map it.
        let (root_map, Owner { uid, gid }) = match owner {
            Some(owner) => ("0 0 1\n", owner),
            None => {
                fs::write(proc_path.join("setgroups"), "deny")?;
                (
                    "",
                    Owner {
                        uid: geteuid().as_raw(),
                        gid: getegid().as_raw(),
                    },
                )
            }
        };
        fs::write(
            proc_path.join("uid_map"),
            format!("{root_map}{USER_ID} {uid} 1\n"),
        )?;
        fs::write(
            proc_path.join("gid_map"),
            format!("{root_map}{USER_ID} {gid} 1\n"),
        )?;
        File::open(proc_path.join("ns/user"))
    };
    let namespace = write_maps()
        .context("write the UID and GID maps of the user namespace")
        .map_err(Error::with_namespace_hint);
    helper.socket.close();
    let _ = helper.process.wait().await;
    Ok(namespace?.into())
}
