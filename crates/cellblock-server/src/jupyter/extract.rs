//! Extractors that accept Jupyter's token locations and reject with a `JupyterError`.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use cellblock_manager::{Caller, KernelHandle, Manager};

use super::error::{JupyterError, JupyterResult};
use crate::http::{Authenticated, PathParts, get_query_token};

/// Authenticates the `token` query parameter, or else the `Authorization` header.
pub(super) struct JupyterCaller(pub(super) Caller);

impl FromRequestParts<Manager> for JupyterCaller {
    type Rejection = JupyterError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> JupyterResult<Self> {
        Ok(Self(match get_query_token(&parts.uri) {
            Some(token) => manager.authenticate(&token)?,
            None => Authenticated::from_request_parts(parts, manager).await?.0,
        }))
    }
}

/// Extracts the path's `{id}`.
pub(super) struct PathId(pub(super) String);

impl FromRequestParts<Manager> for PathId {
    type Rejection = JupyterError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> JupyterResult<Self> {
        Ok(Self(PathParts::from_request_parts(parts, manager).await?.0))
    }
}

/// Extracts the main kernel of the session with the path's `{id}`.
pub(super) struct SelectedKernel(pub(super) KernelHandle);

impl FromRequestParts<Manager> for SelectedKernel {
    type Rejection = JupyterError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> JupyterResult<Self> {
        let JupyterCaller(caller) = JupyterCaller::from_request_parts(parts, manager).await?;
        let PathId(id) = PathId::from_request_parts(parts, manager).await?;
        Ok(Self(manager.get_session(&caller, &id)?.get_kernel(None)?))
    }
}
