//! Errors in the format that E2B's SDK maps to its exceptions.

use std::fmt::Display;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use cellblock_manager::{Error, ErrorKind};
use serde_json::json;

use crate::http::ApiError;

pub(super) type E2bResult<T> = Result<T, E2bError>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct E2bError {
    pub(super) status: StatusCode,
    pub(super) message: String,
}

impl E2bError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }

    /// The SDK recognizes a stopped sandbox by status 502 and the phrase "was not found".
    pub(super) fn not_running(id: &str) -> Self {
        Self::new(
            StatusCode::BAD_GATEWAY,
            format!("The running sandbox {id:.64} was not found"),
        )
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn unsupported(feature: impl Display) -> Self {
        Self::invalid(format!("Cellblock does not support {feature}"))
    }
}

impl From<ApiError> for E2bError {
    fn from(error: ApiError) -> Self {
        let status = match error.0.kind {
            // The SDK treats 409 as success: the operation was already done.
            ErrorKind::Conflict => StatusCode::BAD_REQUEST,
            ErrorKind::Expired => StatusCode::NOT_FOUND,
            _ => error.status(),
        };
        let ApiError(error) = error;
        if error.kind == ErrorKind::Internal {
            tracing::error!(%error, "a request failed");
        }
        match &error.hint {
            Some(hint) => Self::new(status, format!("{error} ({hint})")),
            None => Self::new(status, error),
        }
    }
}

impl From<Error> for E2bError {
    fn from(error: Error) -> Self {
        ApiError(error).into()
    }
}

impl From<cellblock_workspace::Error> for E2bError {
    fn from(error: cellblock_workspace::Error) -> Self {
        ApiError::from(error).into()
    }
}

impl IntoResponse for E2bError {
    fn into_response(self) -> Response {
        let body = json!({"code": self.status.as_u16(), "message": self.message});
        (self.status, Json(body)).into_response()
    }
}

/// Wraps a body extractor, converting its rejection to an `E2bError`.
pub(super) struct E2bBody<T>(pub(super) T);

impl<S: Send + Sync, T: FromRequest<S, Rejection = ApiError>> FromRequest<S> for E2bBody<T> {
    type Rejection = E2bError;

    async fn from_request(request: Request, state: &S) -> E2bResult<Self> {
        Ok(Self(T::from_request(request, state).await?))
    }
}

/// As `E2bBody`, for an extractor that does not consume the body.
pub(super) struct E2bParts<T>(pub(super) T);

impl<S: Send + Sync, T> FromRequestParts<S> for E2bParts<T>
where
    T: FromRequestParts<S, Rejection = ApiError>,
{
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> E2bResult<Self> {
        Ok(Self(T::from_request_parts(parts, state).await?))
    }
}
