//! The operations on one command.

use std::sync::Arc;

use cellblock_model::ErrorKind::Conflict;
use cellblock_model::tasks::run_detached;
use cellblock_model::{AuditEvent, Error, IoContext, Result};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use super::SessionHandle;
use crate::command::{
    Command, CommandContext, CommandReport, CommandRequest, CommandSignal, CommandStatus,
    CommandSupervisor, Controls, OutputReader, TerminalSize, Termination, check_commands_allowed,
    resize_terminal,
};
use crate::session::{ActivityGuard, wake_session};

/// The idle timeout is suspended while a caller with write access holds this.
#[derive(Clone)]
pub struct CommandHandle {
    handle: SessionHandle,
    command: Arc<Command>,
    _activity: Option<Arc<ActivityGuard>>,
}

impl CommandHandle {
    pub(super) async fn start(
        handle: &SessionHandle,
        request: CommandRequest,
    ) -> Result<(Self, OutputReader)> {
        let activity = handle.begin_waking_write()?;
        let time_limit = request
            .validate(&handle.session.services.config.ceilings, &handle.settings())
            .inspect_err(|error| {
                handle.audit_event(AuditEvent::CommandRefused, json!({"reason": error.message}))
            })?;
        let permit = handle
            .session
            .commands
            .reserve(request.terminal.is_some())?;
        let owner = handle.clone();
        let starting = async move {
            let session = &owner.session;
            let context = CommandContext {
                live_jail: wake_session(session).await?,
                table: session.commands.clone(),
                get_settings: session.state.to_settings_source(),
                file_owner: session.services.config.get_file_owner(),
            };
            let supervisor = CommandSupervisor::start(context, request, time_limit).await?;
            let command = supervisor.command.clone();
            publish_start(&owner, &command);
            let output = command.transcript.open_reader(0, true);
            // A command without a timeout would otherwise keep its session live indefinitely.
            let activity = time_limit.map(|_| activity);
            tokio::spawn(supervisor.run(move |command, termination| {
                let Termination {
                    status, exit_code, ..
                } = termination;
                let details =
                    json!({"command_id": command.id, "status": status, "exit_code": exit_code});
                owner.publish_event(AuditEvent::CommandEnded, details);
                drop((permit, activity));
            }));
            Result::<_>::Ok((command, output))
        };
        let (command, output) = run_detached(starting).await?;
        Ok((Self::open(handle, command)?, output))
    }

    pub(super) fn open(handle: &SessionHandle, command: Arc<Command>) -> Result<Self> {
        Ok(Self {
            _activity: handle.begin_read()?.map(Arc::new),
            handle: handle.clone(),
            command,
        })
    }

    pub fn id(&self) -> &str {
        &self.command.id
    }

    pub fn pid(&self) -> u32 {
        self.command.pid
    }

    pub fn request(&self) -> &CommandRequest {
        &self.command.request
    }

    pub fn is_running(&self) -> bool {
        self.command.termination.borrow().is_none()
    }

    /// The current status, without the output.
    pub fn get_summary(&self) -> CommandReport {
        let command = &self.command;
        let termination = command.termination.borrow().clone();
        let duration = termination
            .as_ref()
            .map_or(command.started.elapsed(), |termination| {
                termination.duration
            });
        CommandReport {
            id: command.id.clone(),
            pid: command.pid,
            argv: command.request.argv.clone(),
            cwd: command.cwd.clone(),
            terminal: command.request.terminal.is_some(),
            status: termination
                .as_ref()
                .map_or(CommandStatus::Running, |termination| termination.status),
            exit_code: termination
                .as_ref()
                .map(|termination| termination.exit_code),
            reason: termination.and_then(|Termination { reason, .. }| reason),
            started_at: command.started_at,
            duration_ms: duration.as_micros() as f64 / 1000.0,
            stdout: None,
            stderr: None,
            truncated: None,
        }
    }

