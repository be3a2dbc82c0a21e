//! Converts the manager's errors to HTTP responses.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use cellblock_manager::{Error, ErrorKind};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) type ApiResult<T> = Result<T, ApiError>;

pub(crate) struct ApiError(pub(crate) Error);

#[derive(Serialize, ToSchema)]
#[schema(as = Error)]
pub(crate) struct ErrorBody {
    #[schema(inline)]
    error: Details,
}

#[derive(Serialize, ToSchema)]
struct Details {
    code: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
}

impl From<Error> for ErrorBody {
    fn from(
        Error {
            kind,
            message,
            hint,
        }: Error,
    ) -> Self {
        Self {
            error: Details {
                code: kind.code(),
                message,
                hint,
            },
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<cellblock_workspace::Error> for ApiError {
    fn from(error: cellblock_workspace::Error) -> Self {
        Self(error.into())
    }
}

impl ApiError {
    pub(crate) fn status(&self) -> StatusCode {
        match self.0.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Expired => StatusCode::GONE,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::AtCapacity => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// Builds a response with the error's status and headers. `body` formats the error for one
    /// API's clients.
    pub(crate) fn respond_with<B: Serialize>(self, body: impl FnOnce(Error) -> B) -> Response {
        let header = match self.0.kind {
            ErrorKind::Unauthorized => Some((WWW_AUTHENTICATE, "Bearer")),
            ErrorKind::AtCapacity | ErrorKind::Unavailable => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        if self.0.kind == ErrorKind::Internal {
            tracing::error!(error = %self.0, "a request failed");
        }
        let mut response = (self.status(), Json(body(self.0))).into_response();
        response
            .headers_mut()
            .extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond_with(ErrorBody::from)
    }
}
