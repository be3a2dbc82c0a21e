//! Errors that can be built while other threads are stopped. `strerror` may take a lock, so the
//! receiver formats the errno.

use std::fmt::Display;

use rustix::io::Errno;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) step: String,
    pub(crate) errno: Errno,
}

pub(crate) trait Context<T> {
    /// `step` completes the sentence "cannot ...".
    fn context(self, step: impl Display) -> Result<T>;
}

impl<T> Context<T> for Result<T, Errno> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|errno| Error {
            step: step.to_string(),
            errno,
        })
    }
}
