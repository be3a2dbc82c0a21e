//! Errors from preparing an environment, each with a hint.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot determine the cache directory: neither XDG_CACHE_HOME nor HOME is set\n\
         hint: set one of them"
    )]
    NoCacheDirectory,

    #[error(
        "cannot {action} {}: {cause}\n\
         hint: the cache needs a writable directory with 2 GB free; XDG_CACHE_HOME moves it",
        path.display()
    )]
    Cache {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },

    #[error(
        "found no Python 3.11 or newer: {reason}\n\
         hint: install one, then put it on PATH as python3 or name it with --python"
    )]
    PythonNotFound { reason: String },

    #[error(
        "uv is not installed, and downloading it failed: {reason}\n\
         hint: check pip's or uv's index and certificate settings, or put uv on PATH"
    )]
    UvDownload { reason: String },

    #[error(
        "{package:?} is not a valid requirement\n\
         hint: give a requirement such as `polars` or `numpy<2.4`, or the path of a wheel"
    )]
    InvalidPackage { package: String },

    #[error("cannot reopen the environment {}: {reason}", entry.display())]
    Reopen { entry: PathBuf, reason: String },

    #[error("{0}\nhint: correct the host's uv or pip settings")]
    IndexSettings(#[from] cellblock_relay::SettingsError),

    #[error("cannot {action}: {reason}\nhint: {hint}")]
    Step {
        action: &'static str,
        reason: String,
        hint: &'static str,
    },
}

/// Returns a `map_err` function for a file operation in the cache.
pub(crate) fn map_cache_error(
    action: &'static str,
    path: &Path,
) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Cache {
        action,
        path: path.to_owned(),
        cause,
    }
}
