//! Changes a session's settings or adapter state. A change takes effect completely or not at all.

use std::sync::Arc;

use cellblock_model::settings::{AdapterState, MEBIBYTE, Settings, SettingsRequest};
use cellblock_model::{AuditEvent, ErrorKind, Result};
use serde_json::json;

use super::Session;
use crate::access::Caller;
use crate::runtime::LiveJail;

/// This future must not be cancelled.
pub(crate) async fn change_settings(
    session: &Session,
    caller: &Caller,
    request: SettingsRequest,
) -> Result<()> {
    if request.snapshot.is_some() {
        return Err(ErrorKind::Invalid.with_message("snapshot is fixed when a session is created"));
    }
    let change_guard = session.jail.change_lock.lock().await;
    let previous = session.get_settings();
    let next = Arc::new(session.services.defaults.apply_request(&previous, request));
    if caller.session().is_some() {
        previous.check_not_widened(&next)?;
    }
    session
        .services
        .config
        .get_settings_policy()
        .check_settings(&next)?;
    previous.check_change(&next)?;
    let live = session.state.get_live_jail();
    if let Some(live) = &live {
        check_applicable(live, &previous, &next)?;
    }
    let affects_kernels =
        previous.requires_kernel_reconfiguration(&next) || previous.checkpoints != next.checkpoints;
    let list_affected_kernels = || {
        session
            .kernels
            .list()
            .into_iter()
            .filter(|_| affects_kernels)
    };
    list_affected_kernels().try_for_each(|supervisor| supervisor.check_capacity())?;

    // The record is written first, because lowering a limit may kill a process and cannot be undone.
    commit_settings(session, &next)?;
    if let Some(live) = live
        && let Err(error) = live.set_limits(next.limits).await
    {
        if commit_settings(session, &previous).is_err() {
            // The next successful write corrects the record.
            session.state.lock().settings = previous;
        }
        return Err(ErrorKind::Conflict
            .with_message(format!("the new limits could not be applied: {error}")));
    }
    session.state.notify_schedule_changed();
    for supervisor in session.kernels.list() {
        supervisor.set_redactor(next.secrets.redactor());
    }
    drop(change_guard);
    publish_change(session, caller);
    for supervisor in list_affected_kernels() {
        // Queued now, so that the next cell sees the change. Not awaited, because a cell may be running.
        let acquiring = supervisor.acquire();
        tokio::spawn(async move { acquiring.await?.reconfigure().await });
    }
    Ok(())
}

pub(crate) async fn update_adapter_state(
    session: &Session,
    caller: &Caller,
    edit: impl FnOnce(&mut AdapterState),
) -> Result<()> {
    let _change_guard = session.jail.change_lock.lock().await;
    let mut next = AdapterState::clone(&session.state.lock().adapters);
    edit(&mut next);
    next.check_size()?;
    session.record.commit_change(
        session,
        |record| record.adapters = next.clone(),
        || session.state.lock().adapters = Arc::new(next.clone()),
    )?;
    publish_change(session, caller);
    Ok(())
}

/// Rejects a change that the running jail cannot take.
fn check_applicable(live: &LiveJail, previous: &Settings, next: &Settings) -> Result<()> {
    if live.uses_tmpfs() && (!next.is_ephemeral() || next.limits.disk_mb != previous.limits.disk_mb)
    {
        let message = "this session keeps its files in memory, so its retention_s and limits.disk_mb are fixed";
        return Err(ErrorKind::Conflict.with_message(message));
    }
    // The cgroup would accept such a limit, because it also has the checkpoints' allowance.
    let used_mb = live.jail.memory_bytes() / MEBIBYTE;
    if next.limits.memory_mb < previous.limits.memory_mb.min(used_mb) {
        let message = format!("limits.memory_mb is below the {used_mb} MiB in use");
        return Err(ErrorKind::Conflict.with_message(message));
    }
    Ok(())
}

fn commit_settings(session: &Session, settings: &Arc<Settings>) -> Result<()> {
    session.record.commit_change(
        session,
        |record| record.settings = Settings::clone(settings),
        || session.state.lock().settings = settings.clone(),
    )
}

fn publish_change(session: &Session, caller: &Caller) {
    let details = json!({"limits": session.get_settings().limits});
    session
        .log
        .publish_event(AuditEvent::Changed, Some(caller), details);
}
