//! A request to start a command, and its validation.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use cellblock_model::ErrorKind::{Forbidden, Invalid, TooLarge};
use cellblock_model::Result;
use cellblock_model::settings::{Ceilings, Seconds, Settings, check_timeout, check_variables};

/// `execve` accepts at most 128 KiB in one argument, including its terminating NUL.
const MAX_ARGV_BYTES: usize = 127 << 10;

#[derive(Clone, Debug, Default)]
pub struct CommandRequest {
    /// The first is looked up in `PATH`.
    pub argv: Vec<String>,
    /// Absolute, or relative to the workspace.
    pub cwd: Option<String>,
    /// Added to the session's variables.
    pub env: BTreeMap<String, String>,
    pub time_limit: TimeLimit,
    /// Without it or a terminal, standard input is empty.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    /// A label that the caller chooses.
    pub tag: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum TimeLimit {
    /// The session's `timeout_s`.
    #[default]
    Default,
    After(Seconds),
    /// The command runs until the session hibernates, and does not prevent that.
    Unlimited,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[schema(value_type = u16, minimum = 1)]
    pub rows: NonZeroU16,
    #[schema(value_type = u16, minimum = 1)]
    pub cols: NonZeroU16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
pub enum CommandSignal {
    /// Also ends everything that the command started.
    #[default]
    #[serde(rename = "SIGKILL")]
    Kill,
    #[serde(rename = "SIGTERM")]
    Terminate,
    #[serde(rename = "SIGINT")]
    Interrupt,
    #[serde(rename = "SIGHUP")]
    HangUp,
    #[serde(rename = "SIGQUIT")]
    Quit,
    #[serde(rename = "SIGUSR1")]
    User1,
    #[serde(rename = "SIGUSR2")]
    User2,
    #[serde(rename = "SIGSTOP")]
    Stop,
    #[serde(rename = "SIGCONT")]
    Continue,
}

impl CommandSignal {
    pub(crate) fn to_raw(self) -> i32 {
        let signal = match self {
            Self::Kill => Signal::KILL,
            Self::Terminate => Signal::TERM,
            Self::Interrupt => Signal::INT,
            Self::HangUp => Signal::HUP,
            Self::Quit => Signal::QUIT,
            Self::User1 => Signal::USR1,
            Self::User2 => Signal::USR2,
            Self::Stop => Signal::STOP,
            Self::Continue => Signal::CONT,
        };
        signal.as_raw()
    }
}

impl CommandRequest {
    /// Returns the timeout, or `None` for no timeout.
    pub(crate) fn validate(
        &self,
        ceilings: &Ceilings,
        settings: &Settings,
    ) -> Result<Option<Seconds>> {
        check_commands_allowed(settings)?;
        if self.argv.first().is_none_or(String::is_empty) {
            return Err(Invalid.with_message("argv must begin with a program's name"));
        }
        let texts = || self.argv.iter().chain(&self.cwd).chain(&self.tag);
        if texts().any(|text| text.contains('\0')) {
            return Err(Invalid.with_message("a command and its cwd may not contain NUL"));
        }
        let bytes: usize = texts().map(|text| text.len() + 1).sum();
        let limit = MAX_ARGV_BYTES.min(settings.limits.code_kb as usize * 1024);
        if bytes > limit {
            return Err(TooLarge
                .with_message(format!(
                    "the command is {bytes} bytes; the limit is {limit}"
                ))
                .with_hint("upload it as a script, and run that"));
        }
        check_variables("env", &self.env)?;
        match self.time_limit {
            TimeLimit::Default => Ok(Some(settings.timeout_s)),
            TimeLimit::After(seconds) => {
                check_timeout("timeout_s", seconds, ceilings.timeout_s)?;
                Ok(Some(seconds))
            }
            TimeLimit::Unlimited => Ok(None),
        }
    }
}

pub(crate) fn check_commands_allowed(settings: &Settings) -> Result<()> {
    if settings.precheck {
        return Err(Forbidden
            .with_message("this session has the code pre-check on, which a command would bypass"));
    }
    Ok(())
}
