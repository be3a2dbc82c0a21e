//! The exit status of a process.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// The names of signals 1 to 31, without the `SIG` prefix.
const SIGNAL_NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
    STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

impl Exit {
    pub(crate) const KILLED: Self = Self::Signal(libc::SIGKILL);

    pub(crate) fn from_wait_status(status: i32) -> Self {
        let status = ExitStatus::from_raw(status);
        match status.signal() {
            Some(signal) => Self::Signal(signal),
            None => Self::Code(status.code().unwrap_or_default()),
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(formatter, "exit code {code}"),
            Self::Signal(signal) => {
                match (1..)
                    .zip(SIGNAL_NAMES.split(' '))
                    .find(|&(number, _)| number == signal)
                {
                    Some((_, name)) => write!(formatter, "signal SIG{name}"),
                    None => write!(formatter, "signal {signal}"),
                }
            }
        }
    }
}
