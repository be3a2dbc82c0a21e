//! The ids of expired sessions, for which the API returns 410.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use super::files::{Durability, replace_file};

/// Older ids are evicted, and get 404 like any unknown id.
const MAX_ID_COUNT: usize = 100_000;

pub(crate) struct ExpiredIds {
    ids: HashSet<Arc<str>>,
    oldest_first: VecDeque<Arc<str>>,
    /// An append-only file with one id on each line, compacted at twice `MAX_ID_COUNT`.
    path: PathBuf,
    line_count: usize,
}

impl ExpiredIds {
    pub(super) fn load(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap_or_default();
        let mut expired = Self {
            ids: HashSet::new(),
            oldest_first: VecDeque::new(),
            path,
            line_count: 0,
        };
        text.lines().for_each(|id| expired.insert_in_memory(id));
        expired
    }

    pub(crate) fn contains(&self, id: &str) -> bool {
        self.ids.contains(id)
    }

    /// Write errors are ignored: their only effect is a 404 instead of a 410 after a restart.
    pub(crate) fn insert(&mut self, id: &str) {
        self.insert_in_memory(id);
        if self.line_count < 2 * MAX_ID_COUNT {
            let file = File::options().append(true).create(true).open(&self.path);
            let _ = file.and_then(|mut file| file.write_all(format!("{id}\n").as_bytes()));
        } else {
            let text: String = self.oldest_first.iter().flat_map(|id| [id, "\n"]).collect();
            let _ = replace_file(&self.path, text.as_bytes(), Durability::Written);
            self.line_count = self.oldest_first.len();
        }
    }

    fn insert_in_memory(&mut self, id: &str) {
        let id: Arc<str> = id.into();
        self.ids.insert(id.clone());
        self.oldest_first.push_back(id);
        self.line_count += 1;
        if self.oldest_first.len() > MAX_ID_COUNT
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.ids.remove(&oldest);
        }
    }
}
