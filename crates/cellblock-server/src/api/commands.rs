//! Commands: programs that run in a session's jail.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use cellblock_manager::commands::{
    CommandHandle, CommandReport, CommandRequest, CommandSignal, OutputReader, TerminalSize,
    TimeLimit,
};
use cellblock_manager::output::Entry;
use cellblock_manager::{Caller, ErrorKind, Manager, Seconds};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::executions::StreamOptions;
use crate::http::{
    ApiError, ApiResult, EventStream, JsonBody, OpenSession, PathParts, QueryString, Routes,
    RoutingKey, build_gap_event, build_sse_event, read_body,
};

const MAX_STDIN_MEBIBYTES: u64 = 16;

pub(super) fn routes() -> Routes {
    Routes::keyed_by(RoutingKey::PathId)
        .routes(routes!(run_command, list_commands))
        .routes(routes!(get_command, kill_command))
        .routes(routes!(write_to_command))
        .routes(routes!(signal_command))
        .routes(routes!(resize_terminal))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct PathParameters {
    #[serde(rename = "id")]
    _session: String,
    command_id: String,
}

/// Extracts the command with the path's `{command_id}`, and the caller.
struct SelectedCommand(CommandHandle, Caller);

impl FromRequestParts<Manager> for SelectedCommand {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, manager: &Manager) -> ApiResult<Self> {
        let OpenSession(session) = OpenSession::from_request_parts(parts, manager).await?;
        let PathParts(PathParameters { command_id, .. }) =
            PathParts::from_request_parts(parts, manager).await?;
        Ok(Self(
            session.get_command(&command_id)?,
            session.caller().clone(),
        ))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RunRequest {
    /// A line for bash. Give this or `argv`; a terminal with neither runs bash.
    command: Option<String>,
    /// A program and its arguments, which no shell reads.
    argv: Option<Vec<String>>,
    /// Absolute, or relative to the workspace.
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    /// By default the session's. With null, it runs until the session hibernates.
    #[serde(default, deserialize_with = "deserialize_time_limit")]
    #[schema(value_type = Option<f64>)]
    timeout_s: TimeLimit,
    /// With true, standard input stays open for the `stdin` route. Otherwise it is empty.
    stdin: Option<bool>,
    terminal: Option<TerminalSize>,
    /// With false, the answer is 202 as soon as it has started.
    wait: Option<bool>,
}

fn deserialize_time_limit<'de, D: Deserializer<'de>>(input: D) -> Result<TimeLimit, D::Error> {
    Ok(Option::<Seconds>::deserialize(input)?.map_or(TimeLimit::Unlimited, TimeLimit::After))
}

/// Runs a program. With `Accept: text/event-stream`, its output comes first and the result last.
#[utoipa::path(
    post,
    path = "/v1/sessions/{id}/commands",
    params(("id" = String, Path)),
    request_body = RunRequest,
    responses(
        (status = OK, content((CommandReport = "application/json"), (String = "text/event-stream"))),
        (status = ACCEPTED, body = CommandReport),
    ),
)]
async fn run_command(
    OpenSession(session): OpenSession,
    headers: HeaderMap,
    JsonBody(request): JsonBody<RunRequest>,
) -> ApiResult<Response> {
    let argv = match (request.command, request.argv) {
        (Some(line), None) => vec!["bash".into(), "-c".into(), "--".into(), line],
        (None, Some(argv)) => argv,
        (None, None) if request.terminal.is_some() => vec!["bash".into()],
        _ => {
            return Err(ErrorKind::Invalid
                .with_message("exactly one of command and argv is required")
                .into());
        }
    };
    let started = session.run_command(CommandRequest {
        argv,
        cwd: request.cwd,
        env: request.env.unwrap_or_default(),
        time_limit: request.timeout_s,
        stdin: request.stdin.unwrap_or_default(),
        terminal: request.terminal,
        tag: None,
    });
    let (command, output) = started.await?;
    if request.wait == Some(false) {
        return Ok((StatusCode::ACCEPTED, Json(command.get_report())).into_response());
    }
    if EventStream::is_requested(&headers) {
        return Ok(stream_command(session.caller(), command, output));
    }
    drop(output);
    command.wait_for_exit().await;
    Ok(Json(command.get_report()).into_response())
}

