//! Code contexts. Each is a kernel, or a bash shell if no bash kernel is configured.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{delete, get, post};
use cellblock_manager::{KernelHandle, KernelInfo, MAIN_KERNEL, Origin, PYTHON_KERNEL};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::access::{RunningSandbox, SANDBOX_ID_HEADER};
use super::bash::Shell;
use super::error::{E2bBody, E2bError, E2bParts, E2bResult};
use super::filesystem::{HOME, to_absolute_path};
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{JsonBody, PathParts, Routes, RoutingKey};

const BASH: &str = "bash";

pub(super) fn routes() -> Routes<E2bState> {
    Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER))
        .route("/contexts", get(list_contexts).post(create_context))
        .route("/contexts/{id}", delete(delete_context))
        .route("/contexts/{id}/restart", post(restart_context))
}

pub(super) enum Context {
    Kernel(KernelHandle),
    Bash(Shell),
}

impl Context {
    pub(super) fn find_by_id(sandbox: &Sandbox, id: &str) -> E2bResult<Self> {
        let cwd = sandbox.options.shells.get(id).map(String::as_str);
        if let Some(cwd) = cwd.or((id == BASH).then_some(HOME)) {
            return Ok(Self::Bash(Shell::new(id, cwd)));
        }
        let kernel = sandbox
            .session
            .get_kernel(Some(id).filter(|id| *id != "default"));
        let missing = |_| E2bError::not_found(format!("context {id:.64} not found"));
        kernel.map(Self::Kernel).map_err(missing)
    }

    /// Returns the default context for `language`, starting its kernel on first use.
    pub(super) async fn find_by_language(
        e2b: &E2bState,
        sandbox: &Sandbox,
        language: Option<&str>,
    ) -> E2bResult<Self> {
        let Some(name) = find_kernel_name(e2b, language)? else {
            return Self::find_by_id(sandbox, BASH);
        };
        let session = &sandbox.session;
        // A context that a client created always has a `cwd`.
        let is_default = |kernel: &KernelInfo| kernel.kernel == name && kernel.cwd.is_none();
        Ok(Self::Kernel(
            match session.list_kernels().into_iter().find(is_default) {
                Some(kernel) => session.get_kernel(Some(&kernel.id))?,
                None => session.add_kernel(Some(name), None).await?,
            },
        ))
    }
}

/// Returns the name of the kernel for `language`, or `None` for bash without a kernel.
fn find_kernel_name(e2b: &E2bState, language: Option<&str>) -> E2bResult<Option<String>> {
    let language = language.unwrap_or("python").to_lowercase();
    let language = match language.as_str() {
        "python" => return Ok(Some(PYTHON_KERNEL.into())),
        "js" => "javascript",
        "ts" => "typescript",
        other => other,
    };
    let mut specs = e2b.manager.kernel_specs().iter();
    match specs
        .find(|(name, spec)| *name == language || spec.language.eq_ignore_ascii_case(language))
    {
        Some((name, _)) => Ok(Some(name.clone())),
        None if language == BASH => Ok(None),
        None => Err(E2bError::unsupported(format!(
            "the language \"{language:.64}\" on this server: its operator can add a Jupyter kernel \
             for it under `kernels`"
        ))),
    }
}

fn describe_kernel(e2b: &E2bState, kernel: &KernelInfo) -> Value {
    let spec = e2b.manager.kernel_specs().get(&kernel.kernel);
    let language = spec
        .map_or(&kernel.kernel, |spec| &spec.language)
        .to_lowercase();
    json!({"id": kernel.id, "language": language, "cwd": kernel.cwd.as_deref().unwrap_or(HOME)})
}

fn describe_shell((id, cwd): (&String, &String)) -> Value {
    json!({"id": id, "language": BASH, "cwd": cwd})
}

async fn list_contexts(
    State(e2b): State<E2bState>,
    RunningSandbox(sandbox): RunningSandbox,
) -> Json<Vec<Value>> {
    let kernels = sandbox.session.list_kernels();
    let kernels = kernels.iter().map(|kernel| describe_kernel(&e2b, kernel));
    Json(
        kernels
            .chain(sandbox.options.shells.iter().map(describe_shell))
            .collect(),
    )
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

async fn create_context(
    State(e2b): State<E2bState>,
    RunningSandbox(sandbox): RunningSandbox,
    E2bBody(JsonBody(request)): E2bBody<JsonBody<NewContext>>,
) -> E2bResult<Json<Value>> {
    let cwd = request.cwd.as_deref().map_or(HOME.into(), to_absolute_path);
    if let Some(name) = find_kernel_name(&e2b, request.language.as_deref())? {
        let kernel = sandbox.session.add_kernel(Some(name), Some(cwd)).await?;
        return Ok(Json(describe_kernel(&e2b, &kernel.get_info())));
    }
    let id = Uuid::new_v4().simple().to_string();
    let description = describe_shell((&id, &cwd));
    update_shells(&sandbox, |shells| _ = shells.insert(id, cwd)).await?;
    Ok(Json(description))
}

async fn restart_context(
    RunningSandbox(sandbox): RunningSandbox,
    E2bParts(PathParts(id)): E2bParts<PathParts<String>>,
) -> E2bResult<StatusCode> {
    match Context::find_by_id(&sandbox, &id)? {
        Context::Kernel(kernel) => kernel.restart().await?,
        Context::Bash(shell) => shell.reset(&sandbox).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_context(
    RunningSandbox(sandbox): RunningSandbox,
    E2bParts(PathParts(id)): E2bParts<PathParts<String>>,
) -> E2bResult<StatusCode> {
    match Context::find_by_id(&sandbox, &id)? {
        // The main kernel cannot be removed. A restart has the same effect: the next cell gets an
        // empty context.
        Context::Kernel(kernel) if kernel.get_info().id == MAIN_KERNEL => kernel.restart().await?,
        Context::Kernel(kernel) => kernel.remove().await?,
        Context::Bash(shell) => {
            shell.reset(&sandbox).await?;
            update_shells(&sandbox, |shells| _ = shells.remove(&id)).await?;
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn update_shells(
    sandbox: &Sandbox,
    edit: impl FnOnce(&mut BTreeMap<String, String>),
) -> E2bResult<()> {
    let updating = sandbox.session.update_adapter_state(|state| {
        if let Origin::E2b(options) = &mut state.origin {
            edit(&mut options.shells);
        }
    });
    Ok(updating.await?)
}
