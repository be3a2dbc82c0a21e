//! A session's executions: unfinished and recent ones in memory, the others in its journal.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use cellblock_model::status::Variables;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{Error, ErrorKind, IoContext, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::journal::{Journal, JournalFiles, LineLocation, Segment};
use super::report::IdempotencyRecord;
use super::{Execution, Report};

/// The journal rotates when its current segment reaches either limit.
const MAX_SEGMENT_BYTES: u64 = 64 << 20;
const MAX_SEGMENT_ENTRIES: usize = 10_000;
/// The limits on finished executions whose events can be replayed. The latest is always cached.
const MAX_CACHED_ENTRIES: usize = 32;
const MAX_CACHED_BYTES: usize = 8 << 20;
const MAX_SEARCHED_EXECUTIONS: usize = 1000;
const MAX_PAGE_BYTES: usize = 16 << 20;
/// Storing more output than this on an async worker would delay the response.
const MAX_INLINE_STORE_BYTES: usize = 256 << 10;

pub struct ExecutionPage {
    pub reports: Vec<Arc<Report>>,
    /// Pass as `after` for the next page.
    pub next: Option<String>,
}

pub struct History {
    files: JournalFiles,
    /// Loaded on first use, so that a server with many hibernated sessions starts quickly.
    index: OnceCell<Mutex<HistoryIndex>>,
}

struct HistoryIndex {
    journal: Journal,
    /// In the order of submission.
    entries: VecDeque<IndexEntry>,
    cache: VecDeque<Arc<Execution>>,
    /// Cached executions whose write failed. Their entries are removed when they are evicted.
    unstored_ids: Vec<String>,
    current_segment_entries: usize,
}

#[derive(Clone, Copy, Deserialize)]
struct IndexEntry {
    id: Uuid,
    created_at: Timestamp,
    #[serde(rename = "claim")]
    idempotency: Option<IdempotencyRecord>,
    /// `None` until the execution has finished and has been written.
    #[serde(skip)]
    location: Option<LineLocation>,
}

impl History {
    /// The history of an existing session.
    pub fn open(files: JournalFiles) -> Self {
        Self {
            files,
            index: OnceCell::new(),
        }
    }

    /// The history of a new session, whose journal need not be read.
    pub fn empty(files: JournalFiles) -> Self {
        let index = HistoryIndex::new(Journal::empty(files.clone()), VecDeque::new());
        Self {
            files,
            index: OnceCell::new_with(Some(Mutex::new(index))),
        }
    }

    pub fn files(&self) -> &JournalFiles {
        &self.files
    }

    /// Adds the execution that `submit` creates from `queued`, if `check_capacity` succeeds.
    /// If the idempotency key has been used, returns that execution and calls neither.
    pub async fn admit(
        &self,
        mut queued: Report,
        check_capacity: impl FnOnce() -> Result<()>,
        submit: impl FnOnce(Report) -> Result<Arc<Execution>>,
    ) -> Result<Arc<Execution>> {
        let existing_id = {
            let mut index = self.load_index().await?.lock();
            let idempotency = queued.idempotency;
            let existing_id = idempotency.map_or(Ok(None), |record| index.find_by_key(record))?;
            let Some(existing_id) = existing_id else {
                check_capacity()?;
                // Read under the lock, so that the timestamps are in the order of the queue.
                let created_at = Timestamp::now();
                queued.created_at = created_at;
                if idempotency.is_some() {
                    // Written before the cell can run, or a retry after a crash would run it again.
                    let line = queued.to_crash_placeholder().to_json();
                    index
                        .journal
                        .append(line)
                        .context("store the idempotency key")?;
                }
                let id = Uuid::try_parse(&queued.id).expect("an execution's id is a UUID");
                let execution = submit(queued)?;
                index.entries.push_back(IndexEntry {
                    id,
                    created_at,
                    idempotency,
                    location: None,
                });
                index.cache.push_back(execution.clone());
                return Ok(execution);
            };
            existing_id
        };
        self.find(&existing_id.simple().to_string()).await
    }

