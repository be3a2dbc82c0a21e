//! Kernels, kernelspecs and server status. Reading them does not wake a session or reset its idle
//! timer.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use cellblock_manager::{
    Caller, ErrorKind, KernelHandle, KernelSpec, Manager, Metadata, Origin, PYTHON_KERNEL, Result,
    SessionHandle, SettingsRequest,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::error::JupyterResult;
use super::extract::{JupyterCaller, PathId, SelectedKernel};
use crate::http::{ApiResult, JsonBody, Paginator};

#[derive(Clone)]
pub(super) struct StartTime(pub(super) Timestamp);

#[derive(Serialize)]
pub(super) struct KernelModel {
    id: String,
    name: String,
    last_activity: JupyterTimestamp,
    execution_state: &'static str,
    connections: usize,
}

/// Jupyter parses times with `strptime`, which needs a fraction and takes at most six digits.
#[derive(Clone, Copy)]
struct JupyterTimestamp(Timestamp);

impl Serialize for JupyterTimestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.6}", self.0))
    }
}

impl From<&KernelHandle> for KernelModel {
    fn from(kernel: &KernelHandle) -> Self {
        let session = kernel.session().get_info();
        Self {
            id: session.id,
            name: session.settings.kernel,
            // Jupyter culls idle kernels by this field, and `last_active_at` does not advance
            // during a cell.
            last_activity: JupyterTimestamp(if kernel.is_busy() {
                Timestamp::now()
            } else {
                session.last_active_at
            }),
            // A hibernated kernel is idle: its next cell wakes it.
            execution_state: if kernel.is_busy() { "busy" } else { "idle" },
            connections: kernel.count_connections(),
        }
    }
}

#[derive(Default, Deserialize)]
pub(super) struct NewKernel {
    pub(super) name: Option<String>,
    env: Option<BTreeMap<String, String>>,
}

impl NewKernel {
    pub(super) async fn start(self, manager: &Manager, caller: &Caller) -> Result<KernelHandle> {
        let is_alias = |name: &str| name == "python" && !manager.kernel_specs().contains_key(name);
        let name = self.name.filter(|name| !name.is_empty());
        let request = SettingsRequest {
            kernel: name.map(|name| {
                if is_alias(&name) {
                    PYTHON_KERNEL.into()
                } else {
                    name
                }
            }),
            env: self.env,
            ..SettingsRequest::default()
        };
        manager
            .create_with_origin(caller, request, Origin::Jupyter)
            .await?
            .session
            .get_kernel(None)
    }
}

/// Jupyter clients shut kernels down freely ("Shut Down All"), and expect to lose no files. They may
/// therefore delete only the sessions that were created through this API.
pub(super) fn check_may_delete(session: &SessionHandle) -> Result<()> {
    session.caller().require_write()?;
    if matches!(session.adapter_state().origin, Origin::Jupyter) {
        return Ok(());
    }
    let message = "this session was not started as a Jupyter kernel, and shutting it down would delete its files";
    let hint = format!("to delete it, call DELETE /v1/sessions/{}", session.id());
    Err(ErrorKind::Conflict.with_message(message).with_hint(hint))
}

/// Lists every session that `caller` can access. Clients treat an unlisted kernel as dead.
pub(super) fn list_accessible_kernels(
    manager: &Manager,
    caller: &Caller,
) -> impl Iterator<Item = KernelHandle> + use<> {
    let sessions = manager.list_sessions(caller, &Metadata::new(), None, usize::MAX);
    sessions
        .into_iter()
        .filter_map(|session| session.get_kernel(None).ok())
}

pub(super) async fn get_version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub(super) async fn get_status(
    State(manager): State<Manager>,
    Extension(StartTime(started)): Extension<StartTime>,
    JupyterCaller(caller): JupyterCaller,
) -> Json<Value> {
    let kernels: Vec<KernelModel> = list_accessible_kernels(&manager, &caller)
        .map(|kernel| (&kernel).into())
        .collect();
    let last_activity = kernels
        .iter()
        .map(|kernel| kernel.last_activity.0)
        .fold(started, Ord::max);
    Json(json!({
        "started": JupyterTimestamp(started),
        "last_activity": JupyterTimestamp(last_activity),
        "connections": kernels.iter().map(|kernel| kernel.connections).sum::<usize>(),
        "kernels": kernels.len(),
    }))
}

fn build_spec_model(name: &str, spec: &KernelSpec) -> Value {
    json!({
        "name": name,
        // The real `argv` contains host paths, and clients do not need it.
        "spec": {
            "argv": [],
            "env": {},
            "display_name": spec.display_name,
            "language": spec.language,
            "interrupt_mode": spec.interrupt_mode,
            "metadata": {"debugger": false},
        },
        "resources": {},
    })
}

pub(super) async fn list_specs(State(manager): State<Manager>, _: JupyterCaller) -> Json<Value> {
    let specs = manager.kernel_specs().iter();
    let specs: Map<_, _> = specs
        .map(|(name, spec)| (name.clone(), build_spec_model(name, spec)))
        .collect();
    Json(json!({"default": manager.default_kernel(), "kernelspecs": specs}))
}

pub(super) async fn get_spec(
    State(manager): State<Manager>,
    _: JupyterCaller,
    PathId(name): PathId,
) -> JupyterResult<Json<Value>> {
    let missing = || ErrorKind::NotFound.with_message(format!("there is no kernelspec {name:.64}"));
    let spec = manager.kernel_specs().get(&name).ok_or_else(missing)?;
    Ok(Json(build_spec_model(&name, spec)))
}

pub(super) async fn list_kernels(
    State(manager): State<Manager>,
    JupyterCaller(caller): JupyterCaller,
    paginator: Paginator,
) -> Response {
    let local_items = list_accessible_kernels(&manager, &caller)
        .map(|kernel| (kernel.session().cursor(), KernelModel::from(&kernel)));
    paginator.respond_with_all(local_items, Json).await
}

pub(super) async fn create_kernel(
    State(manager): State<Manager>,
    JupyterCaller(caller): JupyterCaller,
    body: ApiResult<JsonBody<NewKernel>>,
) -> JupyterResult<impl IntoResponse> {
    let model = KernelModel::from(&body?.0.start(&manager, &caller).await?);
    let location = format!("/api/kernels/{}", model.id);
    Ok((StatusCode::CREATED, [(LOCATION, location)], Json(model)))
}

pub(super) async fn get_kernel(SelectedKernel(kernel): SelectedKernel) -> Json<KernelModel> {
    Json((&kernel).into())
}

pub(super) async fn delete_kernel(
    SelectedKernel(kernel): SelectedKernel,
) -> JupyterResult<StatusCode> {
    check_may_delete(kernel.session())?;
    kernel.session().delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn interrupt_kernel(
    SelectedKernel(kernel): SelectedKernel,
) -> JupyterResult<StatusCode> {
    kernel.interrupt()?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn restart_kernel(
    SelectedKernel(kernel): SelectedKernel,
) -> JupyterResult<Json<KernelModel>> {
    kernel.restart().await?;
    Ok(Json((&kernel).into()))
}
