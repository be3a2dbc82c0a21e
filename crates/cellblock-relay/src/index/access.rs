//! Decides whether an error status from an index means "no such project".
//!
//! Some indexes, such as S3 buckets, return 403 or 401 for an unknown project. Others return the
//! same status when credentials have expired, and skipping them would let a public project replace
//! a private one. The two cases are distinguished by probing URLs that must be accessible.

use std::io::Read;
use std::sync::Arc;

use futures_util::TryStreamExt;
use hyper::StatusCode;
use tokio::task::spawn_blocking;

use super::listing::MAX_PAGE_BYTES;
use super::policy::Project;
use super::store::{Key, Store};
use super::upstream::{ACCEPT_PAGE, Resource, Upstream, build_status_error, format_source_id};
use super::{html, json};
use crate::http::HttpError;
use crate::settings::PackageSource;

const UNKNOWN_PROJECT_NAME: &str = "cellblock-probe-for-an-unknown-project";

pub(super) struct AccessErrors {
    upstream: Arc<Upstream>,
    store: Arc<Store>,
}

impl AccessErrors {
    pub(super) fn new(upstream: Arc<Upstream>, store: Arc<Store>) -> Self {
        Self { upstream, store }
    }

    /// Records in the cache that `source` has served `project`.
    pub(super) async fn record_project(
        &self,
        source: &PackageSource,
        project: &Project,
    ) -> Result<(), HttpError> {
        // No source follows the last one, so nothing could replace its projects.
        let is_last = self
            .upstream
            .sources()
            .last()
            .is_some_and(|last| last.url == source.url);
        if is_last || !source.skips_access_errors && source.ignored_status_codes.is_empty() {
            return Ok(());
        }
        for key in [build_key(source, Some(project)), build_key(source, None)] {
            let (mut pending, project) = (self.store.create_entry().await?, project.clone());
            spawn_blocking(move || {
                pending.append(project.as_str().as_bytes())?;
                pending.commit(key)
            })
            .await??;
        }
        Ok(())
    }

    /// Succeeds if `status`, which `source` returned for `project`, means that it has no such
    /// project.
    pub(super) async fn check_project_is_absent(
        &self,
        source: &PackageSource,
        project: &Project,
        status: StatusCode,
    ) -> Result<(), HttpError> {
        let is_ignored = source.ignored_status_codes.contains(&status.as_u16());
        let is_access_error = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let is_absent = (is_ignored || is_access_error && source.skips_access_errors)
            && self.read_record(source, Some(project)).await?.is_none()
            && (is_ignored || self.probe_absence(source, project, status).await?);
        if is_absent {
            Ok(())
        } else {
            Err(build_status_error(status))
        }
    }

    /// Returns the status that `source` uses for unknown projects, if that is 401 or 403 and the
    /// search may continue after it.
    pub(super) async fn detect_absence_status(&self, source: &PackageSource) -> Option<StatusCode> {
        let project = Project::parse(UNKNOWN_PROJECT_NAME)?;
        let url = project.build_page_url(&source.url);
        let status = self
            .upstream
            .open(source, url, ACCEPT_PAGE)
            .await
            .ok()?
            .err()?;
        self.check_project_is_absent(source, &project, status)
            .await
            .ok()?;
        Some(status)
    }

    async fn probe_absence(
        &self,
        source: &PackageSource,
        project: &Project,
        status: StatusCode,
    ) -> Result<bool, HttpError> {
        let root_status = match self
            .upstream
            .open(source, source.url.clone(), ACCEPT_PAGE)
            .await?
        {
            Ok(root_page) => match list_projects(root_page).await? {
                projects if projects.is_empty() => StatusCode::NOT_FOUND,
                projects => return Ok(!projects.iter().any(|name| project.has_name(name))),
            },
            Err(root_status) => root_status,
        };
        if let Some(known_project) = self.read_record(source, None).await? {
            let url = known_project.build_page_url(&source.url);
            return Ok(self.upstream.open(source, url, ACCEPT_PAGE).await?.is_ok());
        }
        // With nothing to compare against, only the behaviour of a static bucket is accepted.
        Ok(status == StatusCode::FORBIDDEN
            && matches!(root_status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)
            && !self.upstream.has_credentials(source).await)
    }

    /// Reads the record of `project`, or with `None` the project that `source` served last.
    async fn read_record(
        &self,
        source: &PackageSource,
        project: Option<&Project>,
    ) -> Result<Option<Project>, HttpError> {
        let Some(entry) = self.store.open_entry(build_key(source, project)).await? else {
            return Ok(None);
        };
        spawn_blocking(move || {
            let mut name = String::new();
            entry.file.as_ref().read_to_string(&mut name)?;
            Ok(Project::parse(&name))
        })
        .await?
    }
}

fn build_key(source: &PackageSource, project: Option<&Project>) -> Key {
    let name = project.map(Project::as_str).unwrap_or_default();
    Key::from_parts(&["served project", &format_source_id(source), name])
}

/// Returns the project names on an index's root page, in either format of the simple API.
async fn list_projects(mut root_page: Resource) -> Result<Vec<String>, HttpError> {
    let mut page = Vec::new();
    while let Some(chunk) = root_page.body.try_next().await? {
        page.extend_from_slice(&chunk);
        if page.len() as u64 > MAX_PAGE_BYTES {
            return Ok(Vec::new());
        }
    }
    Ok(spawn_blocking(move || {
        if root_page.media_type.contains("json") {
            json::parse_project_names(&page)
        } else {
            html::parse_project_names(&page, &root_page.url)
        }
    })
    .await?)
}
