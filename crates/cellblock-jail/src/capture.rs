//! Captures the output of a short-lived process, for an error message or a probe.

use std::fs::File;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::config::Stdio;
use crate::error::{Context, Result};

const MAX_OUTPUT_BYTES: u64 = 4096;

/// The read end of one pipe that is both stdout and stderr of a process.
pub(crate) struct OutputCapture(pipe::Receiver);

impl OutputCapture {
    /// Also returns the process's stdio, in which stdin is `/dev/null`.
    pub(crate) fn open() -> Result<(Stdio, Self)> {
        let open_pipe = || {
            let (sender, receiver) = pipe::pipe()?;
            let (stdin, stdout) = (File::open("/dev/null")?.into(), sender.into_blocking_fd()?);
            let stderr = stdout.try_clone()?;
            std::io::Result::Ok((
                Stdio {
                    stdin,
                    stdout,
                    stderr,
                },
                Self(receiver),
            ))
        };
        open_pipe().context("create a pipe")
    }

    /// Reads until EOF or `MAX_OUTPUT_BYTES`, and trims surrounding whitespace.
    pub(crate) async fn read_text(self) -> String {
        let mut bytes = Vec::new();
        let _ = self.0.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
        String::from_utf8_lossy(&bytes).trim().to_owned()
    }
}
