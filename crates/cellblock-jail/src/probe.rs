//! A temporary jail that runs Python code to verify that a mechanism works on this host.

use std::path::PathBuf;

use crate::capture::OutputCapture;
use crate::config::{Command, Limits, Stdio};
use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::jail::{Jail, Process};
use crate::protocol::START_TIMEOUT;
use crate::storage::remove_tree;

pub(crate) const PROBE_LIMITS: Limits = Limits {
    memory_bytes: 256 << 20,
    cpus: 1.0,
    processes: 16,
    file_bytes: 64 << 20,
};
const RUN_STEP: &str = "run Python in a jail";

pub(crate) struct ProbeJail {
    pub jail: Jail,
    pub directory: PathBuf,
}

impl ProbeJail {
    pub(crate) fn build_python_command(&self, code: &str, stdio: Stdio) -> Command {
        let paths = self.jail.paths();
        let python = paths.venv.join("bin/python").display().to_string();
        Command {
            argv: [&python, "-I", "-S", "-c", code].map(String::from).into(),
            env: Default::default(),
            cwd: paths.home.clone(),
            stdio,
            terminal: false,
        }
    }

    pub(crate) async fn run_python(&self, code: &str) -> Result<ProbeOutput> {
        let (stdio, capture) = OutputCapture::open()?;
        let process = self
            .jail
            .spawn(self.build_python_command(code, stdio))
            .await?;
        ProbeOutput::collect(&process, capture).await
    }

    /// Terminates the jail and removes its directory.
    pub(crate) async fn destroy(self) -> Result<()> {
        self.jail.destroy().await;
        remove_tree(&self.directory).context(format_args!("remove {}", self.directory.display()))
    }
}

pub(crate) struct ProbeOutput {
    pub exit: Exit,
    /// Stdout and stderr, interleaved.
    pub text: String,
}

impl ProbeOutput {
    /// Waits up to [`START_TIMEOUT`] for `process` to exit.
    pub(crate) async fn collect(process: &Process, capture: OutputCapture) -> Result<Self> {
        let output = async {
            let text = capture.read_text().await;
            Self {
                exit: process.wait().await,
                text,
            }
        };
        tokio::time::timeout(START_TIMEOUT, output)
            .await
            .context(RUN_STEP)
    }

    /// Returns the text if the exit code is 0.
    pub(crate) fn check_success(self) -> Result<String> {
        match self.exit {
            Exit::Code(0) => Ok(self.text),
            exit => Err(Error::failed(RUN_STEP, format!("{exit}: {}", self.text))),
        }
    }
}
