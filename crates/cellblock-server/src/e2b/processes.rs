//! Commands and terminals.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cellblock_manager::commands::{
    CommandHandle, CommandRequest, CommandSignal, CommandStatus, OutputReader, TerminalSize,
    TimeLimit,
};
use cellblock_manager::output::{Entry, Event};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::access::SANDBOX_ID_HEADER;
use super::connect::{Messages, RequestStream, streaming, unary};
use super::error::{E2bError, E2bResult};
use super::filesystem::to_absolute_path;
use super::output::format_gap_message;
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{Routes, RoutingKey};

pub(super) fn routes() -> Routes<E2bState> {
    let keep_alive = || Some(json!({"event": {"keepalive": {}}}));
    Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER))
        .route(
            "/process.Process/Start",
            streaming(keep_alive(), start_process),
        )
        .route(
            "/process.Process/Connect",
            streaming(keep_alive(), connect_process),
        )
        .route(
            "/process.Process/StreamInput",
            streaming(None, stream_input),
        )
        .route("/process.Process/List", unary(list_processes))
        .route("/process.Process/Update", unary(resize_terminal))
        .route("/process.Process/SendInput", unary(send_input))
        .route("/process.Process/CloseStdin", unary(close_stdin))
        .route("/process.Process/SendSignal", unary(send_signal))
}

/// A command that belongs to one request, and is killed on drop.
pub(super) struct ScopedCommand {
    pub(super) command: CommandHandle,
    pub(super) output: OutputReader,
}

impl ScopedCommand {
    pub(super) async fn start(sandbox: &Sandbox, request: CommandRequest) -> E2bResult<Self> {
        let (command, output) = sandbox.session.run_command(request).await?;
        Ok(Self { command, output })
    }
}

