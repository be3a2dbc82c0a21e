//! Starts a command, reads its output, and waits for its exit.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cellblock_jail::{Exit, Process};
use cellblock_kernel::output::StreamName;
use cellblock_model::ids::generate_id;
use cellblock_model::settings::Seconds;
use cellblock_model::{Error, ErrorKind, IoContext, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::stdio::CommandStdio;
use super::transcript::{CHUNK_BYTES, Transcript};
use super::{
    Command, CommandRequest, CommandStatus, CommandTable, Controls, RedactingDecoder,
    SettingsSource, Termination,
};
use crate::runtime::LiveJail;

const SIGKILL: i32 = rustix::process::Signal::KILL.as_raw();
/// How long after a command's exit its children may still add to its output.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_millis(250);
/// The maximum capacity of a pipe (`fs.pipe-max-size`), which bounds the command's own unread output.
const MAX_FINAL_OUTPUT_BYTES: usize = 1 << 20;
/// A process's start time in `/proc` has a resolution of 10 ms.
const START_TIME_TOLERANCE: Duration = Duration::from_millis(20);

/// What a command needs from its session.
pub(crate) struct CommandContext {
    pub(crate) live_jail: Arc<LiveJail>,
    pub(crate) table: Arc<CommandTable>,
    pub(crate) get_settings: SettingsSource,
    /// The user and group of the jail's processes, if they are not the server's.
    pub(crate) file_owner: Option<(u32, u32)>,
}

pub(crate) struct CommandSupervisor {
    pub(crate) command: Arc<Command>,
    table: Arc<CommandTable>,
    get_settings: SettingsSource,
    controls: Arc<Controls>,
    live: Arc<LiveJail>,
    stdout: OutputStream,
    stderr: OutputStream,
    time_limit: Option<Seconds>,
    oom_kills: u64,
}

/// One of a command's output streams.
struct OutputStream {
    name: StreamName,
    pipe: Option<Receiver>,
    decoder: RedactingDecoder,
}

impl CommandSupervisor {
    pub(crate) async fn start(
        context: CommandContext,
        request: CommandRequest,
        time_limit: Option<Seconds>,
    ) -> Result<Self> {
        let CommandContext {
            live_jail: live,
            table,
            get_settings,
            file_owner,
        } = context;
        let settings = get_settings();
        let (server_ends, stdio) =
            CommandStdio::new(&request, file_owner).context("connect to a command")?;
        let mut env = live.build_full_env(&settings);
        if request.terminal.is_some() {
            env.insert("TERM".into(), "xterm-256color".into());
        }
        env.extend(request.env.clone());
        let home = &live.jail.paths().home;
        let cwd = request
            .cwd
            .as_ref()
            .map_or(home.clone(), |cwd| home.join(cwd));
        let (started, oom_kills) = (Instant::now(), count_oom_kills(&live));
        let spawned = live.jail.spawn(cellblock_jail::Command {
            argv: request.argv.clone(),
            env,
            cwd: cwd.clone(),
            stdio,
            terminal: request.terminal.is_some(),
        });
        let process = spawned.await.map_err(classify_spawn_error)?;
        let controls = Arc::new(Controls {
            process,
            stdin: server_ends.stdin.into(),
            terminal: server_ends.terminal,
            kill: Notify::new(),
        });
        let command = Arc::new(Command {
            id: generate_id(),
            pid: controls.process.pid(),
            request,
            cwd: cwd.display().to_string(),
            started_at: Timestamp::now(),
            started,
            transcript: Transcript::new(settings.limits.output_kb as usize * 1024),
            controls: Mutex::new(Some(controls.clone())),
            termination: watch::Sender::new(None),
        });
        table.add(command.clone());
        Ok(Self {
            stdout: OutputStream::new(&get_settings, StreamName::Stdout, Some(server_ends.stdout)),
            stderr: OutputStream::new(&get_settings, StreamName::Stderr, server_ends.stderr),
            table,
            get_settings,
            command,
            controls,
            live,
            time_limit,
            oom_kills,
        })
    }

    /// `on_exit` is called, and dropped, before any waiter sees that the command has finished.
    pub(crate) async fn run(mut self, on_exit: impl FnOnce(&Command, &Termination)) {
        let (exit, cause) = self.wait_for_exit().await;
        let duration = self.command.started.elapsed();
        let transcript = &self.command.transcript;
        let output_deadline = tokio::time::Instant::now() + FINAL_OUTPUT_TIMEOUT;
        tokio::join!(
            self.stdout.finish(transcript, output_deadline),
            self.stderr.finish(transcript, output_deadline)
        );
        let (status, reason) = match (exit, cause) {
            (Exit::Code(0), _) => (CommandStatus::Ok, None),
            (_, Some((status, reason))) => (status, Some(reason)),
            (_, None) => self.classify_exit(exit).await,
        };
        let exit_code = match exit {
            Exit::Code(code) => code,
            Exit::Signal(signal) => 128 + signal,
        };

        let Self {
            table,
            command,
            stdout,
            stderr,
            controls,
            live,
            ..
        } = self;
        let termination = Termination {
            status,
            exit_code,
            reason,
            duration,
        };
        command.controls.lock().take();
        table.mark_finished(&command);
        drop((controls, live));
        on_exit(&command, &termination);
        command.termination.send_replace(Some(termination));
        command.transcript.close();

        // Background processes, as from `server &`, would get SIGPIPE if the pipes were closed.
        if command.request.terminal.is_none()
            && let Ok(_permit) = table.draining_permits.clone().try_acquire_owned()
        {
            drop((command, table));
            tokio::join!(stdout.discard(), stderr.discard());
        }
    }

    /// Returns its exit, and the cause if the server killed it.
    async fn wait_for_exit(&mut self) -> (Exit, Option<(CommandStatus, String)>) {
        let Self {
            command,
            controls,
            time_limit,
            stdout,
            stderr,
            ..
        } = self;
        let mut quota_violations = self.live.quota_violations.clone();
        quota_violations.mark_unchanged();
        let mut cause = None;
        let stop = async {
            let time = time_limit.map_or(Duration::MAX, Seconds::duration);
            cause = Some(tokio::select! {
                () = sleep(time) => (
                    CommandStatus::Timeout,
                    format!("it ran for more than its timeout of {} s", time.as_secs_f64()),
                ),
                () = controls.kill.notified() => (CommandStatus::Killed, "it was killed".into()),
                Ok(()) = quota_violations.changed() => (CommandStatus::Killed, quota_violations.borrow().clone()),
            });
            kill_tree(&controls.process, command.started);
            pending().await
        };
        let read = async {
            tokio::join!(
                stdout.copy(&command.transcript),
                stderr.copy(&command.transcript)
            );
            pending().await
        };
        let exit = tokio::select! {
            exit = controls.process.wait() => exit,
            never = stop => never,
            never = read => never,
        };
        (exit, cause)
    }

    async fn classify_exit(&self, exit: Exit) -> (CommandStatus, Option<String>) {
        // A shell reports a child that was killed as its own exit code.
        let killed = exit == Exit::Signal(SIGKILL) || exit == Exit::Code(128 + SIGKILL);
        if killed && count_oom_kills(&self.live) > self.oom_kills {
            let limit = (self.get_settings)().limits.memory_mb;
            let reason = format!("the session ran out of memory: limits.memory_mb is {limit}");
            return (CommandStatus::OutOfMemory, Some(reason));
        }
        let reason = match exit {
            Exit::Code(_) => return (CommandStatus::Error, None),
            _ if killed
                && timeout(FINAL_OUTPUT_TIMEOUT, self.live.jail.wait_until_terminated())
                    .await
                    .is_ok() =>
            {
                "the session was hibernated or deleted, which ended its processes".into()
            }
            signal => format!("it ended with {signal}"),
        };
        (CommandStatus::Killed, Some(reason))
    }
}

impl OutputStream {
    fn new(get_settings: &SettingsSource, name: StreamName, pipe: Option<Receiver>) -> Self {
        Self {
            name,
            pipe,
            decoder: RedactingDecoder::new(get_settings.clone()),
        }
    }

    /// Forwards one chunk, and returns its length, which is 0 at EOF. Cancel-safe.
    async fn forward_chunk(&mut self, transcript: &Transcript) -> usize {
        let Some(pipe) = &mut self.pipe else {
            return 0;
        };
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        // A terminal reports EOF as EIO.
        match pipe.read_buf(&mut chunk).await {
            Ok(1..) => transcript.push(self.name, self.decoder.decode(&chunk)),
            _ => self.pipe = None,
        }
        chunk.len()
    }

    async fn copy(&mut self, transcript: &Transcript) {
        while self.pipe.is_some() {
            transcript.wait_for_readers().await;
            self.forward_chunk(transcript).await;
        }
    }

    /// Forwards the output that arrives before `deadline`, without waiting for readers.
    async fn finish(&mut self, transcript: &Transcript, deadline: tokio::time::Instant) {
        let mut bytes = 0;
        while self.pipe.is_some() && bytes < MAX_FINAL_OUTPUT_BYTES {
            match tokio::time::timeout_at(deadline, self.forward_chunk(transcript)).await {
                Ok(length) => bytes += length,
                Err(_) => break,
            }
        }
        transcript.push(self.name, self.decoder.finish());
    }

    async fn discard(self) {
        if let Some(mut pipe) = self.pipe {
            let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
        }
    }
}

/// An interactive shell gives each job a process group of its own.
fn kill_tree(process: &Process, started: Instant) {
    // SIGSTOP comes first, or a shell whose child is killed would run its next command.
    process.signal_group(rustix::process::Signal::STOP.as_raw());
    process.kill_descendants_since(started.checked_sub(START_TIME_TOLERANCE).unwrap_or(started));
    process.signal_group(SIGKILL);
    process.signal(SIGKILL);
}

fn count_oom_kills(live: &LiveJail) -> u64 {
    live.jail.read_limit_events().unwrap_or_default().oom_kills
}

/// An unusable program or working directory is an error in the request, not in the server.
fn classify_spawn_error(error: cellblock_jail::Error) -> Error {
    use rustix::io::Errno;
    match error.errno().map(Errno::from_raw_os_error) {
        Some(
            Errno::NOENT
            | Errno::NOTDIR
            | Errno::ACCESS
            | Errno::NOEXEC
            | Errno::LOOP
            | Errno::NAMETOOLONG,
        ) => ErrorKind::Invalid.with_message(format!("{:.500}", error.to_string())),
        Some(Errno::TOOBIG | Errno::MSGSIZE) => ErrorKind::TooLarge
            .with_message("a command and its variables may take 192 KiB together"),
        _ if matches!(error, cellblock_jail::Error::JailTerminated) => {
            ErrorKind::Conflict.with_message("the session's processes ended as the command started")
        }
        _ => error.into(),
    }
}
