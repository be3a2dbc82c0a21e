//! Connects to a process that becomes a kernel: a new one, or one that is thawed from a checkpoint.

use std::sync::Arc;
use std::time::Duration;

use cellblock_jail::Stdio;
use cellblock_model::{Error, ErrorKind, IoContext, Result};
use cellblock_wire::{Channel, Receiver, Sender};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::control::{ControlRequest, ControlSocket, Loss, await_response};
use super::endpoint::Endpoint;
use super::jail::{KernelJail, KernelProcess, SIGKILL, SharedProcess};
use super::kernel::KernelConnection;
use super::pipe::{OutputPipes, generate_fence};
use super::reader::KernelOutputReader;
use super::router::MessageRouter;
use super::spec::{InterruptMode, KernelSpec};
use super::subscribers::build_server_message;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const THAW_TIMEOUT: Duration = Duration::from_secs(30);
const KERNEL_INFO_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const MAX_STDERR_EXCERPT_BYTES: usize = 2000;

/// The server's ends of a kernel's descriptors, before the process has connected.
///
/// The caller spawns the process with the [`Stdio`] from [`Self::prepare`], and then calls one of
/// the `connect_` methods.
pub struct KernelLaunch {
    jail: Arc<dyn KernelJail>,
    router: Arc<MessageRouter>,
    endpoint: Endpoint,
    control: ControlSocket,
    pipes: OutputPipes,
}

impl KernelLaunch {
    pub fn prepare(jail: Arc<dyn KernelJail>, router: Arc<MessageRouter>) -> Result<(Self, Stdio)> {
        let (pipes, [stdout, stderr]) = OutputPipes::open(generate_fence(), jail.get_owner())
            .context("create a kernel's pipes")?;
        let (control, stdin) = ControlSocket::open(router.redactor.clone())
            .context("create a kernel's control socket")?;
        let launch = Self {
            endpoint: Endpoint::new(&*jail)?,
            jail,
            router,
            control,
            pipes,
        };
        Ok((
            launch,
            Stdio {
                stdin,
                stdout,
                stderr,
            },
        ))
    }

    /// Writes a Jupyter connection file, and returns the `argv` of `spec` with its path substituted.
    pub fn write_connection_file(&self, spec: &KernelSpec) -> Result<Vec<String>> {
        let path = self.endpoint.write_connection_file();
        let path = path.context("write a connection file")?;
        let substitute = |argument: &String| argument.replace("{connection_file}", &path);
        Ok(spec.argv.iter().map(substitute).collect())
    }

    /// Connects to a kernel that was started from `spec`. Kills the process on failure.
    pub async fn connect_external(
        mut self,
        process: SharedProcess,
        spec: &KernelSpec,
    ) -> Result<KernelConnection> {
        let handshake = async {
            let (sender, mut receiver) = self.endpoint.connect(spec.interrupt_mode).await?;
            let info = request_kernel_info(&sender, &mut receiver).await?;
            Ok((sender, receiver, info))
        };
        let (sender, receiver, info) = run_handshake(&*process, START_TIMEOUT, handshake)
            .await
            .map_err(|cause| abort_launch(&*process, &mut self.pipes, &self.router, &cause))?;
        // Start-up output belongs to no cell.
        self.pipes.stdout.drain();
        self.pipes.stderr.drain();
        Ok(KernelConnection {
            reader: KernelOutputReader::spawn(receiver, self.pipes, self.router.clone()),
            jail: self.jail,
            router: self.router,
            interrupt_mode: spec.interrupt_mode,
            control: None,
            process,
            info,
            sender,
        })
    }

    /// Connects to the built-in Python kernel. Kills the process on failure.
    pub async fn connect_python(self, process: SharedProcess) -> Result<KernelConnection> {
        let (connection, _) = self.connect(process, START_TIMEOUT).await?;
        Ok(connection)
    }

