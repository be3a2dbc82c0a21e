use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step}: {source}")]
    Io { step: String, source: io::Error },
    /// The frozen process exited or broke the protocol, and cannot be used again.
    #[error("the frozen process failed: {0}")]
    Process(String),
    #[error("the image is corrupt: {0}")]
    Corrupt(String),
    /// The process or the image is sound, but this host cannot write or resume it.
    #[error("{0}")]
    Unsupported(String),
    /// Another loader, with another address space layout, may succeed.
    #[error("the loader's vDSO overlaps the image at {0:#x}")]
    AddressConflict(u64),
    /// The caller's progress callback stopped the work.
    #[error("the operation was cancelled")]
    Cancelled,
}

pub(crate) trait Context<T> {
    /// `step` completes the sentence "cannot ...".
    fn context(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|source| Error::Io {
            step: step.to_string(),
            source: source.into(),
        })
    }
}

/// Returns [`Error::Corrupt`] from the enclosing function unless the condition holds.
macro_rules! ensure_valid {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Corrupt(format!($($message)+)));
        }
    };
}
pub(crate) use ensure_valid;
