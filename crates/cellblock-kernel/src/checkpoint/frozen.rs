//! A frozen copy of a kernel, from which any number of kernels can be thawed.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use cellblock_image::FrozenProcess;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{ErrorKind, Result};
use futures_util::FutureExt;
use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::connection::{
    ControlError, KernelConnection, KernelJail, KernelLaunch, Loss, MessageRouter, SIGCONT,
    SIGKILL, SharedProcess,
};

/// The process is killed when this is dropped.
pub(crate) struct FrozenCheckpoint {
    pub(super) process: SharedProcess,
    /// Locked for as long as an image is being written.
    pub(super) channel: Arc<Mutex<FrozenProcess>>,
    pub(super) jail: Weak<dyn KernelJail>,
    pub(super) pid: u32,
    pub(super) origin: CheckpointOrigin,
}

/// The kernel's condition when a checkpoint was taken. An image of the checkpoint stores it.
#[derive(Clone, Copy, Deserialize, serde::Serialize)]
pub(crate) struct CheckpointOrigin {
    pub(super) taken_at: Timestamp,
    /// Whether it had Python threads or asyncio tasks, which change it between cells.
    pub(super) has_background_work: bool,
}

/// Keeps every thread of a kernel stopped at its checkpoint, until this is dropped.
pub(crate) struct KernelPause {
    _socket: UnixStream,
}

impl FrozenCheckpoint {
    pub(crate) async fn take(
        kernel: &mut KernelConnection,
        should_pause: bool,
    ) -> Result<(Self, Option<KernelPause>), ControlError> {
        #[derive(Deserialize)]
        struct CheckpointResponse {
            has_background_work: bool,
        }
        let fail = |error: &dyn std::fmt::Display| ControlError::Failed {
            kind: "the checkpoint did not start".into(),
            message: error.to_string(),
        };
        let (socket, kernel_end) = UnixStream::pair().map_err(|error| fail(&error))?;
        let (pause, pause_end) = should_pause
            .then(UnixStream::pair)
            .transpose()
            .map_err(|error| fail(&error))?
            .unzip();
        let taken_at = Timestamp::now();
        let response: CheckpointResponse = {
            let attached: Vec<_> = [kernel_end].into_iter().chain(pause_end).collect();
            kernel
                .request_checkpoint(&attached.iter().map(AsFd::as_fd).collect::<Vec<_>>())
                .await?
        };
        // The greeting also shows that the copy has released the kernel's locks and ports.
        let channel = run_blocking(move || FrozenProcess::connect(socket))
            .await
            .map_err(|error| fail(&error))?;
        let process = kernel
            .jail
            .watch_process(channel.get_pid())
            .await
            .map_err(|error| fail(&error))?;
        let origin = CheckpointOrigin {
            taken_at,
            has_background_work: response.has_background_work,
        };
        Ok((
            Self::new(&kernel.jail, process, channel, origin),
            pause.map(|socket| KernelPause { _socket: socket }),
        ))
    }

    pub(super) fn new(
        jail: &Arc<dyn KernelJail>,
        process: SharedProcess,
        channel: FrozenProcess,
        origin: CheckpointOrigin,
    ) -> Self {
        let pid = channel.get_pid();
        jail.checkpoint_processes()
            .lock()
            .insert(pid, process.clone());
        Self {
            process,
            channel: Arc::new(Mutex::new(channel)),
            jail: Arc::downgrade(jail),
            pid,
            origin,
        }
    }

    pub(crate) fn has_background_work(&self) -> bool {
        self.origin.has_background_work
    }

    /// Starts a kernel in the checkpoint's state. Also returns what did not come back.
    /// The previous kernel must have exited, since the new one takes its PID, locks and ports.
    pub(crate) async fn thaw(
        &self,
        router: Arc<MessageRouter>,
        end_threads: bool,
    ) -> Result<(KernelConnection, Vec<Loss>)> {
        let jail = self
            .jail
            .upgrade()
            .ok_or_else(|| ErrorKind::Conflict.with_message("its jail has ended"))?;
        let (launch, stdio) = KernelLaunch::prepare(jail, router)?;
        // A cell may have stopped it.
        self.process.signal(SIGCONT);
        let channel = self.channel.lock().await;
        let requested = channel.request_thaw(
            [
                stdio.stdin.as_fd(),
                stdio.stdout.as_fd(),
                stdio.stderr.as_fd(),
            ],
            end_threads,
        );
        requested.map_err(|error| ErrorKind::Conflict.with_message(error))?;
        drop(stdio);
        launch.connect_thawed().await
    }

    /// The process runs in the session's jail, so a cell can kill it.
    pub(crate) fn has_exited(&self) -> bool {
        self.process.wait().now_or_never().is_some()
            || self
                .channel
                .try_lock()
                .is_ok_and(|channel| channel.has_exited())
    }

    /// Returns once its memory has been freed.
    pub(crate) async fn kill(self) {
        self.process.signal(SIGKILL);
        self.process.wait().await;
    }
}

impl Drop for FrozenCheckpoint {
    fn drop(&mut self) {
        if let Some(jail) = self.jail.upgrade() {
            jail.checkpoint_processes().lock().remove(&self.pid);
        }
        self.process.signal(SIGKILL);
    }
}
