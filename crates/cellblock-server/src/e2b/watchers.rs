//! Directory watches: streamed for the async SDK, and polled by the sync SDK.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use cellblock_workspace::{FileEvent, FileEventKind, FilePath};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::access::SANDBOX_ID_HEADER;
use super::connect::{Messages, RequestStream, streaming, unary};
use super::error::{E2bError, E2bResult};
use super::filesystem::{describe_workspace_entry, parse_writable_path};
use super::sandbox::Sandbox;
use super::state::E2bState;
use crate::http::{Routes, RoutingKey};

const MAX_QUEUED_EVENTS: usize = 1024;
/// Per sandbox, including watchers whose directory was deleted.
const MAX_WATCHERS: usize = 32;
/// A poll waits this long, so that it includes events from immediately before the call.
const POLL_DELAY: Duration = Duration::from_millis(20);

pub(super) fn routes() -> Routes<E2bState> {
    let [creating, polling, removing] = [(); 3].map({
        let watchers = Watchers::default();
        move |()| watchers.clone()
    });
    let create = unary(move |sandbox, request| creating.clone().create(sandbox, request));
    let poll = unary(move |sandbox, request| polling.clone().poll(sandbox, request));
    let remove = unary(move |sandbox, request| removing.clone().remove(sandbox, request));
    Routes::keyed_by(RoutingKey::Header(SANDBOX_ID_HEADER))
        .route(
            "/filesystem.Filesystem/WatchDir",
            streaming(Some(json!({"keepalive": {}})), stream_events),
        )
        .route("/filesystem.Filesystem/CreateWatcher", create)
        .route("/filesystem.Filesystem/GetWatcherEvents", poll)
        .route("/filesystem.Filesystem/RemoveWatcher", remove)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
}

async fn start_watch(sandbox: Sandbox, request: WatchRequest) -> E2bResult<Messages> {
    let directory = parse_writable_path(&request.path)?;
    let events = sandbox
        .session
        .open_files()?
        .watch(&directory, request.recursive)
        .await?;
    let (session, ended) = (sandbox.session.clone(), sandbox.clone());
    let events = events.then(move |event| {
        let (sandbox, directory) = (sandbox.clone(), directory.to_jail_path());
        async move { Ok(describe_event(&sandbox, &directory, event?, request.include_entry).await) }
    });
    let killed = stream::once(async move { ended }).filter_map(async |sandbox: Sandbox| {
        sandbox
            .is_killed()
            .then(|| Err(E2bError::not_running(sandbox.session.id())))
    });
    Ok(events
        .take_until(async move { session.wait_until_deleted().await })
        .chain(killed)
        .boxed())
}

async fn describe_event(
    sandbox: &Sandbox,
    directory: &str,
    event: FileEvent,
    with_entry: bool,
) -> Value {
    let kind = match event.kind {
        FileEventKind::Create => "EVENT_TYPE_CREATE",
        FileEventKind::Write => "EVENT_TYPE_WRITE",
        FileEventKind::Remove => "EVENT_TYPE_REMOVE",
        FileEventKind::Rename => "EVENT_TYPE_RENAME",
        FileEventKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    let mut described = json!({"name": event.path, "type": kind});
    if with_entry
        && let Ok(files) = sandbox.session.open_files()
        && let Ok(path) = FilePath::parse_jail_path(&format!("{directory}/{}", event.path))
        && let Ok(entry) = files.stat(&path).await
    {
        described["entry"] = describe_workspace_entry(&files, &entry).await;
    }
    described
}

async fn stream_events(sandbox: Sandbox, mut requests: RequestStream) -> E2bResult<Messages> {
    let events = start_watch(sandbox, requests.read_single().await?).await?;
    let events = events.map(|event| Ok(json!({"filesystem": event?})));
    Ok(stream::iter([Ok(json!({"start": {}}))])
        .chain(events)
        .boxed())
}

/// The queued events, by sandbox id and then by watcher id.
#[derive(Clone, Default)]
struct Watchers(Arc<Mutex<HashMap<String, HashMap<String, EventQueue>>>>);

type EventQueue = mpsc::Receiver<E2bResult<Value>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WatcherRequest {
    watcher_id: String,
}

impl Watchers {
    async fn create(self, sandbox: Sandbox, request: WatchRequest) -> E2bResult<Value> {
        let session = sandbox.session.clone();
        // A watcher outlives the call and counts against `MAX_WATCHERS`, so it requires write
        // access.
        session.caller().require_write()?;
        let mut events = start_watch(sandbox, request).await?;
        let ((sender, queue), id) = (mpsc::channel(MAX_QUEUED_EVENTS), Uuid::new_v4().to_string());
        let mut by_sandbox = self.0.lock();
        let by_id = by_sandbox
            .entry(session.id().to_owned())
            .or_insert_with(|| {
                let (watchers, session) = (self.clone(), session.clone());
                tokio::spawn(async move {
                    session.wait_until_deleted().await;
                    watchers.0.lock().remove(session.id());
                });
                HashMap::new()
            });
        if by_id.len() >= MAX_WATCHERS {
            let message = format!("the sandbox has {MAX_WATCHERS} watchers that were not stopped");
            return Err(E2bError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        by_id.insert(id.clone(), queue);
        // Read continuously: a recursive watch adds new subdirectories only as its events are
        // consumed.
        tokio::spawn(async move {
            let forward_events = async {
                while let Some(event) = events.next().await
                    && sender.send(event).await.is_ok()
                {}
            };
            tokio::select! {
                () = forward_events => {}
                () = sender.closed() => {}
            }
        });
        Ok(json!({"watcherId": id}))
    }

    async fn poll(self, sandbox: Sandbox, request: WatcherRequest) -> E2bResult<Value> {
        tokio::time::sleep(POLL_DELAY).await;
        let mut by_sandbox = self.0.lock();
        let by_id = by_sandbox.get_mut(sandbox.session.id());
        let queue = by_id
            .and_then(|by_id| by_id.get_mut(&request.watcher_id))
            .ok_or_else(build_not_found_error)?;
        let events = std::iter::from_fn(|| queue.try_recv().ok()).take(MAX_QUEUED_EVENTS);
        let events = events
            .collect::<E2bResult<Vec<_>>>()
            .map_err(E2bError::invalid)?;
        Ok(json!({"events": events}))
    }

    async fn remove(self, sandbox: Sandbox, request: WatcherRequest) -> E2bResult<Value> {
        let mut by_sandbox = self.0.lock();
        let by_id = by_sandbox.get_mut(sandbox.session.id());
        by_id
            .and_then(|by_id| by_id.remove(&request.watcher_id))
            .ok_or_else(build_not_found_error)?;
        Ok(json!({}))
    }
}

fn build_not_found_error() -> E2bError {
    E2bError::not_found("watcher not found")
}
