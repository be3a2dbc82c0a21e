//! A Jupyter frontend's connection to a kernel.
//!
//! Its cells go through the same queue, checks, audit log and rollback as any other.

use std::sync::Arc;

use cellblock_wire::{Channel, Header, Message};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::{Cell, KernelHandle, SessionHandle};
use crate::session::{ActivityGuard, MAX_READ_ONLY_FRONTENDS};
use cellblock_kernel::connection::{Frame, SubscriberId};
use cellblock_kernel::execution::SILENT_METADATA_KEY;
use cellblock_kernel::frontend::{ExecuteRequest, send_error, send_reply};
use cellblock_kernel::supervisor::SupervisorHandle;
use cellblock_model::{ErrorKind, Result};

/// The messages other than cells that reach the kernel. Any other type could run unchecked code.
const FORWARDED_MESSAGE_TYPES: [&str; 8] = [
    "comm_close",
    "comm_info_request",
    "comm_msg",
    "comm_open",
    "complete_request",
    "history_request",
    "inspect_request",
    "is_complete_request",
];

/// Decides whether a `shutdown_request` may delete the session.
pub(super) type ShutdownPolicy = fn(&SessionHandle) -> Result<()>;

pub struct Frontend {
    check_shutdown: ShutdownPolicy,
    kernel: KernelHandle,
    subscriber_id: SubscriberId,
    _read_only_permit: Option<OwnedSemaphorePermit>,
}

impl Frontend {
    pub(super) fn connect(
        kernel: &KernelHandle,
        name: Option<&str>,
        check_shutdown: ShutdownPolicy,
    ) -> Result<Self> {
        let SessionHandle { session, caller } = &kernel.handle;
        let permit = caller.is_read_only().then(|| {
            session
                .read_only_frontend_permits
                .clone()
                .try_acquire_owned()
        });
        let permit = permit.transpose().map_err(|_| {
            ErrorKind::AtCapacity.with_message(format!(
                "the session has its limit of {MAX_READ_ONLY_FRONTENDS} read-only clients"
            ))
        })?;
        // Names are visible in every message. The prefix stops a read-only client from replacing a writer.
        let name = name.map(|name| format!("{} {name}", caller.is_read_only()));
        Ok(Self {
            subscriber_id: kernel.supervisor.subscribers().subscribe(name)?,
            kernel: kernel.clone(),
            check_shutdown,
            _read_only_permit: permit,
        })
    }

    /// The next message for this frontend, or the reason why the connection has closed. Cancel-safe.
    pub async fn receive(&self) -> Result<Arc<Frame>> {
        self.kernel
            .supervisor
            .subscribers()
            .receive(self.subscriber_id)
            .await
    }

    /// An error is delivered as the reply to `message`.
    pub async fn send(&self, channel: Channel, message: Message) {
        let (header, subscribers) = (message.header.clone(), self.kernel.supervisor.subscribers());
        // Message ids are visible on IOPub. A read-only client that reused one could intercept or forge a reply.
        if self.kernel.handle.caller.is_read_only() && subscribers.is_request_pending(&header) {
            return;
        }
        subscribers.register_request(self.subscriber_id, &header);
        if let Err(error) = self.dispatch_message(channel, message).await {
            send_error(subscribers, channel, &header, &error);
        }
    }

