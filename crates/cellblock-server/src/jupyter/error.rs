//! Errors in the format that Jupyter's clients read.

use axum::response::{IntoResponse, Response};
use cellblock_manager::{Error, ErrorKind};
use serde_json::json;

use crate::http::ApiError;

pub(super) type JupyterResult<T> = Result<T, JupyterError>;

pub(super) struct JupyterError(Error);

impl From<Error> for JupyterError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<ApiError> for JupyterError {
    fn from(error: ApiError) -> Self {
        Self(error.0)
    }
}

impl IntoResponse for JupyterError {
    fn into_response(mut self) -> Response {
        // Jupyter clients recognize only 404, not 410, as a deleted kernel.
        if self.0.kind == ErrorKind::Expired {
            self.0.kind = ErrorKind::NotFound;
        }
        ApiError(self.0).respond_with(
            |Error {
                 kind,
                 message,
                 hint,
             }| {
                let message = hint
                    .map(|hint| format!("{message}; {hint}"))
                    .unwrap_or(message);
                json!({"message": message, "reason": kind.code()})
            },
        )
    }
}
