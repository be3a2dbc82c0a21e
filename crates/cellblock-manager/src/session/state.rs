//! A session's mutable state, and the lifecycle schedule that follows from it.

use std::sync::Arc;

use cellblock_model::Result;
use cellblock_model::settings::{AdapterState, DeadlineAction, Settings};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::build_not_found_error;
use crate::admission::{LiveSessionPermit, SessionPermit};
use crate::command::SettingsSource;
use crate::runtime::LiveJail;

/// A shared reference to one session's [`State`].
#[derive(Clone)]
pub(crate) struct SessionState(Arc<Shared>);

struct Shared {
    session_id: String,
    state: Mutex<State>,
    schedule_changed: Notify,
    deleted: CancellationToken,
}

pub(crate) struct State {
    pub(crate) settings: Arc<Settings>,
    pub(crate) adapters: Arc<AdapterState>,
    pub(super) live_jail: Option<Arc<LiveJail>>,
    /// `None` once the session is deleted.
    pub(super) permit: Option<SessionPermit>,
    /// Acquired by the call that will wake the session, so that a full server rejects that call.
    pub(super) live_permit: Option<LiveSessionPermit>,
    pub(super) active_call_count: usize,
    pub(crate) last_active: Timestamp,
    /// `None` while the session has processes.
    pub(crate) hibernated_at: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LifecycleAction {
    HibernateWhenIdle,
    HibernateAtDeadline,
    Delete,
}

impl SessionState {
    pub(super) fn new(session_id: String, state: State) -> Self {
        Self(Arc::new(Shared {
            session_id,
            state: Mutex::new(state),
            schedule_changed: Notify::new(),
            deleted: CancellationToken::new(),
        }))
    }

    pub(super) fn get_session_id(&self) -> &str {
        &self.0.session_id
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub(crate) fn get_settings(&self) -> Arc<Settings> {
        self.lock().settings.clone()
    }

    pub(crate) fn to_settings_source(&self) -> SettingsSource {
        let state = self.clone();
        Arc::new(move || state.get_settings())
    }

    pub(crate) fn get_live_jail(&self) -> Option<Arc<LiveJail>> {
        self.lock().live_jail.clone()
    }

    /// Makes the reaper recompute [`State::get_next_action`].
    pub(super) fn notify_schedule_changed(&self) {
        self.0.schedule_changed.notify_one();
    }

    pub(super) async fn wait_for_schedule_change(&self) {
        self.0.schedule_changed.notified().await;
    }

    /// Marks the session as deleted if it exists and `is_due` returns true. The lock is held
    /// throughout, so no call can begin in between.
    pub(super) fn mark_deleted_if(&self, is_due: impl FnOnce(&State) -> bool) -> bool {
        let mut state = self.lock();
        if self.is_deleted() || !is_due(&state) {
            return false;
        }
        self.0.deleted.cancel();
        state.permit = None;
        true
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.0.deleted.is_cancelled()
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        match self.is_deleted() {
            true => Err(build_not_found_error(self.get_session_id())),
            false => Ok(()),
        }
    }

    pub(crate) async fn wait_until_deleted(&self) {
        self.0.deleted.cancelled().await;
    }
}

impl State {
    /// When the idle timeout elapses, unless a call comes first. `None` while hibernated.
    pub(crate) fn get_hibernation_time(&self) -> Option<Timestamp> {
        let idle_since = match self.active_call_count {
            0 => self.last_active,
            _ => Timestamp::now(),
        };
        self.hibernated_at
            .is_none()
            .then(|| idle_since + self.settings.idle_timeout_s.duration())
    }

    /// When the retention elapses, unless a call comes first.
    pub(crate) fn get_expiry_time(&self) -> Option<Timestamp> {
        let hibernated_at = self.get_hibernation_time().or(self.hibernated_at)?;
        Some(hibernated_at.max(self.last_active) + self.settings.retention_s?.duration())
    }

    /// The next action and its time, unless a call comes first.
    pub(super) fn get_next_action(&self) -> Option<(Timestamp, LifecycleAction)> {
        use LifecycleAction::{Delete, HibernateAtDeadline, HibernateWhenIdle};
        let is_ephemeral = self.settings.is_ephemeral();
        let when_idle = match self.get_hibernation_time() {
            Some(at) if is_ephemeral => Some((at, Delete)),
            Some(at) => Some((at, HibernateWhenIdle)),
            // The end of the last call notifies the reaper.
            None if self.active_call_count > 0 => None,
            None => self.get_expiry_time().map(|at| (at, Delete)),
        };
        let at_deadline = self.settings.deadline.map(|deadline| match deadline.then {
            DeadlineAction::Hibernate if !is_ephemeral => (deadline.at, HibernateAtDeadline),
            _ => (deadline.at, Delete),
        });
        match at_deadline {
            Some((at, _)) if at <= Timestamp::now() => at_deadline,
            _ => at_deadline
                .into_iter()
                .chain(when_idle)
                .min_by_key(|(at, _)| *at),
        }
    }

    pub(super) fn is_due(&self, expected: LifecycleAction) -> bool {
        let now = Timestamp::now();
        self.get_next_action()
            .is_some_and(|(at, action)| action == expected && at <= now)
    }

    /// A hibernation satisfies a `hibernate` deadline that has passed.
    pub(super) fn clear_elapsed_deadline(&mut self) {
        if self.is_due(LifecycleAction::HibernateAtDeadline) {
            Arc::make_mut(&mut self.settings).deadline = None;
        }
    }
}
