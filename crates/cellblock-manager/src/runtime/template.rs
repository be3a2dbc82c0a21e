//! Starts the template, and restarts it whenever it exits.

use std::sync::Arc;
use std::time::Duration;

use cellblock_jail::{Command, Jailer, Template};
use cellblock_model::{ErrorKind, IoContext, Result};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::process::{build_base_env, build_python_argv, open_output_pipe};

const START_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// How much of a failed template's output the error quotes, and how long to wait for it.
const MAX_OUTPUT_BYTES: u64 = 16 << 10;
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct TemplateSupervisor {
    jailer: Arc<Jailer>,
    preloaded_modules: Vec<String>,
    current: Mutex<Option<Arc<Template>>>,
    restart_task: Mutex<Option<JoinHandle<()>>>,
}

impl TemplateSupervisor {
    pub(super) fn new(jailer: Arc<Jailer>, preloaded_modules: Vec<String>) -> Self {
        Self {
            jailer,
            preloaded_modules,
            current: Mutex::default(),
            restart_task: Mutex::default(),
        }
    }

    /// `None` during a restart, and with an isolation backend that has no template.
    pub(super) fn get_current(&self) -> Option<Arc<Template>> {
        self.current.lock().clone()
    }

    pub(super) async fn start(self: &Arc<Self>) -> Result<()> {
        self.spawn_template().await?;
        *self.restart_task.lock() = Some(tokio::spawn(self.clone().restart_on_exit()));
        Ok(())
    }

    pub(super) async fn shut_down(&self) {
        let task = self.restart_task.lock().take();
        if let Some(task) = task {
            task.abort();
            let _ = task.await;
        }
        self.current.lock().take();
    }

    async fn restart_on_exit(self: Arc<Self>) {
        while let Some(template) = self.get_current() {
            let exit = template.wait_for_exit().await;
            tracing::warn!(%exit, "the template exited; starting another");
            self.current.lock().take();
            while let Err(error) = self.spawn_template().await {
                tracing::error!(%error, "cannot replace the template");
                sleep(RETRY_DELAY).await;
            }
        }
    }

    async fn spawn_template(&self) -> Result<()> {
        let Some(paths) = self.jailer.template_paths() else {
            return Ok(());
        };
        let (reader, stdio) = open_output_pipe().context("create the template's pipe")?;
        let command = Command {
            argv: [
                build_python_argv(paths, "template"),
                self.preloaded_modules.clone(),
            ]
            .concat(),
            env: build_base_env(paths),
            cwd: "/".into(),
            stdio,
            terminal: false,
        };
        let output = tokio::spawn(read_output_prefix(reader));
        let template = self.jailer.start_template(command).await?;
        let cause = match timeout(START_TIMEOUT, template.wait_until_ready()).await {
            Ok(Ok(())) => {
                *self.current.lock() = Some(Arc::new(template));
                return Ok(());
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it was not ready within {START_TIMEOUT:?}"),
        };
        drop(template);
        let output = timeout(OUTPUT_TIMEOUT, output)
            .await
            .ok()
            .and_then(|joined| joined.ok())
            .unwrap_or_default();
        Err(ErrorKind::Internal
            .with_message(format!(
                "the template did not start: {cause}\n{}",
                output.trim_end()
            ))
            .with_hint(
                "each module in environment.preload must import, and leave no thread running",
            ))
    }
}

/// Reads to EOF, so that the writer never blocks, and returns the first `MAX_OUTPUT_BYTES`.
async fn read_output_prefix(mut reader: pipe::Receiver) -> String {
    let mut prefix = Vec::new();
    let _ = (&mut reader)
        .take(MAX_OUTPUT_BYTES)
        .read_to_end(&mut prefix)
        .await;
    let _ = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await;
    String::from_utf8_lossy(&prefix).into_owned()
}