    pub async fn find(&self, id: &str) -> Result<Arc<Execution>> {
        let read_report = {
            let index = self.load_index().await?.lock();
            if let Some(execution) = index.cache.iter().find(|execution| execution.id() == id) {
                return Ok(execution.clone());
            }
            let location = index
                .find_position(id)
                .and_then(|position| index.entries[position].location);
            let location = location.ok_or_else(|| build_not_found_error(id))?;
            index
                .journal
                .prepare_read(location)
                .context("read the history")?
        };
        let report = run_blocking(read_report)
            .await
            .context("read the history")?;
        Ok(Execution::from_stored(report))
    }

    /// Returns up to `limit` reports that follow the execution `after`, in the order of submission.
    pub async fn read_page(&self, after: Option<&str>, limit: usize) -> Result<ExecutionPage> {
        let (ids, remaining_count) = {
            let index = self.load_index().await?.lock();
            let start = match after {
                Some(id) => {
                    index
                        .find_position(id)
                        .ok_or_else(|| build_not_found_error(id))?
                        + 1
                }
                None => 0,
            };
            let ids: Vec<_> = index
                .entries
                .range(start..)
                .take(limit)
                .map(|entry| entry.id)
                .collect();
            (ids, index.entries.len() - start)
        };
        let (mut reports, mut bytes) = (Vec::new(), 0);
        for id in ids {
            let report = self.find(&id.simple().to_string()).await?.report();
            bytes += report.outputs.bytes() + report.code.len();
            reports.push(report);
            if bytes > MAX_PAGE_BYTES {
                break;
            }
        }
        let last = reports.last().filter(|_| reports.len() < remaining_count);
        let next = last.map(|report| report.id.clone());
        Ok(ExecutionPage { reports, next })
    }

    /// The number and id of each execution of `kernel_id` that started at `time` or later and kept its
    /// changes, oldest first. Only the newest `MAX_SEARCHED_EXECUTIONS` are read.
    pub async fn list_kept_since(
        &self,
        kernel_id: &str,
        time: Timestamp,
    ) -> Result<Vec<(u32, String)>> {
        let ids: Vec<_> = {
            let index = self.load_index().await?.lock();
            index
                .entries
                .iter()
                .rev()
                .take(MAX_SEARCHED_EXECUTIONS)
                .map(|entry| entry.id)
                .collect()
        };
        let mut executions = Vec::new();
        for id in ids {
            let report = self.find(&id.simple().to_string()).await?.report();
            match report.started_at.filter(|_| report.kernel_id == kernel_id) {
                Some(started_at) if started_at < time => break,
                Some(_) if report.variables != Variables::RolledBack => {
                    executions.extend(
                        report
                            .execution_count
                            .map(|count| (count, report.id.clone())),
                    );
                }
                _ => {}
            }
        }
        executions.reverse();
        Ok(executions)
    }

    /// Appends the final report of an admitted execution to the journal.
    pub fn store(&self, report: &Report) {
        let Some(index) = self.index.get() else {
            return;
        };
        let append = || {
            let line = report.to_json();
            let mut index = index.lock();
            if let Err(error) = index.append(&report.id, line) {
                tracing::warn!(%error, "cannot store an execution; it is kept in memory for now");
                index.unstored_ids.push(report.id.clone());
            }
            index.trim_cache(true);
        };
        if report.outputs.bytes() > MAX_INLINE_STORE_BYTES {
            // Otherwise the task that was just woken would wait in this worker's LIFO slot.
            block_in_place(append);
        } else {
            append();
        }
    }

    /// Evicts all finished executions from memory. They can still be read from the journal.
    pub fn evict_finished(&self) {
        if let Some(index) = self.index.get() {
            index.lock().trim_cache(false);
        }
    }

    async fn load_index(&self) -> Result<&Mutex<HistoryIndex>> {
        let load = || {
            let files = self.files.clone();
            run_blocking(move || {
                HistoryIndex::read(files)
                    .map(Mutex::new)
                    .context("read the history")
            })
        };
        self.index.get_or_try_init(load).await
    }
}

