//! The named snapshots: a session's variables, files and packages, from which new sessions start.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use cellblock_model::settings::MEBIBYTE;
use cellblock_model::{ErrorKind, IoContext, Result};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard};

use super::{SnapshotRecord, StateDirectory};
use crate::config::Config;

pub(crate) struct Snapshot {
    pub(crate) record: SnapshotRecord,
    /// Held for reading while a session is copied from the snapshot.
    deletion_lock: RwLock<()>,
}

pub(crate) struct SnapshotCatalog {
    root: PathBuf,
    by_id: Mutex<BTreeMap<String, Arc<Snapshot>>>,
}

impl SnapshotCatalog {
    pub(super) fn load(root: PathBuf) -> Result<Self> {
        let by_id = SnapshotRecord::read_all(&root)?
            .into_iter()
            .map(build_entry)
            .collect();
        Ok(Self {
            root,
            by_id: Mutex::new(by_id),
        })
    }

    pub(crate) fn get_directory(&self, id: &str) -> StateDirectory {
        StateDirectory::new(self.root.join(id))
    }

    /// The snapshots whose owner `is_visible` accepts, oldest first.
    pub(crate) fn list(&self, is_visible: impl Fn(&str) -> bool) -> Vec<Arc<Snapshot>> {
        let by_id = self.by_id.lock();
        let visible = by_id
            .values()
            .filter(|snapshot| is_visible(&snapshot.record.owner));
        let mut visible: Vec<_> = visible.cloned().collect();
        visible.sort_by_key(|snapshot| snapshot.record.info.created_at);
        visible
    }

    /// Returns the snapshot whose id is `key`, or else the newest whose name is `key`.
    pub(crate) fn find(
        &self,
        key: &str,
        is_visible: impl Fn(&str) -> bool,
    ) -> Result<Arc<Snapshot>> {
        let visible = self.list(is_visible);
        let by_id = visible
            .iter()
            .find(|snapshot| snapshot.record.info.id == key);
        let by_name = || {
            visible
                .iter()
                .rfind(|snapshot| snapshot.record.info.name.as_deref() == Some(key))
        };
        by_id
            .or_else(by_name)
            .cloned()
            .ok_or_else(|| build_not_found_error(key))
    }

    /// Delays the deletion of `snapshot` until the guard is dropped.
    pub(crate) async fn pin<'a>(&self, snapshot: &'a Snapshot) -> Result<RwLockReadGuard<'a, ()>> {
        let guard = snapshot.deletion_lock.read().await;
        let id = &snapshot.record.info.id;
        match self.by_id.lock().contains_key(id) {
            true => Ok(guard),
            false => Err(build_not_found_error(id)),
        }
    }

    pub(crate) async fn delete(&self, snapshot: &Snapshot) {
        let id = &snapshot.record.info.id;
        self.by_id.lock().remove(id);
        let _exclusive = snapshot.deletion_lock.write().await;
        let directory = self.get_directory(id);
        SnapshotRecord::remove(&directory);
        directory.remove().await;
    }

    /// Commits a snapshot whose directory is complete. Blocks until it is on disk.
    pub(crate) fn add(&self, record: SnapshotRecord, config: &Config) -> Result<()> {
        let directory = self.get_directory(&record.info.id);
        // One `syncfs` replaces an `fsync` for each file. It must precede the record.
        let opened = File::open(directory.as_path()).context("sync a snapshot")?;
        rustix::fs::syncfs(opened).context("sync a snapshot")?;
        let mut by_id = self.by_id.lock();
        let check_quota = |owner: Option<&str>, quota_mb: u64| {
            let existing = (by_id.values().map(|snapshot| &snapshot.record))
                .filter(|other| owner.is_none_or(|owner| other.owner == owner));
            let total_bytes =
                record.info.bytes + existing.map(|other| other.info.bytes).sum::<u64>();
            if total_bytes / MEBIBYTE < quota_mb {
                return Ok(());
            }
            let holder = owner.map_or("this server".into(), |owner| format!("the key {owner}"));
            let message =
                format!("snapshots would take more than the {quota_mb} MiB that {holder} may have");
            Err(ErrorKind::QuotaExceeded
                .with_message(message)
                .with_hint("delete a snapshot"))
        };
        check_quota(None, config.capacity.snapshots_mb)?;
        if let Some(quota_mb) = config
            .keys
            .get(&record.owner)
            .and_then(|key| key.snapshots_mb)
        {
            check_quota(Some(&record.owner), quota_mb)?;
        }
        record.write(&directory)?;
        by_id.extend([build_entry(record)]);
        Ok(())
    }
}

fn build_entry(record: SnapshotRecord) -> (String, Arc<Snapshot>) {
    let id = record.info.id.clone();
    (
        id,
        Arc::new(Snapshot {
            record,
            deletion_lock: RwLock::default(),
        }),
    )
}

fn build_not_found_error(key: &str) -> cellblock_model::Error {
    ErrorKind::NotFound.with_message(format!("there is no snapshot {key:.255}"))
}
