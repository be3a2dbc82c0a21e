//! Cached project pages. Each is rewritten once and then served from disk without parsing.

use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout_at;
use url::Url;

use super::listing::{Hashes, Listing};
use super::policy::Project;
use super::search::ProjectSearch;
use super::single_flight::{FetchLimiter, SingleFlight};
use super::store::{Entry, Key, PendingEntry, Store};
use super::upstream::{Upstream, format_source_id};
use super::{html, json};
use crate::http::HttpError;

const PAGE_TTL: Duration = Duration::from_secs(5 * 60);
/// How long to wait for a refresh before serving a stale page. pip's own timeout is 15 seconds.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(8);
/// Part of every page's key. Change it with the layout of [`Page`].
const FORMAT_VERSION: &str = "page 2";
const HEADER_BYTES: u64 = 2 * size_of::<u64>() as u64;

/// The upstream location and hashes of a listed file.
#[derive(Serialize, Deserialize)]
pub(super) struct FileLocation {
    /// The index in `IndexSettings::sources` of the source that lists the file.
    pub(super) source_index: usize,
    pub(super) url: Url,
    pub(super) hashes: Hashes,
    pub(super) metadata: Option<Hashes>,
}

/// A cache entry that holds, in order: the lengths of the JSON and HTML pages, the JSON page, the
/// HTML page, and a `filename location` line for each file.
pub(super) struct Page {
    pub(super) entry: Entry,
    pub(super) json: Range<u64>,
    pub(super) html: Range<u64>,
}

impl Page {
    fn write(
        pending: &mut PendingEntry,
        listing: Listing,
        project: &Project,
    ) -> Result<(), HttpError> {
        let json = json::render(&listing, project).map_err(io::Error::from)?;
        let html = html::render(&listing, project);
        let lengths = [&json, &html].map(|format| (format.len() as u64).to_le_bytes());
        let mut locations = String::new();
        for file in listing.files {
            let location = FileLocation {
                source_index: file.source_index,
                url: file.url,
                hashes: file.hashes,
                metadata: file.metadata,
            };
            locations += &format!(
                "{} {}\n",
                file.filename,
                serde_json::to_string(&location).map_err(io::Error::from)?
            );
        }
        [lengths.as_flattened(), &json, &html, locations.as_bytes()]
            .into_iter()
            .try_for_each(|part| pending.append(part))
    }

    fn read(entry: Entry) -> io::Result<Self> {
        let mut lengths = [[0; size_of::<u64>()]; 2];
        entry.file.read_exact_at(lengths.as_flattened_mut(), 0)?;
        let [json_length, html_length] = lengths.map(u64::from_le_bytes);
        let json = HEADER_BYTES..HEADER_BYTES.saturating_add(json_length);
        let html = json.end..json.end.saturating_add(html_length);
        if html.end > entry.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self { entry, json, html })
    }

    fn is_fresh(&self) -> bool {
        self.entry
            .modified_at
            .elapsed()
            .is_ok_and(|age| age < PAGE_TTL)
    }

    pub(super) async fn find_location(
        &self,
        filename: &str,
    ) -> Result<Option<FileLocation>, HttpError> {
        let filename = filename.to_owned();
        let file = self.find_file(move |name| name == filename).await?;
        Ok(file.map(|(_, location)| location))
    }

    /// Returns the name and the location of the first file whose name satisfies `is_match`.
    pub(super) async fn find_file(
        &self,
        is_match: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Option<(String, FileLocation)>, HttpError> {
        let (file, offset) = (self.entry.file.clone(), self.html.end);
        let search = move || {
            let mut reader = BufReader::new(file);
            reader.seek(SeekFrom::Start(offset))?;
            for line in reader.lines() {
                if let Some((filename, location)) = line?.split_once(' ')
                    && is_match(filename)
                {
                    return Ok(Some((filename.to_owned(), serde_json::from_str(location)?)));
                }
            }
            io::Result::Ok(None)
        };
        Ok(spawn_blocking(search).await??)
    }
}

#[derive(Clone)]
pub(super) struct Pages {
    search: Arc<ProjectSearch>,
    /// Identifies the list of sources, which determines the content of a page.
    sources_id: Arc<str>,
    store: Arc<Store>,
    refreshes: SingleFlight<Option<Result<(), HttpError>>>,
}

impl Pages {
    pub(super) fn new(upstream: Arc<Upstream>, store: Arc<Store>) -> Self {
        Self {
            sources_id: String::from_iter(upstream.sources().iter().map(format_source_id)).into(),
            search: Arc::new(ProjectSearch::new(upstream, store.clone())),
            store,
            refreshes: SingleFlight::new(),
        }
    }

    /// Returns a fresh page, or the last cached page if the refresh fails or times out.
    pub(super) async fn get(
        &self,
        project: &Project,
        limiter: &FetchLimiter,
    ) -> Result<Page, HttpError> {
        let key = Key::from_parts(&[FORMAT_VERSION, &self.sources_id, project.as_str()]);
        let stale = match self.read_cached(key).await? {
            Some(page) if page.is_fresh() => return Ok(page),
            stale => stale,
        };
        let (pages, project) = (self.clone(), project.clone());
        let joined = self.refreshes.join(key, limiter, |outcome| async move {
            outcome.send_replace(Some(pages.refresh(key, project).await));
        });
        let (started_at, mut outcome) = joined.await;
        let refreshed = async {
            let outcome = outcome
                .wait_for(Option::is_some)
                .await
                .ok()
                .and_then(|outcome| outcome.clone());
            outcome.transpose()?;
            let evicted = || {
                HttpError::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the page was evicted from the package cache: try again",
                )
            };
            self.read_cached(key).await?.ok_or_else(evicted)
        };
        let Some(stale) = stale else {
            return refreshed.await;
        };
        match timeout_at(started_at + REFRESH_TIMEOUT, refreshed).await {
            Ok(Ok(page)) => Ok(page),
            Ok(Err(error)) if error.status == StatusCode::NOT_FOUND => Err(error),
            _ => Ok(stale),
        }
    }

    /// A corrupt entry is treated as a cache miss, so that the next refresh replaces it.
    async fn read_cached(&self, key: Key) -> Result<Option<Page>, HttpError> {
        let Some(entry) = self.store.open_entry(key).await? else {
            return Ok(None);
        };
        Ok(spawn_blocking(|| Page::read(entry).ok()).await?)
    }

    async fn refresh(&self, key: Key, project: Project) -> Result<(), HttpError> {
        // Another refresh may have finished since the caller checked the cache.
        if self
            .read_cached(key)
            .await?
            .is_some_and(|page| page.is_fresh())
        {
            return Ok(());
        }
        let result = match self.search.find_project(&project).await {
            // Evict a deleted project, so that its stale page is not served during an outage.
            Err(error) if error.status == StatusCode::NOT_FOUND => {
                return self.store.remove(key).await.and(Err(error));
            }
            result => result?,
        };
        let mut pending = self.store.create_entry().await?;
        spawn_blocking(move || {
            Page::write(&mut pending, result.listing, &project)?;
            drop(result.memory_permit);
            pending.commit(key)
        })
        .await?
    }
}