    /// The current status, with the output so far.
    pub fn get_report(&self) -> CommandReport {
        // The status is read first, so that a final status always comes with the complete output.
        let (summary, outputs) = (self.get_summary(), self.command.transcript.get_outputs());
        CommandReport {
            stdout: Some(outputs.stdout()),
            stderr: Some(outputs.stderr()),
            truncated: Some(outputs.truncated()),
            ..summary
        }
    }

    pub async fn wait_for_exit(&self) {
        let _ = self
            .command
            .termination
            .subscribe()
            .wait_for(Option::is_some)
            .await;
    }

    /// Reads the output after the event id `after`: 0 for all retained output, `u64::MAX` for new output.
    pub fn read_output(&self, after: u64) -> OutputReader {
        let applies_backpressure = !self.handle.caller.is_read_only();
        self.command
            .transcript
            .open_reader(after, applies_backpressure)
    }

    /// Returns once the command's pipe or terminal has accepted all of `input`.
    pub async fn write(&self, input: &[u8]) -> Result<()> {
        let controls = self.get_controls()?;
        let session = &self.handle.session;
        // A shell that is already running would bypass the pre-check, as a new one would.
        check_commands_allowed(&session.get_settings())?;
        let mut details = json!({"command_id": self.id(), "bytes": input.len()});
        if session.services.config.audit.code {
            details["input"] = json!(String::from_utf8_lossy(input));
        }
        let write = async {
            let mut stdin = controls.stdin.lock().await;
            let closed = || Conflict.with_message("the command's stdin is not open");
            let stdin = stdin
                .as_mut()
                .ok_or_else(|| closed().with_hint("start the command with stdin set to true"))?;
            self.handle.audit_event(AuditEvent::CommandInput, details);
            stdin.write_all(input).await.map_err(|_| closed())
        };
        tokio::select! {
            biased;
            written = write => written,
            () = self.wait_for_exit() => Err(build_finished_error()),
        }
    }

    pub async fn close_stdin(&self) -> Result<()> {
        self.handle.caller.require_write()?;
        if self.request().terminal.is_some() {
            return Err(Conflict
                .with_message("a terminal's input cannot be closed")
                .with_hint("send Ctrl-D, the byte 4"));
        }
        if let Ok(controls) = self.get_controls() {
            controls.stdin.lock().await.take();
        }
        Ok(())
    }

    /// Signals its process group.
    pub fn signal(&self, signal: CommandSignal) -> Result<()> {
        let controls = self.get_controls()?;
        let details = json!({"command_id": self.id(), "signal": signal});
        self.handle
            .audit_event(AuditEvent::CommandSignalled, details);
        match signal {
            CommandSignal::Kill => controls.kill.notify_one(),
            other => controls.process.signal_group(other.to_raw()),
        }
        Ok(())
    }

    /// Kills the command and its descendants, and waits for its exit. Succeeds if it has already exited.
    pub async fn kill(&self) -> Result<()> {
        self.handle.caller.require_write()?;
        let _ = self.signal(CommandSignal::Kill);
        self.wait_for_exit().await;
        Ok(())
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        let controls = self.get_controls()?;
        let terminal = controls.terminal.as_ref();
        let terminal =
            terminal.ok_or_else(|| Conflict.with_message("the command has no terminal"))?;
        resize_terminal(terminal, size).context("resize a terminal")
    }

    fn get_controls(&self) -> Result<Arc<Controls>> {
        self.handle.caller.require_write()?;
        self.command
            .controls
            .lock()
            .clone()
            .ok_or_else(build_finished_error)
    }
}

fn build_finished_error() -> Error {
    Conflict.with_message("the command has ended")
}

fn publish_start(handle: &SessionHandle, command: &Command) {
    let argv = &command.request.argv;
    let mut details = json!({
        "command_id": command.id,
        "argv_sha256": hex::encode(Sha256::digest(argv.join("\0"))),
        "terminal": command.request.terminal.is_some(),
    });
    if handle.session.services.config.audit.code {
        details["argv"] = json!(argv);
    }
    handle.publish_event(AuditEvent::CommandStarted, details);
}
