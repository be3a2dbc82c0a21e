//! The error type that every API translates into its own format.

use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    Conflict,
    Expired,
    TooLarge,
    AtCapacity,
    QuotaExceeded,
    Unavailable,
    Internal,
}

impl ErrorKind {
    /// The stable name that clients match on.
    pub fn code(self) -> &'static str {
        match self {
            Self::Invalid => "invalid_request",
            Self::Unauthorized => "unauthorized",
            Self::Forbidden => "forbidden",
            Self::NotFound => "not_found",
            Self::Conflict => "conflict",
            Self::Expired => "expired",
            Self::TooLarge => "too_large",
            Self::AtCapacity => "at_capacity",
            Self::QuotaExceeded => "disk_quota",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }

    pub fn with_message(self, message: impl Display) -> Error {
        Error {
            kind: self,
            message: message.to_string(),
            hint: None,
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// How the caller or the operator can resolve the error.
    pub hint: Option<String>,
}

impl Error {
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self {
            hint: Some(hint.to_string()),
            ..self
        }
    }
}

/// Converts an I/O error, and names the operation that failed.
pub trait IoContext<T> {
    fn context(self, operation: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, operation: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let kind = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    ErrorKind::QuotaExceeded
                }
                _ => ErrorKind::Internal,
            };
            kind.with_message(format_args!("could not {operation}: {error}"))
        })
    }
}

impl From<cellblock_jail::Error> for Error {
    fn from(error: cellblock_jail::Error) -> Self {
        Self {
            hint: error.hint().map(str::to_owned),
            ..ErrorKind::Internal.with_message(&error)
        }
    }
}

impl From<cellblock_wire::Error> for Error {
    fn from(error: cellblock_wire::Error) -> Self {
        ErrorKind::Internal.with_message(error)
    }
}
