//! Keeps a session's stored record consistent with its state in memory.

use std::collections::BTreeMap;

use cellblock_model::Result;
use cellblock_model::settings::{AdapterState, Settings};
use parking_lot::Mutex;

use super::Session;
use crate::store::{Durability, SessionRecord};

/// Serializes writes, so that an older record cannot replace a newer one.
#[derive(Default)]
pub(super) struct RecordWriter(Mutex<()>);

impl RecordWriter {
    pub(super) fn write(&self, session: &Session, durability: Durability) -> Result<()> {
        let _guard = self.0.lock();
        write_record(session, build_record(session), durability)
    }

    /// Writes the record as `edit` changes it, and calls `apply` only if the write succeeded.
    pub(super) fn commit_change(
        &self,
        session: &Session,
        edit: impl FnOnce(&mut SessionRecord),
        apply: impl FnOnce(),
    ) -> Result<()> {
        let _guard = self.0.lock();
        let mut record = build_record(session);
        edit(&mut record);
        write_record(session, record, Durability::Written)?;
        apply();
        Ok(())
    }

    pub(super) fn remove(&self, session: &Session) {
        let _guard = self.0.lock();
        SessionRecord::remove(&session.directory);
    }
}

fn build_record(session: &Session) -> SessionRecord {
    let kernels = session.kernels.list_info();
    let state = session.state.lock();
    let mut record = SessionRecord {
        id: session.id.clone(),
        owner: session.owner.clone(),
        created_at: session.created_at,
        last_active: state.last_active,
        hibernated_at: state.hibernated_at,
        settings: Settings::clone(&state.settings),
        adapters: AdapterState::clone(&state.adapters),
        had_secrets: false,
        pending_notices: BTreeMap::new(),
        kernels,
    };
    drop(state);
    if record.hibernated_at.is_some() {
        record.pending_notices = (session.kernels.list().iter())
            .map(|supervisor| (supervisor.info().id, supervisor.get_undelivered_notices()))
            .collect();
    }
    record
}

fn write_record(
    session: &Session,
    mut record: SessionRecord,
    durability: Durability,
) -> Result<()> {
    if record.settings.is_ephemeral() || session.state.is_deleted() {
        SessionRecord::remove(&session.directory);
        return Ok(());
    }
    record.had_secrets = !record.settings.secrets.variables().is_empty();
    record.write(&session.directory, durability)
}
