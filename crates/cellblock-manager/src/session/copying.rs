//! Copies a session's state between two cells, for a named snapshot or for a fork.
//!
//! The futures of this module must not be cancelled.

use std::sync::Arc;

use cellblock_kernel::MAIN_KERNEL;
use cellblock_kernel::connection::Loss;
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::CopyPurpose;
use cellblock_model::settings::{MEBIBYTE, Origin, PYTHON_KERNEL, Settings};
use cellblock_model::status::Variables;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{AuditEvent, Result};
use futures_util::future::join_all;
use jiff::Timestamp;
use serde_json::json;

use super::creation::{NewSession, SessionSource, audit_creation, create_from_source};
use super::deletion::{DeletionCause, delete_session};
use super::{Session, open_storage};
use crate::access::Caller;
use crate::admission::Reservation;
use crate::store::{PendingBatch, SnapshotInfo, SnapshotRecord, StateDirectory, copy_storage};

/// Fills the new directory `target`. Also returns the variables that could not be saved.
async fn copy_state(
    session: &Session,
    target: &StateDirectory,
    purpose: CopyPurpose,
) -> Result<(SessionSource, Vec<Loss>)> {
    let (_exclusive, mut kernels) = session.kernels.acquire_all().await?;
    target.create()?;
    let (mut skipped, mut lost_kernels) = (Vec::new(), Vec::new());
    let infos = session.kernels.list_info();
    for kernel in &mut kernels {
        let id = kernel.get_kernel_id();
        skipped.extend(
            kernel
                .copy_variables(target.get_state_files(&id), purpose)
                .await?,
        );
        let has_unsavable_state = |info: &KernelInfo| {
            info.id == id && info.kernel != PYTHON_KERNEL && info.execution_count > 0
        };
        if kernel.get_pending_variables() == Variables::Lost
            || infos.iter().any(has_unsavable_state)
        {
            lost_kernels.push(id);
        }
    }
    let source = SessionSource {
        directory: target.clone(),
        bytes: copy_storage(
            &session.services.store,
            open_storage(session)?,
            target.clone(),
        )
        .await?,
        settings: Settings::clone(&session.get_settings()),
        kernels: infos,
        lost_kernels,
        staged_template: None,
    };
    Ok((source, skipped))
}

/// Leaves the session live or hibernated, as it was.
pub(crate) async fn take_snapshot(
    session: &Session,
    caller: &Caller,
    name: Option<String>,
) -> Result<SnapshotInfo> {
    let services = session.services.clone();
    let id = services.store.generate_id();
    let directory = services.store.snapshots.get_directory(&id);
    let writing = async {
        let (source, skipped) = copy_state(session, &directory, CopyPurpose::NamedSnapshot).await?;
        let info = SnapshotInfo {
            id,
            name,
            session_id: session.id.clone(),
            created_at: Timestamp::now(),
            bytes: source.bytes,
            skipped,
        };
        let record = SnapshotRecord {
            info: info.clone(),
            owner: session.owner.clone(),
            settings: Settings {
                secrets: Default::default(),
                deadline: None,
                ..source.settings
            },
            kernels: source.kernels,
            lost_kernels: source.lost_kernels,
        };
        run_blocking(move || services.store.snapshots.add(record, &services.config)).await?;
        Ok(info)
    };
    let written: Result<SnapshotInfo> = writing.await;
    match &written {
        Ok(info) => session.log.publish_event(
            AuditEvent::SnapshotTaken,
            Some(caller),
            json!({"snapshot": info.id}),
        ),
        Err(_) => directory.remove().await,
    }
    written
}

/// Creates `count` copies of `parent`, or none. Also returns the variables that they lack.
pub(crate) async fn fork_session(
    parent: &Session,
    caller: &Caller,
    count: usize,
    origin: Origin,
) -> Result<(Vec<Arc<Session>>, Vec<Loss>)> {
    let services = &parent.services;
    let reservations = (0..count)
        .map(|_| services.admission.admit_new_session(&parent.owner))
        .collect::<Result<Vec<_>>>()?;
    // This directory has no record, so after a crash the next start deletes it.
    let staging = services
        .store
        .get_session_directory(&services.store.generate_id());
    let forking = async {
        let (source, skipped) = copy_state(parent, &staging, CopyPurpose::Fork).await?;
        Result::<_>::Ok((
            create_forks(parent, source, reservations, origin).await?,
            skipped,
        ))
    };
    let forked = forking.await;
    tokio::spawn(staging.remove());
    let (forks, mut skipped) = forked?;
    let mut sessions = Vec::new();
    for (fork, not_restored) in forks {
        audit_creation(&fork, caller, json!({"forked_from": parent.id}));
        let is_new = |loss: &Loss| !skipped.iter().any(|known| known.name == loss.name);
        skipped.extend(not_restored.into_iter().filter(is_new).collect::<Vec<_>>());
        sessions.push(fork);
    }
    Ok((sessions, skipped))
}

async fn create_forks(
    parent: &Session,
    mut source: SessionSource,
    reservations: Vec<Reservation>,
    origin: Origin,
) -> Result<Vec<(Arc<Session>, Vec<Loss>)>> {
    if reservations.len() > 1 {
        let image = source.directory.get_state_files(MAIN_KERNEL).image.current;
        let max_bytes = source.settings.limits.memory_mb * MEBIBYTE;
        source.staged_template = parent
            .runtime
            .staged_templates
            .stage_for_forks(image, max_bytes)
            .await;
    }
    let store = &parent.services.store;
    let ids: Vec<_> = reservations.iter().map(|_| store.generate_id()).collect();
    let batch = PendingBatch::begin(store, &ids)?;
    let creating = ids.into_iter().zip(reservations).map(|(id, reservation)| {
        let new = NewSession {
            services: &parent.services,
            runtime: &parent.runtime,
            owner: &parent.owner,
            origin: origin.clone(),
            args: Vec::new(),
        };
        create_from_source(new, id, reservation, source.clone())
    });
    let (mut forks, mut outcome) = (Vec::new(), Ok(()));
    for created in join_all(creating).await {
        match created {
            Ok(fork) => forks.push(fork),
            Err(error) => outcome = Err(error),
        }
    }
    if let Err(error) = outcome.and_then(|()| batch.commit()) {
        join_all(
            forks
                .iter()
                .map(|(fork, _)| delete_session(fork, DeletionCause::CreationFailed)),
        )
        .await;
        let _ = batch.commit();
        return Err(error);
    }
    Ok(forks)
}
