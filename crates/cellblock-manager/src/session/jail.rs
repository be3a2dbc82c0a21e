//! Starts and destroys a session's jail, and opens its files with or without one.

use std::sync::{Arc, Weak};

use cellblock_model::settings::MEBIBYTE;
use cellblock_model::{AuditEvent, Result};
use cellblock_workspace::Storage;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::MutexGuard;

use super::Session;
use crate::runtime::LiveJail;
use crate::store::Durability;

#[derive(Default)]
pub(super) struct JailSlot {
    /// Held while a jail is started or destroyed, and while the settings change.
    pub(super) change_lock: tokio::sync::Mutex<()>,
    /// The storage while there is no jail. Concurrent calls share it, and therefore its quota.
    hibernated_storage: Mutex<Weak<Storage>>,
}

/// Returns the session's jail, and starts one if necessary.
pub(crate) async fn wake_session(session: &Session) -> Result<Arc<LiveJail>> {
    let _change_guard = session.jail.change_lock.lock().await;
    session.state.check_exists()?;
    match session.state.get_live_jail() {
        Some(live) if !live.has_ended() => return Ok(live),
        Some(ended) => ended.jail.destroy().await,
        None => {}
    }
    acquire_live_permit(session)?;
    let kernels = session.kernels.list_info();
    let images = kernels.iter().filter_map(|info| {
        Some(
            session
                .directory
                .get_state_files(&info.id)
                .image
                .find_newest()?
                .to_owned(),
        )
    });
    let live = session
        .runtime
        .launcher
        .start_jail(
            &session.directory,
            &session.get_settings(),
            images.collect(),
        )
        .await?;
    let was_hibernated = {
        let mut state = session.state.lock();
        state.live_jail = Some(live.clone());
        state.hibernated_at.take().is_some()
    };
    session.state.notify_schedule_changed();
    if was_hibernated {
        session
            .log
            .publish_event(AuditEvent::Woken, None, json!({}));
        session.record.write(session, Durability::Written)?;
    }
    Ok(live)
}

/// As [`wake_session`], for a kernel that starts empty. A jail that was built on an earlier
/// environment for an image is replaced, unless something else still runs in it.
pub(super) async fn wake_on_current_environment(session: &Session) -> Result<Arc<LiveJail>> {
    let live = wake_session(session).await?;
    let is_unused = async || {
        session.kernels.count() == 1
            && live
                .jail
                .measure_usage()
                .await
                .is_ok_and(|usage| usage.processes == 0)
    };
    if live.jail.uses_current_environment() || !is_unused().await {
        return Ok(live);
    }
    live.jail.destroy().await;
    wake_session(session).await
}

pub(super) fn acquire_live_permit(session: &Session) -> Result<()> {
    if session.state.lock().live_permit.is_none() {
        let permit = session
            .services
            .admission
            .admit_live_session(&session.owner)?;
        session.state.lock().live_permit.get_or_insert(permit);
    }
    Ok(())
}

/// `_change_guard` is the guard of [`JailSlot::change_lock`].
pub(super) async fn destroy_jail(session: &Session, _change_guard: MutexGuard<'_, ()>) {
    if let Some(live) = session.state.get_live_jail() {
        live.jail.destroy().await;
    }
    let mut state = session.state.lock();
    (state.live_jail, state.hibernated_at) = (None, Some(Timestamp::now()));
    state.clear_elapsed_deadline();
    // A call that is waiting to wake the session keeps the permit, and releases it when it ends.
    if state.active_call_count == 0 || session.state.is_deleted() {
        state.live_permit = None;
    }
    session.state.notify_schedule_changed();
}

/// Opens the session's files without waking it.
pub(crate) fn open_storage(session: &Session) -> Result<Arc<Storage>> {
    if let Some(live) = session.state.get_live_jail() {
        return Ok(live.storage.clone());
    }
    let mut shared = session.jail.hibernated_storage.lock();
    let storage = match shared.upgrade() {
        Some(storage) => storage,
        None => {
            let directory = Arc::new(session.directory.open_storage()?.into());
            Storage::open(directory, session.services.config.get_file_owner())?
        }
    };
    *shared = Arc::downgrade(&storage);
    storage.set_quota(session.get_settings().limits.disk_mb * MEBIBYTE);
    session.services.store.disk.apply_reserve(&storage);
    Ok(storage)
}
