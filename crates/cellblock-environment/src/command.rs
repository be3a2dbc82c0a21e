//! Runs the subprocesses of a build.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::error::{Error, Result};

/// Runs one build step. Its stdout is redirected to stderr, where it shows progress.
pub(crate) fn run_step(
    command: &mut Command,
    action: &'static str,
    hint: &'static str,
) -> Result<()> {
    let outcome = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    let program = Path::new(command.get_program()).display();
    let reason = match outcome {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => format!("{program} failed ({status}); its message is above"),
        Err(error) => format!("{program} did not start: {error}"),
    };
    Err(Error::Step {
        action,
        reason,
        hint,
    })
}

/// Returns the command's stdout. The error is the first line of its stderr, or its exit status.
pub(crate) fn capture_stdout(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| error.to_string())?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(match stderr.lines().next() {
        Some(line) => line.to_owned(),
        None => output.status.to_string(),
    })
}
