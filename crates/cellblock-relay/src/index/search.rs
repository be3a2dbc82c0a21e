//! Finds the first source that has a project, and lists the project's files there.
//!
//! Later sources are not contacted, and a source that fails ends the search. Otherwise anyone could
//! replace a private project by publishing its name on a public index (dependency confusion).

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use hyper::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use url::Url;

use super::access::AccessErrors;
use super::listing::{ListedFile, Listing, MAX_PAGE_BYTES};
use super::policy::Project;
use super::store::{PendingEntry, Store};
use super::upstream::{
    ACCEPT_PAGE, Resource, Upstream, build_status_error, get_local_path, map_local_error,
};
use super::{html, json};
use crate::http::HttpError;
use crate::settings::{PackageSource, SourceKind};

/// A page is in memory only from parsing until it is cached, so this bounds the relay's memory.
const MAX_PAGES_IN_MEMORY: usize = 2;

pub(super) struct SearchResult {
    pub(super) listing: Listing,
    /// Counts `listing` against [`MAX_PAGES_IN_MEMORY`] until it is dropped.
    pub(super) memory_permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct ProjectSearch {
    upstream: Arc<Upstream>,
    store: Arc<Store>,
    access_errors: AccessErrors,
    memory_permits: Arc<Semaphore>,
}

impl ProjectSearch {
    pub(super) fn new(upstream: Arc<Upstream>, store: Arc<Store>) -> Self {
        Self {
            access_errors: AccessErrors::new(upstream.clone(), store.clone()),
            upstream,
            store,
            memory_permits: Arc::new(Semaphore::new(MAX_PAGES_IN_MEMORY)),
        }
    }

    /// Fails with status 404 if no source has `project`.
    pub(super) async fn find_project(&self, project: &Project) -> Result<SearchResult, HttpError> {
        let sources = self.upstream.sources();
        let mut flat_listing = Listing::default();
        for (source_index, source) in sources.iter().enumerate() {
            let result = self
                .search_source(source, project)
                .await
                .inspect_err(|cause| {
                    tracing::warn!(%project, %source, %cause, "cannot search a package source");
                })?;
            let Some(mut result) = result else {
                continue;
            };
            for file in &mut result.listing.files {
                file.source_index = source_index;
            }
            if source.kind == SourceKind::Simple {
                return Ok(result);
            }
            let files = result.listing.files.into_iter();
            flat_listing
                .files
                .extend(files.filter(|file| project.has_distribution(&file.filename)));
            let merges_with_next =
                sources[source_index..]
                    .first_chunk()
                    .is_some_and(|pair: &[_; 2]| {
                        pair.iter()
                            .all(|source| source.kind == SourceKind::FindLinks)
                    });
            if !flat_listing.files.is_empty() && !merges_with_next {
                flat_listing.remove_duplicates();
                return Ok(SearchResult {
                    listing: flat_listing,
                    memory_permit: None,
                });
            }
        }
        let cause = format!("the package index has no package {project}");
        Err(HttpError::new(StatusCode::NOT_FOUND, cause))
    }

    /// Returns `None` if `source` is a simple index that does not have `project`.
    async fn search_source(
        &self,
        source: &PackageSource,
        project: &Project,
    ) -> Result<Option<SearchResult>, HttpError> {
        let is_simple = source.kind == SourceKind::Simple;
        let url = if is_simple {
            project.build_page_url(&source.url)
        } else {
            source.url.clone()
        };
        let location = if url.scheme() == "file" {
            let source = source.clone();
            let location = spawn_blocking(move || inspect_local_source(&source, url)).await?;
            location.map_err(map_local_error)?
        } else {
            Location::Page(url)
        };
        let mut result = match location {
            Location::Absent => return Ok(None),
            Location::Files(listing) => SearchResult {
                listing,
                memory_permit: None,
            },
            Location::Page(url) => match self.upstream.open(source, url, ACCEPT_PAGE).await? {
                Ok(page) => self.download_page(page).await?,
                Err(StatusCode::NOT_FOUND) if is_simple => return Ok(None),
                Err(status) if is_simple => {
                    self.access_errors
                        .check_project_is_absent(source, project, status)
                        .await?;
                    return Ok(None);
                }
                Err(status) => return Err(build_status_error(status)),
            },
        };
        result
            .listing
            .retain_project_files(project, source.url.scheme() == "file");
        if is_simple {
            self.access_errors.record_project(source, project).await?;
        }
        Ok(Some(result))
    }

    async fn download_page(&self, page: Resource) -> Result<SearchResult, HttpError> {
        let pending = self
            .store
            .create_entry()
            .await?
            .download(page.body, check_page_size)
            .await?;
        let memory_permit = self.memory_permits.clone().acquire_owned().await.ok();
        spawn_blocking(move || {
            Ok(SearchResult {
                listing: parse_page(&pending, &page.media_type, &page.url)?,
                memory_permit,
            })
        })
        .await?
    }
}

enum Location {
    Absent,
    Page(Url),
    Files(Listing),
}

/// Examines `url`, which is a local flat source or a project's directory in a local simple index.
fn inspect_local_source(source: &PackageSource, url: Url) -> io::Result<Location> {
    let to_path = |url: &Url| get_local_path(url).ok_or(io::ErrorKind::InvalidInput);
    // A source that is missing, such as an unmounted share, is an error and not an empty index.
    fs::metadata(to_path(&source.url)?)?;
    let path = to_path(&url)?;
    if !path.try_exists()? {
        return Ok(Location::Absent);
    }
    if source.kind == SourceKind::Simple && path.join("index.html").try_exists()? {
        let page_url = url.join("index.html").map_err(io::Error::other)?;
        return Ok(Location::Page(page_url));
    }
    let paths: Vec<PathBuf> = if path.is_dir() {
        let entries = fs::read_dir(path)?;
        entries
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<_>>()?
    } else if path
        .extension()
        .is_some_and(|extension| extension == "html" || extension == "htm")
    {
        return Ok(Location::Page(url));
    } else {
        vec![path]
    };
    let listing = Listing {
        files: paths
            .iter()
            .filter_map(|path| ListedFile::from_path(path))
            .collect(),
        versions: None,
    };
    Ok(Location::Files(listing))
}

fn check_page_size(page: &PendingEntry) -> Result<(), HttpError> {
    if page.length > MAX_PAGE_BYTES {
        return Err(build_page_error(&format!(
            "is over {} MiB",
            MAX_PAGE_BYTES >> 20
        )));
    }
    Ok(())
}

fn parse_page(pending: &PendingEntry, media_type: &str, url: &Url) -> Result<Listing, HttpError> {
    let mut page = vec![0; pending.length as usize];
    pending.file.read_exact_at(&mut page, 0)?;
    if media_type.contains("json") {
        // The parser's own message would quote the page, which may hold a token.
        json::parse(&page, url).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            build_page_error(&format!("is not valid at line {line}, column {column}"))
        })
    } else if media_type.contains("html") {
        Ok(html::parse(&page, url))
    } else {
        Err(build_page_error("is neither HTML nor JSON"))
    }
}

fn build_page_error(problem: &str) -> HttpError {
    let cause = format!("the package index's page {problem}");
    HttpError::new(StatusCode::BAD_GATEWAY, cause)
}