impl HistoryIndex {
    fn new(journal: Journal, entries: VecDeque<IndexEntry>) -> Self {
        let segments = entries
            .iter()
            .filter_map(|entry| Some(entry.location?.segment));
        Self {
            current_segment_entries: segments
                .filter(|&segment| segment == Segment::Current)
                .count(),
            journal,
            entries,
            cache: VecDeque::new(),
            unstored_ids: Vec::new(),
        }
    }

    fn read(files: JournalFiles) -> io::Result<Self> {
        let (mut entries, mut positions) = (VecDeque::new(), HashMap::new());
        let journal = Journal::open(files, |line, location| {
            if let Ok(entry) = serde_json::from_slice::<IndexEntry>(line) {
                // An execution with an idempotency key has a placeholder line before its result.
                let position = *positions.entry(entry.id).or_insert_with(|| {
                    entries.push_back(entry);
                    entries.len() - 1
                });
                entries[position].location = Some(location);
            }
        })?;
        // Any other execution is written when it finishes, possibly after one submitted later.
        entries
            .make_contiguous()
            .sort_by_key(|entry| entry.created_at);
        Ok(Self::new(journal, entries))
    }

    /// Returns the id of the execution with the key of `record`. Fails if its code was different.
    fn find_by_key(&self, record: IdempotencyRecord) -> Result<Option<Uuid>> {
        let has_key = |entry: &&IndexEntry| {
            entry
                .idempotency
                .is_some_and(|other| other.has_same_key(record))
        };
        match self.entries.iter().rfind(has_key) {
            Some(entry) if entry.idempotency != Some(record) => {
                Err(ErrorKind::Conflict
                    .with_message("this idempotency key was used for other code"))
            }
            entry => Ok(entry.map(|entry| entry.id)),
        }
    }

    fn find_position(&self, id: &str) -> Option<usize> {
        let id = Uuid::try_parse(id).ok()?;
        self.entries.iter().rposition(|entry| entry.id == id)
    }

    fn append(&mut self, id: &str, line: Vec<u8>) -> io::Result<()> {
        if self.journal.current_bytes() >= MAX_SEGMENT_BYTES
            || self.current_segment_entries >= MAX_SEGMENT_ENTRIES
        {
            self.journal.rotate()?;
            self.entries.retain_mut(|entry| {
                entry.location.as_mut().is_none_or(|location| {
                    std::mem::replace(&mut location.segment, Segment::Previous) == Segment::Current
                })
            });
            self.current_segment_entries = 0;
        }
        let location = self.journal.append(line)?;
        if let Some(position) = self.find_position(id) {
            self.entries[position].location = Some(location);
        }
        self.current_segment_entries += 1;
        Ok(())
    }

    /// Evicts finished executions, except the newest within the limits if `keeps_recent`.
    fn trim_cache(&mut self, keeps_recent: bool) {
        let (mut count, mut bytes) = (0, 0);
        for cache_index in (0..self.cache.len()).rev() {
            let execution = &self.cache[cache_index];
            if !execution.is_finished() {
                continue;
            }
            count += 1;
            bytes += execution.estimate_bytes();
            if keeps_recent
                && (count == 1 || count <= MAX_CACHED_ENTRIES && bytes <= MAX_CACHED_BYTES)
            {
                continue;
            }
            if let Some(position) = self.find_position(execution.id())
                && self.entries[position].location.is_none()
            {
                // Unless its write has failed, it has just finished and is about to be written.
                let Some(index) = self.unstored_ids.iter().position(|id| id == execution.id())
                else {
                    continue;
                };
                self.unstored_ids.swap_remove(index);
                self.entries.remove(position);
            }
            self.cache.remove(cache_index);
        }
    }
}

fn build_not_found_error(id: &str) -> Error {
    ErrorKind::NotFound.with_message(format!("this session has no execution {id:?}"))
}
