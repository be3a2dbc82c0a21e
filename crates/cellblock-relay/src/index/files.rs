//! Cached wheels, source archives and metadata files. Each is downloaded once, verified, and
//! readable during the download.

use std::fs::File;
use std::sync::Arc;

use hyper::StatusCode;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::pages::{FileLocation, Page};
use super::policy::Project;
use super::single_flight::{FetchLimiter, SingleFlight};
use super::store::{Key, PendingEntry, Store};
use super::upstream::{ACCEPT_FILE, Upstream, build_status_error};
use crate::http::HttpError;

#[derive(Clone, Default)]
pub(super) enum Progress {
    #[default]
    Requested,
    /// `readable` excludes the last byte, so that no client receives a complete file with a wrong
    /// hash.
    Downloading {
        file: Arc<File>,
        length: Option<u64>,
        readable: u64,
    },
    Complete {
        file: Arc<File>,
        length: u64,
    },
    Failed(HttpError),
}

pub(super) struct Download {
    pub(super) progress: watch::Receiver<Progress>,
    /// The hash that the index lists, if any. The relay verifies it.
    pub(super) sha256: Option<String>,
}

#[derive(Clone)]
pub(super) struct Files {
    upstream: Arc<Upstream>,
    store: Arc<Store>,
    downloads: SingleFlight<Progress>,
}

impl Files {
    pub(super) fn new(upstream: Arc<Upstream>, store: Arc<Store>) -> Self {
        Self {
            upstream,
            store,
            downloads: SingleFlight::new(),
        }
    }

    /// Starts or joins the download of a file that `page` lists, or of that file's `.metadata`.
    pub(super) async fn get(
        &self,
        project: &Project,
        page: Page,
        filename: &str,
        limiter: &FetchLimiter,
    ) -> Result<Download, HttpError> {
        let page_version = format!("{:?}", page.entry.modified_at);
        let location = match filename.strip_suffix(".metadata") {
            Some(archive_filename) => page
                .find_location(archive_filename)
                .await?
                .and_then(to_metadata_location),
            None => page.find_location(filename).await?,
        };
        let location = location.ok_or_else(|| {
            HttpError::new(
                StatusCode::NOT_FOUND,
                format!("the package {project} lists no such file"),
            )
        })?;
        let sha256 = location
            .hashes
            .get("sha256")
            .map(|digest| digest.to_ascii_lowercase());
        // A file without a hash can change under the same name, so its entry expires with its page.
        let key = Key::from_parts(&[
            "file",
            project.as_str(),
            filename,
            sha256.as_ref().unwrap_or(&page_version),
        ]);

        let (files, filename) = (self.clone(), filename.to_owned());
        let joined = self.downloads.join(key, limiter, |progress| async move {
            if let Err(cause) = files.fetch(key, location, &progress).await {
                tracing::warn!(filename, %cause, "cannot fetch a package's file");
                // Current readers can use a verified file even if it could not be committed to the
                // cache.
                if !matches!(*progress.borrow(), Progress::Complete { .. }) {
                    progress.send_replace(Progress::Failed(cause));
                }
            }
        });
        Ok(Download {
            progress: joined.await.1,
            sha256,
        })
    }

    async fn fetch(
        &self,
        key: Key,
        location: FileLocation,
        progress: &watch::Sender<Progress>,
    ) -> Result<(), HttpError> {
        if let Some(entry) = self.store.open_entry(key).await? {
            progress.send_replace(Progress::Complete {
                file: entry.file,
                length: entry.length,
            });
            return Ok(());
        }
        // The index is in range, because the list of sources is part of the page's cache key.
        let package_source = &self.upstream.sources()[location.source_index];
        let response = self
            .upstream
            .open(package_source, location.url, ACCEPT_FILE)
            .await?;
        let response = response.map_err(|status| match status {
            StatusCode::NOT_FOUND | StatusCode::GONE => HttpError::new(
                StatusCode::NOT_FOUND,
                "the package index lists this file but does not have it",
            ),
            status => build_status_error(status),
        })?;
        let length = response.length;
        self.store.check_fits(length.unwrap_or_default())?;
        let publish_progress = |pending: &PendingEntry| {
            let readable = pending.length.saturating_sub(1);
            progress.send_replace(Progress::Downloading {
                file: pending.file.clone(),
                length,
                readable,
            });
            Ok(())
        };
        let pending = self
            .store
            .create_entry()
            .await?
            .download(response.body, publish_progress)
            .await?;
        if location
            .hashes
            .get("sha256")
            .is_some_and(|listed| !listed.eq_ignore_ascii_case(&pending.compute_sha256()))
        {
            let cause =
                "the package index sent a file that does not have the SHA-256 hash that it lists";
            return Err(HttpError::new(StatusCode::BAD_GATEWAY, cause));
        }
        // Notify readers first, so that they do not wait for `fdatasync`.
        progress.send_replace(Progress::Complete {
            file: pending.file.clone(),
            length: pending.length,
        });
        spawn_blocking(move || pending.commit(key)).await?
    }
}

fn to_metadata_location(mut location: FileLocation) -> Option<FileLocation> {
    location.hashes = location.metadata.take()?;
    location
        .url
        .set_path(&format!("{}.metadata", location.url.path()));
    Some(location)
}
