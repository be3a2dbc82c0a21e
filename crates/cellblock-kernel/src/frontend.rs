//! The Jupyter messages that the server sends to frontends on a kernel's behalf.
//!
//! The server begins and ends each cell's exchange itself, so that a frontend receives a complete
//! exchange even if the kernel dies during the cell.

use std::collections::BTreeMap;

use cellblock_model::Error;
use cellblock_model::status::Status;
use cellblock_wire::{Channel, Header, Message};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::connection::{FrontendSubscribers, MessageRouter, build_server_message};
use crate::execution::Report;

/// The content of a frontend's `execute_request`.
#[derive(Default, Deserialize)]
pub struct ExecuteRequest {
    pub code: String,
    pub user_expressions: Option<BTreeMap<String, String>>,
    #[serde(default)]
    pub silent: bool,
    store_history: Option<bool>,
    stop_on_error: Option<bool>,
}

impl ExecuteRequest {
    pub(crate) fn increments_execution_count(&self) -> bool {
        !self.silent && self.store_history != Some(false)
    }

    pub(crate) fn stops_on_error(&self) -> bool {
        !self.silent && self.stop_on_error != Some(false)
    }
}

/// Replies to `request` without involving the kernel or its queue.
pub fn send_reply(
    subscribers: &FrontendSubscribers,
    channel: Channel,
    request: &Header,
    content: Value,
) {
    let reply_type = request.msg_type.replace("_request", "_reply");
    subscribers.respond(request, vec![(channel, &reply_type, content)]);
}

/// Rejects `request` with an IOPub `error` and, if its type has a reply, an error reply.
pub fn send_error(
    subscribers: &FrontendSubscribers,
    channel: Channel,
    request: &Header,
    error: &Error,
) {
    let name = error.kind.code();
    let mut traceback = vec![format!("{name}: {error}")];
    traceback.extend(error.hint.clone());
    let mut content = json!({"ename": name, "evalue": error.message, "traceback": traceback});
    let mut messages = vec![(Channel::Iopub, "error", content.clone())];
    let subject = request.msg_type.strip_suffix("_request");
    let reply_type = subject.map(|subject| format!("{subject}_reply"));
    if let Some(reply_type) = &reply_type {
        content["status"] = "error".into();
        content["execution_count"] = Value::Null;
        messages.push((channel, reply_type, content));
    }
    subscribers.respond(request, messages);
}

/// The messages of one cell, from `busy` to `idle`.
pub(crate) struct CellExchange<'a> {
    router: &'a MessageRouter,
    request: Header,
    options: &'a ExecuteRequest,
}

impl<'a> CellExchange<'a> {
    pub(crate) fn begin(
        router: &'a MessageRouter,
        request: Header,
        options: &'a ExecuteRequest,
        code: &str,
        execution_count: u32,
    ) -> Self {
        router.subscribers.publish_cell_busy(&request);
        let exchange = Self {
            router,
            request,
            options,
        };
        if !options.silent {
            exchange.publish(Channel::Iopub, "execute_input", || {
                let code = router.redactor.redact_text(code.to_owned());
                json!({"code": code, "execution_count": execution_count})
            });
        }
        exchange
    }

    /// `is_server_error` says that the server produced the report's error, so frontends lack it.
    pub(crate) fn finish(self, report: &Report, reply: Option<Message>, is_server_error: bool) {
        let server_error = report.outputs.error().filter(|_| is_server_error);
        // A kernel that survived an interrupt has published its own `KeyboardInterrupt`.
        let is_duplicate = report.status == Status::Interrupted && reply.is_some();
        if let Some(error) = server_error.filter(|_| !is_duplicate) {
            // A kernel that replied has also published all but the last entry.
            let start = reply
                .as_ref()
                .map_or(0, |_| error.traceback.len().saturating_sub(1));
            self.publish(Channel::Iopub, "error", || {
                json!({"ename": error.name, "evalue": error.value, "traceback": error.traceback[start..]})
            });
        }
        for notice in &report.notices {
            let build_content =
                || json!({"name": "stderr", "text": format!("{}\n", notice.message)});
            self.publish(Channel::Iopub, "stream", build_content);
        }
        match (reply, server_error) {
            (Some(mut reply), None) => self.router.subscribers.publish(Channel::Shell, || {
                // The kernel was given the count of the next numbered cell.
                if !self.options.increments_execution_count() {
                    set_execution_count(&mut reply, report.execution_count);
                }
                reply
            }),
            (_, error) => self.publish(Channel::Shell, "execute_reply", || {
                let error = error.cloned().unwrap_or_default();
                json!({
                    "status": "error",
                    "execution_count": report.execution_count,
                    "ename": error.name,
                    "evalue": error.value,
                    "traceback": error.traceback,
                })
            }),
        }
        self.router.subscribers.publish_cell_idle(&self.request);
    }

    fn publish(&self, channel: Channel, msg_type: &str, build_content: impl FnOnce() -> Value) {
        self.router.subscribers.publish(channel, || {
            build_server_message(msg_type, &build_content()).with_parent(&self.request)
        });
    }
}

fn set_execution_count(reply: &mut Message, execution_count: Option<u32>) {
    if let Ok(mut content) = reply.parse::<BTreeMap<String, Box<RawValue>>>() {
        let count = to_raw_value(&execution_count).expect("a number is JSON");
        content.insert("execution_count".into(), count);
        reply.content = to_raw_value(&content).expect("a map is JSON");
    }
}
