//! Errors from operations on a session's files.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use rustix::io::Errno;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is outside the workspace")]
    OutsideWorkspace(String),
    #[error("{0}")]
    InvalidPath(String),
    #[error("{0:?} does not exist")]
    NotFound(String),
    #[error("{0:?} is not a regular file")]
    NotAFile(String),
    #[error("{0:?}, or one of its parents, is not a directory")]
    NotADirectory(String),
    #[error("{0:?} already exists")]
    Exists(String),
    /// Concurrent activity of the session prevented the operation. A retry may succeed.
    #[error("{0}")]
    Busy(String),
    #[error("expected {expected} bytes in the upload, received {received}")]
    LengthMismatch { expected: u64, received: u64 },
    #[error("{0}")]
    QuotaExceeded(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl Error {
    /// Converts an I/O error into the matching variant for `path`.
    pub(super) fn with_path(self, path: impl Display) -> Self {
        let Self::Io(error) = self else { return self };
        let path = path.to_string();
        match error.kind() {
            ErrorKind::NotFound => Self::NotFound(path),
            ErrorKind::IsADirectory => Self::NotAFile(path),
            ErrorKind::NotADirectory => Self::NotADirectory(path),
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => Self::Exists(path),
            ErrorKind::InvalidFilename => Self::InvalidPath(format!("{path:?}: {error}")),
            ErrorKind::ResourceBusy | ErrorKind::WouldBlock => {
                Self::Busy(format!("{path:?} is in use: {error}"))
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::QuotaExceeded(format!("the session's disk has no space for {path:?}"))
            }
            kind => Self::Io(io::Error::new(kind, format!("{path:?}: {error}"))),
        }
    }
}

/// An error for an operation that cannot complete because the session keeps modifying its files.
pub(super) fn build_busy_error(cause: &'static str) -> io::Error {
    io::Error::new(ErrorKind::ResourceBusy, cause)
}

/// Maps `ENOENT` and `ENOTDIR` to `None`: the entry was removed or replaced after it was listed.
pub(super) fn ignore_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

impl From<Error> for cellblock_model::Error {
    fn from(error: Error) -> Self {
        use cellblock_model::ErrorKind;
        let kind = match &error {
            Error::OutsideWorkspace { .. } => ErrorKind::Forbidden,
            Error::InvalidPath { .. } | Error::LengthMismatch { .. } => ErrorKind::Invalid,
            Error::NotFound { .. } => ErrorKind::NotFound,
            Error::NotAFile { .. }
            | Error::NotADirectory { .. }
            | Error::Exists { .. }
            | Error::Busy { .. } => ErrorKind::Conflict,
            Error::QuotaExceeded { .. } => ErrorKind::QuotaExceeded,
            Error::Io { .. } => ErrorKind::Internal,
        };
        kind.with_message(error)
    }
}
