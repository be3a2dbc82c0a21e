//! Tracks the files that a cell created, modified or deleted.
//!
//! An index records each file of a workspace. inotify events only select the entries to rescan, and
//! the result is the difference between the index and the disk. A lost event or an unwatched
//! directory therefore causes a full scan of that directory, never a wrong result.

mod index;
mod log;
mod watcher;

use std::sync::Arc;

use parking_lot::Mutex;

use self::index::FileIndex;
use self::log::ChangeLog;
pub use self::log::{Change, Changes, FileChange, MAX_CHANGES};
pub use self::watcher::Watcher;
use super::slow_to_drop::SlowToDrop;
use super::storage::Storage;
use cellblock_model::tasks::run_blocking;

/// Tracks one session's workspace until it is dropped.
pub struct Tracker {
    index: SlowToDrop<Arc<tokio::sync::Mutex<FileIndex>>>,
}

/// The start of a tracked interval. Intervals may overlap, and a mark may be dropped unused.
pub struct Mark(Arc<Mutex<ChangeLog>>);

impl Watcher {
    /// Scans the whole workspace once.
    pub async fn track(&self, storage: &Arc<Storage>) -> Tracker {
        let index = FileIndex::new(Arc::clone(storage), self.subscribe());
        let tracker = Tracker {
            index: SlowToDrop::new(Arc::new(index.into())),
        };
        tracker.lock_refreshed().await;
        tracker
    }
}

impl Tracker {
    pub async fn start_interval(&self) -> Mark {
        Mark(self.lock_refreshed().await.open_log())
    }

    /// Returns the net changes since `mark` was created.
    pub async fn collect_changes(&self, mark: Mark) -> Changes {
        let _index = self.lock_refreshed().await;
        std::mem::take(&mut *mark.0.lock()).into_changes()
    }

    async fn lock_refreshed(&self) -> tokio::sync::OwnedMutexGuard<FileIndex> {
        let mut index = Arc::clone(&self.index).lock_owned().await;
        if index.is_current() {
            return index;
        }
        run_blocking(move || {
            index.refresh();
            index
        })
        .await
    }
}
