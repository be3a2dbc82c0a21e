//! A session's files: transfers, listings, changes, disk limits and copies.
//!
//! Jailed code can modify its storage at any time, so a multi-component path is never passed to a
//! system call. Each component is opened relative to a directory descriptor, without following
//! symlinks.

mod archive;
mod changes;
mod copy;
mod error;
mod events;
mod guard;
mod handle;
mod info;
mod list;
mod path;
mod quota;
mod remove;
mod resolve;
mod slow_to_drop;
mod storage;
#[cfg(test)]
mod tests;
mod upload;
mod usage;
mod walk;

pub use changes::{Change, Changes, FileChange, MAX_CHANGES, Mark, Tracker, Watcher};
pub use copy::copy_tree;
pub use error::{Error, Result};
pub use events::{FileEvent, FileEventKind, MAX_WATCHED_DIRECTORIES};
pub use guard::{DiskGuard, DiskWatch};
pub use info::{Entry, EntryKind, FileInfo};
pub use list::{MAX_PAGE_FILES, Page};
pub use path::{FilePath, MAX_DEPTH, MAX_NAME_BYTES, MAX_PATH_BYTES};
pub use quota::{QuotaViolation, compute_inode_quota};
pub use storage::{MAX_WATCHES_PER_SESSION, Opened, Storage};
pub use upload::Upload;
pub use usage::Usage;
