//! Indexes the sessions by id and by creation time.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use cellblock_model::{Error, ErrorKind, Result};
use parking_lot::RwLock;

use super::Session;
use crate::store::{ExpiredIds, build_cursor};

pub(crate) struct Registry(RwLock<Indexes>);

struct Indexes {
    by_id: HashMap<String, Arc<Session>>,
    by_cursor: BTreeMap<String, Arc<Session>>,
    expired_ids: ExpiredIds,
}

impl Registry {
    pub(crate) fn new(expired_ids: ExpiredIds) -> Self {
        Self(RwLock::new(Indexes {
            by_id: HashMap::new(),
            by_cursor: BTreeMap::new(),
            expired_ids,
        }))
    }

    pub(super) fn insert(&self, session: &Arc<Session>) {
        let mut indexes = self.0.write();
        indexes.by_id.insert(session.id.clone(), session.clone());
        indexes.by_cursor.insert(
            build_cursor(session.created_at, &session.id),
            session.clone(),
        );
    }

    pub(super) fn remove(&self, session: &Session, has_expired: bool) {
        let mut indexes = self.0.write();
        indexes.by_id.remove(&session.id);
        indexes
            .by_cursor
            .remove(&build_cursor(session.created_at, &session.id));
        if has_expired {
            indexes.expired_ids.insert(&session.id);
        }
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Session>> {
        let indexes = self.0.read();
        match indexes.by_id.get(id) {
            Some(session) => Ok(session.clone()),
            None if indexes.expired_ids.contains(id) => Err(ErrorKind::Expired
                .with_message(format!(
                    "session {id} expired, and its files and variables were deleted"
                ))
                .with_hint(
                    "create a new one; idle_timeout_s and retention_s say how long it is kept",
                )),
            None => Err(build_not_found_error(id)),
        }
    }

    /// Up to `limit` sessions after the cursor `after` that `predicate` accepts, oldest first.
    pub(crate) fn list_page(
        &self,
        after: Option<&str>,
        limit: usize,
        predicate: impl Fn(&Session) -> bool,
    ) -> Vec<Arc<Session>> {
        let range = (
            after.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        );
        let indexes = self.0.read();
        let sessions = indexes
            .by_cursor
            .range::<str, _>(range)
            .map(|(_, session)| session);
        sessions
            .filter(|session| predicate(session))
            .take(limit)
            .cloned()
            .collect()
    }

    pub(crate) fn list_all(&self) -> Vec<Arc<Session>> {
        self.list_page(None, usize::MAX, |_| true)
    }

    /// The memory that all sessions use, in bytes.
    pub(crate) fn measure_memory(&self) -> u64 {
        let jails = self
            .list_all()
            .into_iter()
            .filter_map(|session| session.state.get_live_jail());
        jails.map(|live| live.jail.memory_bytes()).sum()
    }
}

pub(crate) fn build_not_found_error(id: &str) -> Error {
    ErrorKind::NotFound.with_message(format!("there is no session {id:.64}"))
}
