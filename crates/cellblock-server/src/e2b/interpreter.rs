//! The code interpreter's `/execute` route.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use cellblock_manager::commands::CommandStatus;
use cellblock_manager::output::{Entry, Follower};
use cellblock_manager::{
    Cell, Execution, KernelHandle, NoticeCode, PYTHON_KERNEL, Profile, SessionHandle, Status,
};
use futures_util::stream;
use serde::Deserialize;
use tokio::time::timeout_at;

use super::access::{RunningSandbox, SANDBOX_ID_HEADER, fail_on_token_expiry};
use super::contexts::Context;
use super::error::{E2bBody, E2bError, E2bResult};
use super::output::OutputEncoder;
use super::processes::ScopedCommand;
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{JsonBody, NO_BUFFERING_HEADER, Routes, RoutingKey};

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER)).route("/execute", post(execute_code))
}

#[derive(Deserialize)]
struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

/// Dropping a `RunningCell` interrupts it. The SDK implements its timeout by closing the
/// connection.
enum RunningCell {
    Kernel(KernelCell),
    Bash(ScopedCommand),
}

struct KernelCell {
    session: SessionHandle,
    execution: Arc<Execution>,
    events: Follower,
    has_ended: bool,
}

impl Drop for KernelCell {
    fn drop(&mut self) {
        if !self.has_ended {
            let (session, execution) = (self.session.clone(), self.execution.clone());
            tokio::spawn(async move { session.cancel(execution.id()).await });
        }
    }
}

async fn execute_code(
    State(e2b): State<E2bState>,
    RunningSandbox(sandbox): RunningSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<ExecuteRequest>>,
) -> E2bResult<Response> {
    let context = match (&request.context_id, request.language.as_deref()) {
        (Some(_), Some(_)) => {
            return Err(E2bError::invalid(
                "context_id and language cannot both be set",
            ));
        }
        (Some(id), None) => Context::find_by_id(&sandbox, id)?,
        (None, language) => Context::find_by_language(&e2b, &sandbox, language).await?,
    };
    let cell = match context {
        Context::Kernel(kernel) => {
            RunningCell::Kernel(submit_cell(&e2b, &sandbox, kernel, request).await?)
        }
        Context::Bash(shell) => {
            let env = sandbox.build_env(request.env_vars);
            RunningCell::Bash(shell.run(&sandbox, request.code, env).await?)
        }
    };
    let caller = sandbox.session.caller().clone();
    let lines = stream::unfold(
        Some((cell, OutputEncoder::default(), sandbox)),
        async |state| {
            let (mut cell, mut encoder, sandbox) = state?;
            if cell.wait_for_output(&mut encoder).await {
                return Some((Ok(encoder.take()), Some((cell, encoder, sandbox))));
            }
            cell.finish(&mut encoder).await;
            // The SDK treats a clean end as success. After a broken stream, it checks the sandbox's
            // health.
            let killed = sandbox
                .is_killed()
                .then(|| E2bError::not_running(sandbox.session.id()));
            Some((killed.map_or_else(|| Ok(encoder.take()), Err), None))
        },
    );
    let headers = [
        (CONTENT_TYPE.as_str(), "application/x-ndjson"),
        NO_BUFFERING_HEADER,
    ];
    Ok((
        headers,
        Body::from_stream(fail_on_token_expiry(lines, &caller)),
    )
        .into_response())
}

async fn submit_cell(
    e2b: &E2bState,
    sandbox: &Sandbox,
    kernel: KernelHandle,
    request: ExecuteRequest,
) -> E2bResult<KernelCell> {
    let mut cell = Cell::new(request.code);
    if kernel.get_info().kernel == PYTHON_KERNEL {
        (cell.env, cell.adapter) = (sandbox.build_env(request.env_vars), Some("e2b"));
    } else {
        cell.env = request.env_vars.unwrap_or_default();
    }
    // The SDK does not send its timeout, so use the ceiling.
    if sandbox.session.settings().profile != Profile::Strict {
        cell.timeout_s = Some(e2b.manager.config().ceilings.timeout_s);
    }
    let execution = kernel.execute(cell).await?;
    Ok(KernelCell {
        session: sandbox.session.clone(),
        events: execution.follow(None),
        execution,
        has_ended: false,
    })
}

impl RunningCell {
    async fn next(&mut self) -> Option<Entry> {
        match self {
            Self::Kernel(cell) => cell.events.next().await,
            Self::Bash(cell) => cell.output.next().await,
        }
    }

    /// Waits until `encoder` has output to send. Returns false when the cell has ended.
    async fn wait_for_output(&mut self, encoder: &mut OutputEncoder) -> bool {
        while !encoder.is_ready() {
            let entry = match encoder.flush_deadline() {
                Some(flush_deadline) => match timeout_at(flush_deadline, self.next()).await {
                    Ok(entry) => entry,
                    Err(_) => break,
                },
                None => self.next().await,
            };
            match entry {
                Some(entry) => encoder.add_entry(&entry),
                None => return false,
            }
        }
        true
    }

    async fn finish(&mut self, encoder: &mut OutputEncoder) {
        match self {
            Self::Kernel(cell) => {
                let report = cell.execution.wait().await;
                cell.has_ended = true;
                // Omit the wake notice: the client resumed the sandbox itself.
                for notice in report
                    .notices
                    .iter()
                    .filter(|notice| notice.code != NoticeCode::Woken)
                {
                    encoder.push_warning(&notice.message);
                }
                if let Some(error) = report
                    .outputs
                    .error()
                    .filter(|_| report.status != Status::Ok)
                {
                    encoder.push_error(&error.name, &error.value, &error.traceback.join("\n"));
                }
            }
            Self::Bash(cell) => {
                let report = cell.command.get_summary();
                if report.status != CommandStatus::Ok {
                    let code = report.exit_code.unwrap_or_default().to_string();
                    encoder.push_error("ExitCode", &code, &report.reason.unwrap_or_default());
                }
            }
        }
    }
}
