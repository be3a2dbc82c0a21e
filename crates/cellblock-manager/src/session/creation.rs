//! Creates a session, either empty or from a copy of another's state.
//!
//! The futures of this module must not be cancelled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use cellblock_jail::Template;
use cellblock_kernel::MAIN_KERNEL;
use cellblock_kernel::connection::Loss;
use cellblock_kernel::execution::History;
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::PendingNotices;
use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::settings::{Origin, Settings, SettingsRequest};
use cellblock_model::status::Variables;
use cellblock_model::{AuditEvent, ErrorKind, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::deletion::{DeletionCause, delete_session};
use super::kernel_host::spawn_kernel;
use super::{ActivityGuard, Services, Session};
use crate::access::Caller;
use crate::admission::Reservation;
use crate::runtime::Runtime;
use crate::store::{Durability, SessionRecord, Snapshot, StateDirectory, copy_state_directory};

/// The properties of a new session that do not depend on its source.
pub(crate) struct NewSession<'a> {
    pub(crate) services: &'a Arc<Services>,
    pub(crate) runtime: &'a Arc<Runtime>,
    pub(crate) owner: &'a str,
    pub(crate) origin: Origin,
    pub(crate) args: Vec<String>,
}

/// A copy of a session's state, from which new sessions start.
#[derive(Clone)]
pub(super) struct SessionSource {
    pub(super) directory: StateDirectory,
    pub(super) bytes: u64,
    pub(super) settings: Settings,
    pub(super) kernels: Vec<KernelInfo>,
    /// The ids of the kernels whose variables had been lost, or could not be saved.
    pub(super) lost_kernels: Vec<String>,
    /// Holds the main kernel's pages.
    pub(super) staged_template: Option<Arc<Template>>,
}

pub(crate) async fn create_empty_session(
    new: NewSession<'_>,
    caller: &Caller,
    request: SettingsRequest,
) -> Result<Arc<Session>> {
    let services = new.services;
    let settings = services
        .defaults
        .apply_request(&services.defaults.settings, request);
    services
        .config
        .get_settings_policy()
        .check_settings(&settings)?;
    let reservation = services.admission.admit_new_session(new.owner)?;
    let started_at = Instant::now();
    let warm = new
        .runtime
        .pool
        .acquire_session(&settings, &new.args)
        .await?;
    services
        .metrics
        .count_start(warm.was_pooled, started_at.elapsed());
    let info = KernelInfo::new_main(&settings.kernel);
    let session = build_session(new, warm.id, reservation, settings);
    session.state.lock().live_jail = Some(warm.live_jail);
    spawn_kernel(&session, info, Some(warm.kernel), PendingNotices::default());
    session.register();
    store_or_delete(&session, Ok(())).await?;
    audit_creation(&session, caller, json!({}));
    Ok(session)
}

/// Also returns the variables that could not be restored.
pub(crate) async fn create_from_snapshot(
    new: NewSession<'_>,
    caller: &Caller,
    snapshot: &Snapshot,
    request: SettingsRequest,
) -> Result<(Arc<Session>, Vec<Loss>)> {
    let (services, record) = (new.services, &snapshot.record);
    let _pinned = services.store.snapshots.pin(snapshot).await?;
    let settings = services.defaults.apply_request(&record.settings, request);
    services
        .config
        .get_settings_policy()
        .check_settings(&settings)?;
    if settings.kernel != record.settings.kernel {
        return Err(ErrorKind::Invalid.with_message(format!(
            "kernel is {}; the snapshot's is {}",
            settings.kernel, record.settings.kernel
        )));
    }
    let source = SessionSource {
        directory: services.store.snapshots.get_directory(&record.info.id),
        bytes: record.info.bytes,
        settings,
        kernels: record.kernels.clone(),
        lost_kernels: record.lost_kernels.clone(),
        staged_template: None,
    };
    let reservation = services.admission.admit_new_session(new.owner)?;
    let (session, skipped) =
        create_from_source(new, services.store.generate_id(), reservation, source).await?;
    audit_creation(&session, caller, json!({"snapshot": record.info.id}));
    Ok((session, skipped))
}

/// Starts the main kernel, and returns the variables that it could not restore.
pub(super) async fn create_from_source(
    new: NewSession<'_>,
    id: String,
    reservation: Reservation,
    source: SessionSource,
) -> Result<(Arc<Session>, Vec<Loss>)> {
    let store = &new.services.store;
    let directory = store.get_session_directory(&id);
    if let Err(error) =
        copy_state_directory(store, source.directory, source.bytes, directory.clone()).await
    {
        directory.remove().await;
        return Err(error);
    }
    let session = build_session(new, id, reservation, source.settings);
    *session.staged_template.lock() = source.staged_template;
    let is_lost = |kernel_id: &str| source.lost_kernels.iter().any(|id| id == kernel_id);
    for info in source.kernels {
        let mut pending = PendingNotices::default();
        if is_lost(&info.id) {
            let message = "The session that this one was copied from had lost this kernel's variables, or could not save them. Files and packages were copied.";
            pending.record_outcome(Variables::Lost);
            pending.push(Notice::new(NoticeCode::VariablesLost, message));
        }
        spawn_kernel(&session, info, None, pending);
    }
    session.register();
    let starting = async {
        let _activity = ActivityGuard::begin(&session)?;
        let mut main = session.kernels.get(None)?.acquire().await?;
        let skipped = main.ensure_running().await?;
        if !is_lost(MAIN_KERNEL) {
            // The response lists the skipped variables, so the first cell need not repeat them.
            main.discard_startup_notices()?;
        }
        Ok(skipped)
    };
    let skipped = store_or_delete(&session, starting.await).await?;
    Ok((session, skipped))
}

fn build_session(
    new: NewSession<'_>,
    id: String,
    reservation: Reservation,
    settings: Settings,
) -> Arc<Session> {
    let now = Timestamp::now();
    let history = History::empty(
        new.services
            .store
            .get_session_directory(&id)
            .get_journal_files(),
    );
    let record = SessionRecord {
        id,
        owner: new.owner.into(),
        created_at: now,
        last_active: now,
        hibernated_at: None,
        settings,
        adapters: new.origin.into(),
        had_secrets: false,
        kernels: Vec::new(),
        pending_notices: BTreeMap::new(),
    };
    let session = Session::new(
        new.services,
        new.runtime,
        record,
        reservation.session,
        history,
        new.args,
    );
    session.state.lock().live_permit = Some(reservation.live);
    session
}

/// Writes the record of a session that has started. Deletes the session if either step failed.
async fn store_or_delete<T>(session: &Session, started: Result<T>) -> Result<T> {
    let stored = started.and_then(|value| {
        session
            .record
            .write(session, Durability::Written)
            .map(|()| value)
    });
    if stored.is_err() {
        delete_session(session, DeletionCause::CreationFailed).await;
    }
    stored
}

pub(super) fn audit_creation(session: &Session, caller: &Caller, mut details: Value) {
    let settings = session.get_settings();
    details["profile"] = json!(settings.profile);
    details["limits"] = json!(settings.limits);
    details["allow_hosts"] = json!(settings.network.allow_hosts);
    details["datasets"] = json!(settings.datasets);
    session
        .log
        .audit_event(AuditEvent::Created, Some(caller), details);
}