impl Drop for ScopedCommand {
    fn drop(&mut self) {
        let _ = self.command.signal(CommandSignal::Kill);
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

impl Selector {
    fn find(&self, sandbox: &Sandbox) -> E2bResult<CommandHandle> {
        let is_selected = |command: &CommandHandle| match self {
            Self::Pid(pid) => command.pid() == *pid,
            Self::Tag(tag) => command.request().tag.as_ref() == Some(tag),
        };
        list_running(sandbox)?
            .find(is_selected)
            .ok_or_else(|| match self {
                Self::Pid(pid) => E2bError::not_found(format!("process with pid {pid} not found")),
                Self::Tag(tag) => {
                    E2bError::not_found(format!("process with tag {tag:.64} not found"))
                }
            })
    }
}

fn list_running(sandbox: &Sandbox) -> E2bResult<impl Iterator<Item = CommandHandle>> {
    Ok(sandbox
        .session
        .list_commands()?
        .into_iter()
        .filter(CommandHandle::is_running))
}

#[derive(Deserialize)]
struct Selected {
    process: Selector,
}

#[derive(Deserialize)]
struct Terminal {
    size: TerminalSize,
}

#[derive(Deserialize)]
struct StartRequest {
    process: Program,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Program {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    envs: Option<BTreeMap<String, String>>,
    cwd: Option<String>,
}

/// As in E2B, the call's timeout also applies to the command.
async fn start_process(sandbox: Sandbox, mut requests: RequestStream) -> E2bResult<Messages> {
    let StartRequest {
        process,
        pty,
        tag,
        stdin,
    } = requests.read_single().await?;
    let request = CommandRequest {
        argv: [process.cmd].into_iter().chain(process.args).collect(),
        cwd: process.cwd.as_deref().map(to_absolute_path),
        env: sandbox.build_env(process.envs),
        time_limit: requests
            .timeout
            .map_or(TimeLimit::Unlimited, TimeLimit::After),
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(|terminal| terminal.size),
        tag,
    };
    let (command, output) = sandbox.session.run_command(request).await?;
    Ok(stream_events(sandbox, command, output))
}

async fn connect_process(sandbox: Sandbox, mut requests: RequestStream) -> E2bResult<Messages> {
    let command = requests
        .read_single::<Selected>()
        .await?
        .process
        .find(&sandbox)?;
    let output = command.read_output(u64::MAX);
    Ok(stream_events(sandbox, command, output))
}

fn stream_events(sandbox: Sandbox, command: CommandHandle, output: OutputReader) -> Messages {
    let started = json!({"start": {"pid": command.pid()}});
    let (stdout, stderr) = match command.request().terminal {
        Some(_) => ("pty", "pty"),
        None => ("stdout", "stderr"),
    };
    let output = stream::unfold(output, move |mut output| async move {
        let data = |name: &str, text: &str| json!({"data": {name: BASE64_STANDARD.encode(text)}});
        let event = match output.next().await? {
            Entry::Gap { missed } => data(
                stderr,
                &format!("[Cellblock] {}\n", format_gap_message(missed)),
            ),
            Entry::Event { event, .. } => match &*event {
                Event::Stdout { text } => data(stdout, text),
                Event::Stderr { text } => data(stderr, text),
                _ => json!({"keepalive": {}}),
            },
        };
        Some((Ok(event), output))
    });
    let ended = stream::once(async move { build_end_event(&sandbox, &command) });
    let events = stream::iter([Ok(started)]).chain(output).chain(ended);
    events.map(|event| Ok(json!({"event": event?}))).boxed()
}

fn build_end_event(sandbox: &Sandbox, command: &CommandHandle) -> E2bResult<Value> {
    let report = command.get_summary();
    let code = report.exit_code.unwrap_or_default();
    let status = report
        .reason
        .unwrap_or_else(|| format!("exit status {code}"));
    let end = match report.status {
        CommandStatus::Ok => json!({"exited": true, "status": status}),
        CommandStatus::Error => {
            json!({"exitCode": code, "exited": true, "status": status, "error": status})
        }
        CommandStatus::Timeout => return Err(E2bError::new(StatusCode::GATEWAY_TIMEOUT, status)),
        _ if sandbox.is_killed() => return Err(E2bError::not_running(sandbox.session.id())),
        _ => json!({"exitCode": -1, "status": status, "error": status}),
    };
    Ok(json!({"end": end}))
}

async fn list_processes(sandbox: Sandbox, _: IgnoredAny) -> E2bResult<Value> {
    let standard = sandbox.build_env(None);
    let describe = |command: CommandHandle| {
        let CommandRequest {
            argv,
            cwd,
            mut env,
            tag,
            ..
        } = command.request().clone();
        env.retain(|name, _| !standard.contains_key(name));
        let config = json!({"cmd": argv[0], "args": argv[1..], "envs": env, "cwd": cwd});
        json!({"pid": command.pid(), "tag": tag, "config": config})
    };
    Ok(json!({"processes": list_running(&sandbox)?.map(describe).collect::<Vec<_>>()}))
}

#[derive(Deserialize)]
struct UpdateRequest {
    process: Selector,
    pty: Terminal,
}

async fn resize_terminal(sandbox: Sandbox, request: UpdateRequest) -> E2bResult<Value> {
    request.process.find(&sandbox)?.resize(request.pty.size)?;
    Ok(json!({}))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    async fn write_to(self, command: &CommandHandle) -> E2bResult<()> {
        let (Self::Stdin(encoded) | Self::Pty(encoded)) = self;
        let bytes = BASE64_STANDARD.decode(encoded);
        let bytes =
            bytes.map_err(|error| E2bError::invalid(format!("input is not base64: {error}")))?;
        Ok(command.write(&bytes).await?)
    }
}

#[derive(Deserialize)]
struct InputRequest {
    process: Selector,
    input: Input,
}

async fn send_input(sandbox: Sandbox, request: InputRequest) -> E2bResult<Value> {
    request
        .input
        .write_to(&request.process.find(&sandbox)?)
        .await?;
    Ok(json!({}))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(Selected),
    Data { input: Input },
    Keepalive {},
}

async fn stream_input(sandbox: Sandbox, mut requests: RequestStream) -> E2bResult<Messages> {
    let mut command = None;
    while let Some(event) = requests.next().await? {
        match (event, &command) {
            (InputEvent::Start(selected), _) => command = Some(selected.process.find(&sandbox)?),
            (InputEvent::Data { input }, Some(command)) => input.write_to(command).await?,
            (InputEvent::Data { .. }, None) => {
                return Err(E2bError::invalid(
                    "a data message arrived before the start message",
                ));
            }
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(stream::iter([Ok(json!({}))]).boxed())
}

async fn close_stdin(sandbox: Sandbox, request: Selected) -> E2bResult<Value> {
    request.process.find(&sandbox)?.close_stdin().await?;
    Ok(json!({}))
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
}

#[derive(Deserialize)]
struct SignalRequest {
    process: Selector,
    signal: Signal,
}

async fn send_signal(sandbox: Sandbox, request: SignalRequest) -> E2bResult<Value> {
    let command = request.process.find(&sandbox)?;
    match request.signal {
        Signal::Kill => command.kill().await?,
        Signal::Terminate => command.signal(CommandSignal::Terminate)?,
    }
    Ok(json!({}))
}
