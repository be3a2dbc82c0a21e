//! The net effect of the changes since one mark.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MAX_CHANGES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Created,
    Modified,
    Deleted,
}

impl Change {
    /// The net effect of this change and a later one to the same path.
    fn merge(self, later: Self) -> Option<Self> {
        match (self, later) {
            (Self::Created, Self::Deleted) => None,
            (Self::Created, _) => Some(Self::Created),
            (_, Self::Deleted) => Some(Self::Deleted),
            _ => Some(Self::Modified),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
pub struct FileChange {
    pub path: String,
    /// 0 for a deleted file.
    pub size: u64,
    pub change: Change,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Changes {
    /// Regular files in path order. Of more than 1,000, those nearest the top of the workspace.
    pub files: Vec<FileChange>,
    /// How many more there were.
    pub omitted: usize,
}

#[derive(Default)]
pub(super) struct ChangeLog {
    /// Ordered by depth, so that thousands of extracted files do not displace a top-level output
    /// file.
    listed: BTreeMap<(usize, PathBuf), (Change, u64)>,
    /// Keyed by a hash of the path, which is sufficient for counting.
    omitted: HashMap<u64, Change>,
}

impl ChangeLog {
    pub(super) fn record(&mut self, path: &Path, change: Change, size: u64) {
        let key = (path.iter().count(), path.to_owned());
        let earlier = match self.listed.remove(&key) {
            Some((earlier, _)) => Some(earlier),
            None => self.omitted.remove(&self.omitted.hasher().hash_one(path)),
        };
        if let Some(net) = earlier.map_or(Some(change), |earlier| earlier.merge(change)) {
            self.listed.insert(key, (net, size));
        }
        if self.listed.len() > MAX_CHANGES
            && let Some(((_, path), (change, _))) = self.listed.pop_last()
        {
            let hash = self.omitted.hasher().hash_one(path.as_path());
            self.omitted.insert(hash, change);
        }
    }

    pub(super) fn into_changes(self) -> Changes {
        let mut files: Vec<_> = (self.listed.into_iter())
            .map(|((_, path), (change, size))| FileChange {
                path: path.to_string_lossy().into_owned(),
                size,
                change,
            })
            .collect();
        files.sort_by(|left, right| left.path.cmp(&right.path));
        let omitted = self.omitted.len();
        Changes { files, omitted }
    }
}
