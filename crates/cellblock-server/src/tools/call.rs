//! The context of a tool call: its caller, session and progress.

use std::sync::Arc;

use cellblock_manager::output::{Entry, Event, Follower};
use cellblock_manager::{Caller, ErrorKind, Manager, Result, SessionHandle, SettingsRequest};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;

use super::ToolResponse;
use crate::http::BodyKeys;

const PROGRESS_TAIL_BYTES: usize = 200;

/// The argument of any tool that determines which node of a cluster handles the call.
#[derive(Default, Deserialize)]
pub(crate) struct SessionArgument {
    session_id: Option<String>,
}

impl SessionArgument {
    pub(crate) fn to_keys(&self) -> BodyKeys {
        BodyKeys::for_session(self.session_id.as_deref())
    }
}

pub(crate) struct ToolCall {
    pub(crate) manager: Manager,
    pub(crate) caller: Caller,
    pub(crate) progress: Progress,
}

impl ToolCall {
    pub(super) fn open_session(&self, id: &str) -> Result<SessionHandle> {
        let session = self.manager.get_session(&self.caller, id);
        session.map_err(|error| match error.kind {
            ErrorKind::NotFound | ErrorKind::Expired => {
                error.with_hint("call run_code without a session_id to start a new session")
            }
            _ => error,
        })
    }

    /// Runs `operation` in session `id`, or else in the token's session, or else in a new one.
    pub(super) async fn run_in_session<F: Future<Output = Result<ToolResponse>>>(
        &self,
        id: Option<String>,
        operation: impl FnOnce(SessionHandle) -> F,
    ) -> Result<ToolResponse> {
        if let Some(id) = id.as_deref().or(self.caller.session()) {
            return Ok(operation(self.open_session(id)?).await?.with_session_id(id));
        }
        let creating = self
            .manager
            .create_session(&self.caller, SettingsRequest::default());
        let session = creating.await?.session;
        // If the call fails or is cancelled, the client never receives the new session's id.
        let new_session = session.clone();
        let cleanup = CleanupGuard::new(async move { new_session.delete().await });
        let response = operation(session.clone()).await?;
        cleanup.disarm();
        Ok(response.with_session_id(session.id()))
    }
}

/// Spawns its task on drop, unless `disarm` was called.
pub(super) struct CleanupGuard(Option<BoxFuture<'static, Result<()>>>);

impl CleanupGuard {
    pub(super) fn new(task: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self(Some(Box::pin(task)))
    }

    pub(super) fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        self.0.take().map(tokio::spawn);
    }
}

/// The tail of a call's stdout and stderr.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Mutex<String>>);

impl Progress {
    pub(crate) fn set(&self, line: &str) {
        line.clone_into(&mut self.0.lock());
    }

    /// Returns the last non-empty line, or the last frame of a progress bar.
    pub(crate) fn get_last_line(&self) -> String {
        let tail = self.0.lock();
        let mut lines = tail.rsplit(['\n', '\r']).map(str::trim);
        let line = lines.find(|line| !line.is_empty());
        line.unwrap_or("Running").to_owned()
    }

    /// Records the output in `events` until the stream ends.
    pub(super) async fn follow(&self, mut events: Follower) {
        while let Some(entry) = events.next().await {
            if let Entry::Event { event, .. } = entry
                && let Event::Stdout { text } | Event::Stderr { text } = &*event
            {
                let mut tail = self.0.lock();
                *tail = [
                    get_tail(&tail, PROGRESS_TAIL_BYTES),
                    get_tail(text, PROGRESS_TAIL_BYTES),
                ]
                .concat();
            }
        }
    }
}

/// Returns at most the last `bytes` bytes of `text`, starting at a character boundary.
pub(super) fn get_tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}
