//! The error type. It is serialized unchanged from the helper processes to the server.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("cannot {step}: {cause}")]
    Failed {
        step: String,
        cause: String,
        errno: Option<i32>,
        hint: Option<String>,
    },
    #[error("the jail has ended")]
    JailTerminated,
    #[error("the template has ended")]
    TemplateTerminated,
    #[error("the jail has no process with PID {0}")]
    NoSuchProcess(u32),
    #[error("{0} is not supported")]
    Unsupported(String),
}

impl Error {
    /// The host setting to change, if one is known.
    pub fn hint(&self) -> Option<&str> {
        match self {
            Self::Failed { hint, .. } => hint.as_deref(),
            _ => None,
        }
    }

    /// The errno of the system call that failed.
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Failed { errno, .. } => *errno,
            _ => None,
        }
    }

    pub(crate) fn failed(step: impl Display, cause: impl Display) -> Self {
        Self::Failed {
            step: step.to_string(),
            cause: cause.to_string(),
            errno: None,
            hint: None,
        }
    }

    pub(crate) fn with_hint(mut self, text: &str) -> Self {
        if let Self::Failed { hint, .. } = &mut self {
            *hint = Some(text.to_owned());
        }
        self
    }

    /// Maps the errno of a failed namespace or mount operation to the host setting that causes it.
    pub(crate) fn with_namespace_hint(self) -> Self {
        match self.errno() {
            Some(libc::EPERM | libc::EACCES) => self.with_hint(
                "allow user namespaces: `sysctl kernel.unprivileged_userns_clone=1` on Debian, \
                 or the AppArmor profile in deploy/apparmor on Ubuntu; for that profile and the \
                 options that a container needs, see docs/deployment.md",
            ),
            Some(libc::ENOSPC | libc::EUSERS) => self.with_hint(
                "raise `sysctl user.max_user_namespaces` and the other `user.max_*_namespaces`",
            ),
            Some(libc::ENOSYS | libc::EINVAL) => {
                self.with_hint("use Linux 5.14 or later, built with user namespaces")
            }
            _ => self,
        }
    }
}

/// Converts an I/O error to [`Error::Failed`]. `step` is a verb phrase that follows "cannot".
pub(crate) trait Context<T> {
    fn context(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error::Failed {
                step: step.to_string(),
                cause: error.to_string(),
                errno: error.raw_os_error(),
                hint: None,
            }
        })
    }
}
