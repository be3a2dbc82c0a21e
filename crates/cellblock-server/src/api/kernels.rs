//! Kernels: interrupt, restart, inspect variables, add and remove.

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::IntoResponse;
use cellblock_manager::{KernelHandle, KernelInfo, Manager, SessionInfo};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::validate_page_size;
use crate::http::{
    ApiError, ApiResult, JsonBody, OpenSession, PathParts, QueryString, Routes, RoutingKey,
};

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(interrupt))
        .routes(routes!(restart))
        .routes(routes!(list_variables))
        .routes(routes!(get_variable))
        .routes(routes!(export_notebook))
        .routes(routes!(list_kernels, add_kernel))
        .routes(routes!(remove_kernel))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct KernelSelector {
    /// By default, the kernel that the session was created with.
    kernel_id: Option<String>,
}

/// Extracts the kernel that the path's `{id}` and the query's `kernel_id` select.
pub(super) struct SelectedKernel(pub(super) KernelHandle);

impl FromRequestParts<Manager> for SelectedKernel {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> ApiResult<Self> {
        let OpenSession(session) = OpenSession::from_request_parts(parts, manager).await?;
        let QueryString(KernelSelector { kernel_id }) =
            QueryString::from_request_parts(parts, manager).await?;
        Ok(Self(session.get_kernel(kernel_id.as_deref())?))
    }
}

/// Interrupts the running cell, if there is one. Queued cells still run.
#[utoipa::path(post, path = "/v1/sessions/{id}/interrupt", params(("id" = String, Path), KernelSelector), responses((status = OK, body = SessionInfo)))]
async fn interrupt(SelectedKernel(kernel): SelectedKernel) -> ApiResult<Json<SessionInfo>> {
    kernel.interrupt()?;
    Ok(Json(kernel.session().get_info()))
}

/// Cancels every cell and clears the variables. Files and packages stay.
#[utoipa::path(post, path = "/v1/sessions/{id}/restart", params(("id" = String, Path), KernelSelector), responses((status = OK, body = SessionInfo)))]
async fn restart(SelectedKernel(kernel): SelectedKernel) -> ApiResult<Json<SessionInfo>> {
    kernel.restart().await?;
    Ok(Json(kernel.session().get_info()))
}

#[derive(Serialize, ToSchema)]
struct VariableList {
    /// Each has `name`, `type`, `summary` and `bytes`.
    #[schema(value_type = Vec<Object>)]
    variables: Box<RawValue>,
}

/// Lists the variables, leaving no trace in the session.
#[utoipa::path(get, path = "/v1/sessions/{id}/variables", params(("id" = String, Path), KernelSelector), responses((status = OK, body = VariableList)))]
async fn list_variables(SelectedKernel(kernel): SelectedKernel) -> ApiResult<Json<VariableList>> {
    Ok(Json(VariableList {
        variables: kernel.list_variables().await?,
    }))
}

#[derive(Deserialize)]
struct VariablePathParameters {
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RowsQuery {
    offset: Option<u64>,
    /// From 1 to 10,000; 100 by default. A page of wide rows is shorter.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
}

/// Describes one variable. A table also has `schema`, `rows`, `total_rows` and `next_offset`.
#[utoipa::path(get, path = "/v1/sessions/{id}/variables/{name}", params(("id" = String, Path), ("name" = String, Path), RowsQuery, KernelSelector), responses((status = OK, body = Object)))]
async fn get_variable(
    SelectedKernel(kernel): SelectedKernel,
    PathParts(parameters): PathParts<VariablePathParameters>,
    QueryString(query): QueryString<RowsQuery>,
) -> ApiResult<Json<Box<RawValue>>> {
    let offset = query.offset.unwrap_or(0);
    let limit = validate_page_size(query.limit, 100, 10_000)? as u64;
    Ok(Json(
        kernel.read_variable(parameters.name, offset, limit).await?,
    ))
}

/// Exports the history, with its outputs, as a notebook.
#[utoipa::path(get, path = "/v1/sessions/{id}/notebook", params(("id" = String, Path), KernelSelector), responses((status = OK, content_type = "application/x-ipynb+json", body = Object)))]
async fn export_notebook(SelectedKernel(kernel): SelectedKernel) -> ApiResult<impl IntoResponse> {
    let notebook = kernel.export_notebook().await?;
    let disposition = format!("attachment; filename=\"{}.ipynb\"", kernel.session().id());
    Ok((
        [
            (CONTENT_TYPE, "application/x-ipynb+json".to_owned()),
            (CONTENT_DISPOSITION, disposition),
        ],
        notebook,
    ))
}

#[derive(Serialize, ToSchema)]
struct KernelList {
    kernels: Vec<KernelInfo>,
}

/// Lists a session's kernels.
#[utoipa::path(get, path = "/v1/sessions/{id}/kernels", params(("id" = String, Path)), responses((status = OK, body = KernelList)))]
async fn list_kernels(OpenSession(session): OpenSession) -> Json<KernelList> {
    Json(KernelList {
        kernels: session.list_kernels(),
    })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct KernelRequest {
    /// The name of a kernelspec; the session's own by default.
    kernel: Option<String>,
    /// A folder that exists, as the session sees it; the workspace by default.
    cwd: Option<String>,
}

/// Starts another kernel in the session's jail, with variables of its own.
#[utoipa::path(post, path = "/v1/sessions/{id}/kernels", params(("id" = String, Path)), request_body = Option<KernelRequest>, responses((status = CREATED, body = KernelInfo)))]
async fn add_kernel(
    OpenSession(session): OpenSession,
    JsonBody(request): JsonBody<KernelRequest>,
) -> ApiResult<(StatusCode, Json<KernelInfo>)> {
    let kernel = session.add_kernel(request.kernel, request.cwd).await?;
    Ok((StatusCode::CREATED, Json(kernel.get_info())))
}

/// Ends a kernel that was added.
#[utoipa::path(delete, path = "/v1/sessions/{id}/kernels/{kernel_id}", params(("id" = String, Path), ("kernel_id" = String, Path)), responses((status = NO_CONTENT)))]
async fn remove_kernel(
    OpenSession(session): OpenSession,
    PathParts(selector): PathParts<KernelSelector>,
) -> ApiResult<StatusCode> {
    session
        .get_kernel(selector.kernel_id.as_deref())?
        .remove()
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