fn stream_command(caller: &Caller, command: CommandHandle, output: OutputReader) -> Response {
    let id = [("cellblock-command-id", command.id().to_owned())];
    let started = build_sse_event(
        None,
        "started",
        &json!({"id": command.id(), "pid": command.pid()}),
    );
    let output = stream::unfold(output, async |mut output| {
        let event = match output.next().await? {
            Entry::Event { id, event } => build_sse_event(Some(id), event.name(), &event),
            Entry::Gap { missed } => build_gap_event(missed),
        };
        Some((event, output))
    });
    let result =
        stream::once(async move { build_sse_event(None, "result", &command.get_report()) });
    let events = stream::iter([started]).chain(output).chain(result);
    (id, EventStream::respond(caller, events)).into_response()
}

#[derive(Serialize, ToSchema)]
struct CommandList {
    commands: Vec<CommandReport>,
}

/// Lists the commands that run and the latest that have ended, without their output.
#[utoipa::path(get, path = "/v1/sessions/{id}/commands", params(("id" = String, Path)), responses((status = OK, body = CommandList)))]
async fn list_commands(OpenSession(session): OpenSession) -> ApiResult<Json<CommandList>> {
    let commands = session
        .list_commands()?
        .iter()
        .map(CommandHandle::get_summary)
        .collect();
    Ok(Json(CommandList { commands }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FetchQuery {
    /// With true, the answer comes when the command has ended.
    wait: Option<bool>,
}

/// Fetches a command as it stands, or streams its output from `Last-Event-ID` on.
#[utoipa::path(
    get,
    path = "/v1/sessions/{id}/commands/{command_id}",
    params(PathParameters, ("Last-Event-ID" = Option<u64>, Header, format = "uint64", maximum = 18446744073709551615u64), FetchQuery),
    responses((status = OK, content((CommandReport = "application/json"), (String = "text/event-stream")))),
)]
async fn get_command(
    SelectedCommand(command, caller): SelectedCommand,
    QueryString(query): QueryString<FetchQuery>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let after = StreamOptions::from_headers(&headers)?.after;
    if after.is_some() || EventStream::is_requested(&headers) {
        let output = command.read_output(after.unwrap_or(0));
        return Ok(stream_command(&caller, command, output));
    }
    if query.wait == Some(true) {
        command.wait_for_exit().await;
    }
    Ok(Json(command.get_report()).into_response())
}

/// Kills a command with all that it started, and answers when it has ended.
#[utoipa::path(delete, path = "/v1/sessions/{id}/commands/{command_id}", params(PathParameters), responses((status = OK, body = CommandReport)))]
async fn kill_command(
    SelectedCommand(command, _): SelectedCommand,
) -> ApiResult<Json<CommandReport>> {
    command.kill().await?;
    Ok(Json(command.get_report()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InputQuery {
    /// With true, standard input ends after this body.
    close: Option<bool>,
}

/// Writes the body to a command's standard input, or types it at its terminal.
#[utoipa::path(
    post,
    path = "/v1/sessions/{id}/commands/{command_id}/stdin",
    params(PathParameters, InputQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = NO_CONTENT)),
)]
async fn write_to_command(
    SelectedCommand(command, _): SelectedCommand,
    QueryString(query): QueryString<InputQuery>,
    request: Request,
) -> ApiResult<StatusCode> {
    let input = read_body(request, MAX_STDIN_MEBIBYTES).await?;
    let close = query.close == Some(true);
    if !(close && input.is_empty()) {
        command.write(&input).await?;
    }
    if close {
        command.close_stdin().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignalRequest {
    signal: CommandSignal,
}

/// Signals a command's process group.
#[utoipa::path(post, path = "/v1/sessions/{id}/commands/{command_id}/signal", params(PathParameters), request_body = SignalRequest, responses((status = NO_CONTENT)))]
async fn signal_command(
    SelectedCommand(command, _): SelectedCommand,
    JsonBody(request): JsonBody<SignalRequest>,
) -> ApiResult<StatusCode> {
    command.signal(request.signal)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Changes the size of a command's terminal.
#[utoipa::path(post, path = "/v1/sessions/{id}/commands/{command_id}/resize", params(PathParameters), request_body = TerminalSize, responses((status = NO_CONTENT)))]
async fn resize_terminal(
    SelectedCommand(command, _): SelectedCommand,
    JsonBody(size): JsonBody<TerminalSize>,
) -> ApiResult<StatusCode> {
    command.resize(size)?;
    Ok(StatusCode::NO_CONTENT)
}
