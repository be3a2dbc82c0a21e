//! `/api/sessions`. A Jupyter session binds a notebook's path to a kernel.
//!
//! The bindings are stored in the kernel's session, so they have the same lifetime.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json};
use cellblock_manager::{
    Caller, ErrorKind, KernelHandle, Manager, NotebookBinding, Result, SessionHandle,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::JupyterResult;
use super::extract::{JupyterCaller, PathId};
use super::kernels::{KernelModel, NewKernel, check_may_delete, list_accessible_kernels};
use crate::http::{
    ApiResult, BodyKeys, JsonBody, NameKind, Paginator, Routes, RoutingKey, parse_routing_fields,
};

/// HMAC input: stored bindings are signed with it.
const SIGNATURE_PURPOSE: &str = "jupyter_sessions";

/// Held while bindings change, so that two tabs that open the same notebook share one kernel.
type BindingLock = Arc<tokio::sync::Mutex<()>>;

pub(super) fn routes() -> Routes {
    let lock = Extension(BindingLock::default());
    let collection = get(list_sessions).post(create_session).layer(lock.clone());
    let item = get(get_session)
        .patch(update_session)
        .delete(delete_session)
        .layer(lock);
    Routes::keyed_by(RoutingKey::Body(extract_routing_keys))
        .route("/api/sessions", collection)
        .merge(Routes::keyed_by(RoutingKey::PathId).route("/api/sessions/{id}", item))
}

fn extract_routing_keys(_: &HeaderMap, body: &[u8]) -> BodyKeys {
    let SessionRequest { path, kernel, .. } = parse_routing_fields(body);
    BodyKeys::for_session(kernel.and_then(|kernel| kernel.id).as_deref())
        .with_name(NameKind::NotebookPath, path)
}

struct Notebook(NotebookBinding);

#[derive(Default, Deserialize)]
struct SessionRequest {
    path: Option<String>,
    name: Option<String>,
    r#type: Option<String>,
    kernel: Option<KernelRequest>,
}

#[derive(Default, Deserialize)]
struct KernelRequest {
    id: Option<String>,
    #[serde(flatten)]
    new: NewKernel,
}

impl Notebook {
    fn build_model(&self, kernel: &KernelHandle) -> Value {
        let NotebookBinding {
            id,
            path,
            name,
            r#type,
            ..
        } = &self.0;
        json!({
            "id": id, "path": path, "name": name, "type": r#type,
            "kernel": KernelModel::from(kernel),
            "notebook": {"path": path, "name": name},
        })
    }

    fn encode_claims(&self, caller: &Caller) -> String {
        json!([caller.name(), self.0.kernel, self.0.id, self.0.path]).to_string()
    }

    fn sign(&mut self, manager: &Manager, caller: &Caller) {
        self.0.signature = manager.sign(SIGNATURE_PURPOSE, &self.encode_claims(caller));
    }

    /// Whether `caller` created this binding, so that no caller can redirect another's notebook to
    /// its own kernel. A session token needs no check, because it can access only one kernel.
    fn is_visible_to(&self, manager: &Manager, caller: &Caller) -> bool {
        caller.session().is_some()
            || manager.verify(
                SIGNATURE_PURPOSE,
                &self.encode_claims(caller),
                &self.0.signature,
            )
    }

    fn rename(&mut self, request: &mut SessionRequest) {
        let fields = [
            (&mut self.0.path, &mut request.path),
            (&mut self.0.name, &mut request.name),
            (&mut self.0.r#type, &mut request.r#type),
        ];
        for (field, value) in fields {
            if let Some(value) = value.take() {
                *field = value;
            }
        }
    }

    /// Binds the notebook to the kernel `request.id`, or else to a new kernel.
    async fn bind_to_kernel(
        &mut self,
        manager: &Manager,
        caller: &Caller,
        request: KernelRequest,
    ) -> Result<KernelHandle> {
        let kernel = match &request.id {
            Some(id) => manager.get_session(caller, id)?.get_kernel(None)?,
            None => request.new.start(manager, caller).await?,
        };
        self.0.kernel = kernel.session().id().into();
        self.sign(manager, caller);
        let stored = store_binding(&kernel, &self.0.id, Some(self)).await;
        if stored.is_err() && request.id.is_none() {
            kernel.session().delete().await?;
        }
        stored.map(|()| kernel)
    }
}

fn list_notebooks(kernel: &KernelHandle) -> Vec<Notebook> {
    let state = kernel.session().adapter_state();
    state.notebooks.iter().cloned().map(Notebook).collect()
}

/// Replaces the kernel's binding `id` with `notebook`, or removes it.
async fn store_binding(kernel: &KernelHandle, id: &str, notebook: Option<&Notebook>) -> Result<()> {
    let updating = kernel.session().update_adapter_state(|state| {
        state.notebooks.retain(|binding| binding.id != id);
        state
            .notebooks
            .extend(notebook.map(|notebook| notebook.0.clone()));
    });
    updating.await
}

/// Removes binding `id`. If it is the last one and this API created the kernel, deletes the kernel.
async fn release_binding(kernel: &KernelHandle, id: &str) -> Result<()> {
    match check_may_delete(kernel.session()) {
        Ok(()) if list_notebooks(kernel).len() == 1 => kernel.session().delete().await,
        _ => store_binding(kernel, id, None).await,
    }
}

fn list_visible(
    manager: &Manager,
    caller: &Caller,
) -> impl Iterator<Item = (Notebook, KernelHandle)> + use<> {
    let bindings = list_accessible_kernels(manager, caller).flat_map(|kernel| {
        list_notebooks(&kernel)
            .into_iter()
            .map(move |notebook| (notebook, kernel.clone()))
    });
    let (manager, caller) = (manager.clone(), caller.clone());
    bindings.filter(move |(notebook, _)| notebook.is_visible_to(&manager, &caller))
}

fn find_by_id(manager: &Manager, caller: &Caller, id: &str) -> Result<(Notebook, KernelHandle)> {
    let missing =
        || ErrorKind::NotFound.with_message(format!("there is no Jupyter session {id:.64}"));
    list_visible(manager, caller)
        .find(|(notebook, _)| notebook.0.id == id)
        .ok_or_else(missing)
}

fn find_by_path(
    manager: &Manager,
    caller: &Caller,
    path: &str,
) -> Option<(Notebook, KernelHandle)> {
    list_visible(manager, caller).find(|(notebook, _)| notebook.0.path == path)
}

pub(crate) fn find_session_by_path(
    manager: &Manager,
    caller: &Caller,
    path: &str,
) -> Option<SessionHandle> {
    find_by_path(manager, caller, path).map(|(_, kernel)| kernel.session().clone())
}

async fn list_sessions(
    State(manager): State<Manager>,
    JupyterCaller(caller): JupyterCaller,
    paginator: Paginator,
) -> Response {
    let local_items = list_visible(&manager, &caller)
        .map(|(notebook, kernel)| (kernel.session().cursor(), notebook.build_model(&kernel)));
    paginator.respond_with_all(local_items, Json).await
}

async fn get_session(
    State(manager): State<Manager>,
    JupyterCaller(caller): JupyterCaller,
    PathId(id): PathId,
) -> JupyterResult<Json<Value>> {
    let (notebook, kernel) = find_by_id(&manager, &caller, &id)?;
    Ok(Json(notebook.build_model(&kernel)))
}

async fn create_session(
    State(manager): State<Manager>,
    Extension(lock): Extension<BindingLock>,
    JupyterCaller(caller): JupyterCaller,
    body: ApiResult<JsonBody<SessionRequest>>,
) -> JupyterResult<impl IntoResponse> {
    let JsonBody(mut request) = body?;
    if request.path.is_none() {
        return Err(ErrorKind::Invalid.with_message("path is missing").into());
    }
    let mut notebook = Notebook(NotebookBinding {
        id: manager.generate_id(),
        r#type: "notebook".into(),
        ..NotebookBinding::default()
    });
    notebook.rename(&mut request);
    let _guard = lock.lock().await;
    let existing = find_by_path(&manager, &caller, &notebook.0.path);
    let (notebook, kernel) = match existing {
        Some(existing) => existing,
        None => {
            let kernel = notebook
                .bind_to_kernel(&manager, &caller, request.kernel.unwrap_or_default())
                .await?;
            (notebook, kernel)
        }
    };
    let location = format!("/api/sessions/{}", notebook.0.id);
    Ok((
        StatusCode::CREATED,
        [(LOCATION, location)],
        Json(notebook.build_model(&kernel)),
    ))
}

async fn update_session(
    State(manager): State<Manager>,
    Extension(lock): Extension<BindingLock>,
    JupyterCaller(caller): JupyterCaller,
    PathId(id): PathId,
    body: ApiResult<JsonBody<SessionRequest>>,
) -> JupyterResult<Json<Value>> {
    let JsonBody(mut request) = body?;
    let _guard = lock.lock().await;
    let (mut notebook, mut kernel) = find_by_id(&manager, &caller, &id)?;
    notebook.rename(&mut request);
    let is_different_kernel = |request: &KernelRequest| match &request.id {
        Some(id) => *id != notebook.0.kernel,
        None => request.new.name.is_some(),
    };
    match request.kernel.filter(is_different_kernel) {
        Some(request) => {
            let next = notebook.bind_to_kernel(&manager, &caller, request).await?;
            release_binding(&std::mem::replace(&mut kernel, next), &id).await?;
        }
        None => {
            notebook.sign(&manager, &caller);
            store_binding(&kernel, &id, Some(&notebook)).await?;
        }
    }
    Ok(Json(notebook.build_model(&kernel)))
}

async fn delete_session(
    State(manager): State<Manager>,
    Extension(lock): Extension<BindingLock>,
    JupyterCaller(caller): JupyterCaller,
    PathId(id): PathId,
) -> JupyterResult<StatusCode> {
    let _guard = lock.lock().await;
    release_binding(&find_by_id(&manager, &caller, &id)?.1, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