    async fn dispatch_message(&self, channel: Channel, message: Message) -> Result<()> {
        use Channel::{Control, Shell, Stdin};
        let KernelHandle { handle, supervisor } = &self.kernel;
        let reply =
            |content| send_reply(supervisor.subscribers(), channel, &message.header, content);
        match (channel, message.msg_type()) {
            (Shell, "execute_request") => self.execute(message).await?,
            (Shell | Control, "kernel_info_request") => {
                self.reply_with_kernel_info(channel, message.header)?
            }
            (Shell | Control, "interrupt_request") => {
                self.kernel.interrupt()?;
                reply(json!({"status": "ok"}));
            }
            (Shell | Control, "shutdown_request")
                if parse_object(&message.content)?["restart"] == true =>
            {
                self.kernel.restart().await?;
                reply(json!({"status": "ok", "restart": true}));
            }
            (Shell | Control, "shutdown_request") => {
                handle.caller.require_write()?;
                (self.check_shutdown)(handle)?;
                reply(json!({"status": "ok", "restart": false}));
                handle.delete().await?;
            }
            (Shell, kind) if FORWARDED_MESSAGE_TYPES.contains(&kind) => {
                let activity = handle.begin_waking_write()?;
                parse_object(&message.content)?;
                parse_object(&message.metadata)?;
                supervisor.submit_frontend_request(message, Box::new(activity))?;
            }
            (Stdin, "input_reply") => {
                handle.caller.require_write()?;
                parse_object(&message.content)?;
                supervisor.send_input_reply(message)?;
            }
            (_, kind) => {
                let message = format!("this kernel does not take {kind:.40} on {channel}");
                return Err(ErrorKind::Invalid.with_message(message));
            }
        }
        Ok(())
    }

    async fn execute(&self, message: Message) -> Result<()> {
        let request: ExecuteRequest = message
            .parse()
            .map_err(|error| ErrorKind::Invalid.with_message(error))?;
        self.kernel.supervisor.check_byte_capacity(&message)?;
        let mut cell = Cell::new(request.code);
        cell.request = Some(message);
        let expressions = request.user_expressions.into_iter().flatten();
        cell.expressions = expressions
            .map(|(_, expression)| expression + "\n")
            .collect();
        if request.silent {
            cell.metadata
                .insert(SILENT_METADATA_KEY.into(), true.into());
        }
        self.kernel.execute(cell).await.map(drop)
    }

    /// Bypasses the queue where possible, because frontends time out within seconds on this request.
    fn reply_with_kernel_info(&self, channel: Channel, request: Header) -> Result<()> {
        let supervisor = self.kernel.supervisor.clone();
        if let Some(info) = build_kernel_info(&supervisor) {
            send_reply(supervisor.subscribers(), channel, &request, info);
            return Ok(());
        }
        // The session is hibernated, and no reply is cached.
        let activity = ActivityGuard::begin_waking(&self.kernel.handle.session)?;
        supervisor.check_capacity()?;
        let acquiring = supervisor.acquire();
        tokio::spawn(async move {
            let _activity = activity;
            let woken = async {
                let mut guard = acquiring.await?;
                guard.ensure_running().await?;
                build_kernel_info(&supervisor).ok_or_else(|| {
                    ErrorKind::Internal.with_message("the kernel sent no valid kernel_info_reply")
                })
            };
            match woken.await {
                Ok(info) => send_reply(supervisor.subscribers(), channel, &request, info),
                Err(error) => send_error(supervisor.subscribers(), channel, &request, &error),
            }
        });
        Ok(())
    }
}

impl Drop for Frontend {
    fn drop(&mut self) {
        self.kernel
            .supervisor
            .subscribers()
            .unsubscribe(self.subscriber_id);
    }
}

fn build_kernel_info(supervisor: &SupervisorHandle) -> Option<Value> {
    let mut info = parse_object(&supervisor.get_kernel_info_reply()?).ok()?;
    info["status"] = "ok".into();
    // Subshells and debuggers would run code outside the session's queue.
    info["supported_features"] = json!([]);
    info["debugger"] = false.into();
    Some(info)
}

/// A kernel ignores a message that it cannot parse, which would block the queue until the timeout.
fn parse_object(json: &RawValue) -> Result<Value> {
    let invalid =
        |error| ErrorKind::Invalid.with_message(format!("the message is malformed: {error}"));
    serde_json::from_str::<Map<_, _>>(json.get())
        .map(Value::Object)
        .map_err(invalid)
}