    /// Connects to the kernel that a checkpoint is forking. Also returns what did not come back.
    pub(crate) async fn connect_thawed(mut self) -> Result<(KernelConnection, Vec<Loss>)> {
        let thawed = timeout(THAW_TIMEOUT, self.control.complete_thaw(&*self.jail)).await;
        let cause = match thawed {
            Ok(Ok(pid)) => {
                let process = self.jail.watch_process(pid).await?;
                return self.connect(process, THAW_TIMEOUT).await;
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it took more than {THAW_TIMEOUT:?}"),
        };
        Err(ErrorKind::Internal
            .with_message(format!("the checkpoint could not be thawed: {cause}")))
    }

    async fn connect(
        mut self,
        process: SharedProcess,
        time_limit: Duration,
    ) -> Result<(KernelConnection, Vec<Loss>)> {
        #[derive(Deserialize)]
        struct ConnectResponse {
            info: Box<RawValue>,
            lost: Vec<Loss>,
        }
        let fence = hex::encode(self.pipes.fence);
        let handshake = async {
            let request = ControlRequest::Connect {
                prefix: &self.endpoint.prefix,
                key: self.endpoint.key.as_str(),
                fence: &fence,
            };
            let exchange = async {
                self.control.send(&request, &[]).await?;
                self.control.read_response::<ConnectResponse>(None).await
            };
            let response = await_response(&*process, time_limit, exchange).await;
            let response = response.map_err(|error| ErrorKind::Internal.with_message(error))?;
            let (sender, mut receiver) = self.endpoint.connect(InterruptMode::Signal).await?;
            while receiver.recv().await?.1.msg_type() != "iopub_welcome" {}
            Ok((response, sender, receiver))
        };
        let (response, sender, receiver) = run_handshake(&*process, time_limit, handshake)
            .await
            .map_err(|cause| abort_launch(&*process, &mut self.pipes, &self.router, &cause))?;
        let connection = KernelConnection {
            reader: KernelOutputReader::spawn(receiver, self.pipes, self.router.clone()),
            jail: self.jail,
            router: self.router,
            interrupt_mode: InterruptMode::Signal,
            control: Some(self.control),
            info: response.info.into(),
            process,
            sender,
        };
        Ok((connection, response.lost))
    }
}

/// Repeats `kernel_info_request` until IOPub also delivers a message, since nothing else shows
/// that a ZeroMQ subscription has taken effect.
async fn request_kernel_info(sender: &Sender, receiver: &mut Receiver) -> Result<Arc<RawValue>> {
    let (mut info, mut is_subscribed) = (None, false);
    loop {
        let request = build_server_message("kernel_info_request", &json!({}));
        sender.send(Channel::Shell, request)?;
        while let Ok(received) = timeout(KERNEL_INFO_RETRY_INTERVAL, receiver.recv()).await {
            match received? {
                (Channel::Iopub, _) => is_subscribed = true,
                (_, reply) => info = Some(reply.content),
            }
            if let Some(info) = info.take_if(|_| is_subscribed) {
                return Ok(info.into());
            }
        }
    }
}

/// Awaits `handshake`, unless `process` exits or `time_limit` elapses first.
async fn run_handshake<T>(
    process: &dyn KernelProcess,
    time_limit: Duration,
    handshake: impl Future<Output = Result<T>>,
) -> Result<T> {
    let cause = tokio::select! {
        biased;
        exit = process.wait() => format!("it ended with {exit}"),
        result = timeout(time_limit, handshake) => match result {
            Ok(result) => return result,
            Err(_) => format!("it took more than {time_limit:?}"),
        },
    };
    Err(ErrorKind::Internal.with_message(cause))
}

/// Kills the process group, and returns an error that quotes the end of its redacted stderr.
fn abort_launch(
    process: &dyn KernelProcess,
    pipes: &mut OutputPipes,
    router: &MessageRouter,
    cause: &Error,
) -> Error {
    process.signal_group(SIGKILL);
    let stderr = router.redactor.redact_text(pipes.stderr.drain());
    let start = stderr.ceil_char_boundary(stderr.len().saturating_sub(MAX_STDERR_EXCERPT_BYTES));
    let message = format!("the kernel did not start: {cause}\n{}", &stderr[start..]);
    ErrorKind::Internal.with_message(message.trim_end())
}
