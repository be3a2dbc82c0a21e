//! A read-only relay to the operator's package indexes, with one cache for all jails.
//!
//! A jail supplies only a project name and a file name from that project's page. Each upstream
//! request is built from those two values, so nothing else that a jail sends reaches an index.

mod access;
mod client;
mod credentials;
mod delivery;
mod files;
mod html;
mod json;
mod listing;
mod pages;
mod policy;
mod routes;
mod search;
mod single_flight;
mod store;
mod upstream;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;

use self::access::AccessErrors;
use self::files::Files;
use self::pages::Pages;
use self::policy::Policy;
use self::single_flight::FetchLimiter;
use self::store::Store;
use self::upstream::Upstream;
use crate::connection::ConnectionLimiter;
use crate::http::{self, HttpError};
use crate::settings::{IndexSettings, PackageSource, SourceKind};

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The operator's settings. There is no `Debug`, because the URLs may hold credentials.
#[derive(Clone)]
pub struct IndexConfig {
    pub settings: IndexSettings,
    pub cache_dir: PathBuf,
    /// The cache's maximum size, including downloads in progress. A larger file cannot be
    /// installed.
    pub cache_bytes: u64,
    /// Project name patterns, in which `*` matches any text. An empty list allows every project.
    pub allow: Vec<String>,
    /// Patterns like those of `allow`, over which they take precedence.
    pub deny: Vec<String>,
}

/// An invalid [`IndexConfig`].
#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error("the proxy in the host's uv or pip settings is not a valid URL")]
    Proxy,
    #[error("cannot use the package index's certificate {path}: {cause}")]
    Certificate { path: PathBuf, cause: String },
    #[error("cannot use the package cache {path}: {cause}")]
    Cache { path: PathBuf, cause: io::Error },
    #[error("{pattern:?} is not a package name: use letters, digits, `-`, `_`, `.` and `*`")]
    Pattern { pattern: String },
    #[error("the list of allowed or denied packages is too long")]
    TooManyPatterns,
}

/// The relay. Clones share its cache and its downloads.
#[derive(Clone)]
pub struct Index {
    policy: Arc<Policy>,
    access_errors: Arc<AccessErrors>,
    pages: Pages,
    files: Files,
}

impl Index {
    /// Validates `config` and scans the cache directory. It sends no requests.
    pub fn new(config: IndexConfig) -> Result<Self, IndexError> {
        let policy = Arc::new(Policy::new(&config.allow, &config.deny)?);
        let upstream = Arc::new(Upstream::new(config.settings)?);
        let store = Store::new(&config.cache_dir, config.cache_bytes).map_err(|cause| {
            IndexError::Cache {
                path: config.cache_dir,
                cause,
            }
        })?;
        Ok(Self {
            policy,
            access_errors: Arc::new(AccessErrors::new(upstream.clone(), store.clone())),
            pages: Pages::new(upstream.clone(), store.clone()),
            files: Files::new(upstream, store),
        })
    }

    /// Serves one jail at `/simple/`. Dropping the future closes its connections.
    pub async fn serve(self, listener: TcpListener) {
        let limiter = FetchLimiter::new();
        let handle = |client| {
            let (index, limiter) = (self.clone(), limiter.clone());
            async move {
                http::serve(client, |request| {
                    routes::handle_request(&index, &limiter, request)
                })
                .await
            }
        };
        ConnectionLimiter::new(IDLE_TIMEOUT)
            .accept(listener, handle)
            .await;
    }

    /// Downloads the first file of `project` whose name satisfies `is_match`, for the server's own
    /// use.
    pub async fn download_file(
        &self,
        project: &str,
        is_match: impl Fn(&str) -> bool + Send + 'static,
    ) -> io::Result<Option<Vec<u8>>> {
        let download = async {
            let (project, limiter) = (self.policy.check_project(project)?, FetchLimiter::new());
            let page = self.pages.get(&project, &limiter).await?;
            let Some((filename, _)) = page.find_file(is_match).await? else {
                return Ok(None);
            };
            let download = self.files.get(&project, page, &filename, &limiter).await?;
            delivery::read_to_end(download).await.map(Some)
        };
        download
            .await
            .map_err(|cause: HttpError| io::Error::other(cause.to_string()))
    }

    /// Returns 401 or 403 if `source` is a simple index that uses this status for unknown projects.
    /// This lets a caller that runs uv itself skip the same responses as the relay.
    pub async fn detect_absence_status(&self, source: &PackageSource) -> Option<u16> {
        if source.kind != SourceKind::Simple || !source.skips_access_errors {
            return None;
        }
        Some(
            self.access_errors
                .detect_absence_status(source)
                .await?
                .as_u16(),
        )
    }
}
