//! A running kernel process with its ZeroMQ channels, output pipes and control socket.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use cellblock_jail::Exit;
use cellblock_model::ErrorKind;
use cellblock_wire::{Channel, Message, Sender};
use futures_util::future::OptionFuture;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::control::{
    CONTROL_TIMEOUT, ControlError, ControlRequest, ControlSocket, KernelConfiguration,
    await_response,
};
use super::jail::{KernelJail, SIGINT, SIGKILL, SharedProcess};
use super::pipe::OutputPipe;
use super::reader::{KernelOutputReader, forward_pipes};
use super::router::MessageRouter;
use super::snapshot_writer::SnapshotWriter;
use super::spec::InterruptMode;
use super::subscribers::build_server_message;

pub struct KernelConnection {
    pub(crate) jail: Arc<dyn KernelJail>,
    pub(crate) process: SharedProcess,
    /// The content of its `kernel_info_reply`.
    pub(crate) info: Arc<RawValue>,
    pub(crate) sender: Sender,
    pub(crate) router: Arc<MessageRouter>,
    /// Only the built-in Python kernel has one.
    pub(crate) control: Option<ControlSocket>,
    pub(super) interrupt_mode: InterruptMode,
    pub(super) reader: KernelOutputReader,
}

pub(crate) struct KernelExit {
    pub(crate) status: Exit,
    /// Set if the server disconnected because the kernel violated the wire protocol.
    pub(crate) protocol_violation: Option<String>,
    /// What `faulthandler` wrote about a fatal signal.
    pub(crate) crash_report: String,
}

impl KernelConnection {
    /// Does nothing for a kernel without a control socket, which is configured when it is spawned.
    pub async fn configure(
        &mut self,
        configuration: &KernelConfiguration,
    ) -> Result<(), ControlError> {
        if self.control.is_none() {
            return Ok(());
        }
        let request = ControlRequest::Configure(configuration);
        self.send_control_request(&request, None, CONTROL_TIMEOUT)
            .await
    }

    /// Configures a new kernel, and kills it if that fails.
    pub async fn configure_or_kill(
        mut self,
        configuration: &KernelConfiguration,
    ) -> cellblock_model::Result<Self> {
        let Err(error) = self.configure(configuration).await else {
            return Ok(self);
        };
        self.kill().await;
        Err(ErrorKind::Internal.with_message(format!("the kernel did not start: {error}")))
    }

    /// Runs a cell without effects, so that the first real cell takes fewer copy-on-write faults.
    pub async fn prefault_pages(&self) {
        if self.control.is_none() {
            return;
        }
        let content = json!({"code": "get_ipython().display_formatter.format(0)", "silent": true});
        let request = build_server_message("execute_request", &content);
        let mut progress = self.router.begin_request(&request.header, None);
        self.send_shell_request(request);
        let _ = timeout(
            CONTROL_TIMEOUT,
            progress.wait_for(|progress| progress.is_idle),
        )
        .await;
        self.router.end_request();
    }

    pub(crate) fn send_shell_request(&self, request: Message) {
        // If the kernel has stopped reading, the request's timeout kills it.
        let _ = self.sender.send(Channel::Shell, request);
    }

    pub(crate) fn interrupt(&self) {
        match self.interrupt_mode {
            InterruptMode::Signal => self.process.signal_group(SIGINT),
            InterruptMode::Message => {
                let request = build_server_message("interrupt_request", &json!({}));
                let _ = self.sender.send(Channel::Control, request);
            }
        }
    }

    /// Resolves when the process has exited or its channels have closed. Cancel-safe.
    pub async fn wait_for_failure(&mut self) {
        let draining = self
            .control
            .as_mut()
            .map(ControlSocket::drain_unsolicited_output);
        tokio::select! {
            Some(never) = OptionFuture::from(draining) => match never {},
            _ = self.process.wait() => {}
            () = self.reader.wait_until_closed() => {}
        }
    }

    /// Not cancel-safe: the next request would read this one's response.
    pub(crate) async fn send_control_request<T: DeserializeOwned>(
        &mut self,
        request: &ControlRequest<'_>,
        writer: Option<&mut SnapshotWriter>,
        time_limit: Duration,
    ) -> Result<T, ControlError> {
        self.exchange_control_messages(request, &[], writer, time_limit)
            .await
    }

    /// Asks for a checkpoint, with the descriptors that [`ControlRequest::Checkpoint`] lists.
    pub(crate) async fn request_checkpoint<T: DeserializeOwned>(
        &mut self,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<T, ControlError> {
        self.exchange_control_messages(
            &ControlRequest::Checkpoint,
            descriptors,
            None,
            CONTROL_TIMEOUT,
        )
        .await
    }

    async fn exchange_control_messages<T: DeserializeOwned>(
        &mut self,
        request: &ControlRequest<'_>,
        descriptors: &[BorrowedFd<'_>],
        writer: Option<&mut SnapshotWriter>,
        time_limit: Duration,
    ) -> Result<T, ControlError> {
        let Some(control) = &mut self.control else {
            let message = "only the python3 kernel can do this";
            return Err(ControlError::Unsupported(message.into()));
        };
        let exchange = async {
            control.send(request, descriptors).await?;
            control.read_response(writer).await
        };
        await_response(&*self.process, time_limit, exchange).await
    }

    /// Kills the kernel and its process group, and routes its remaining output.
    pub(crate) async fn kill(mut self) -> KernelExit {
        self.process.signal_group(SIGKILL);
        self.process.signal(SIGKILL);
        let status = self.process.wait().await;
        let crash_report = self
            .control
            .as_mut()
            .map_or_default(ControlSocket::take_unread_output);
        let (mut pipes, violation) = self.reader.finish().await.unzip();
        if let Some(pipes) = &mut pipes {
            forward_pipes(pipes, &self.router, OutputPipe::drain);
        }
        KernelExit {
            protocol_violation: violation
                .flatten()
                .map(|text| self.router.redactor.redact_text(text)),
            status,
            crash_report,
        }
    }
}
