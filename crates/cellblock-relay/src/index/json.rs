//! The JSON format of a project page (PEPs 691, 700 and 714).

use serde::{Deserialize, Serialize};
use url::Url;

use super::listing::{Hashes, ListedFile, Listing};
use super::policy::Project;

pub(super) const MEDIA_TYPE: &str = "application/vnd.pypi.simple.v1+json";

#[derive(Serialize, Deserialize)]
struct Page {
    #[serde(skip_deserializing)]
    meta: serde_json::Value,
    #[serde(skip_deserializing)]
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    versions: Option<Vec<String>>,
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File {
    filename: String,
    url: String,
    #[serde(default)]
    hashes: Hashes,
    #[serde(skip_serializing_if = "Option::is_none")]
    requires_python: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    yanked: Option<Flag<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upload_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    core_metadata: Option<Flag<Hashes>>,
    /// The name before PEP 714. It is never written, because some versions of pip crash on it.
    #[serde(skip_serializing)]
    dist_info_metadata: Option<Flag<Hashes>>,
}

/// `false`, `true`, or details that imply `true`.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Flag<Details> {
    Boolean(bool),
    Details(Details),
}

impl<Details: Clone + Default + PartialEq> Flag<Details> {
    fn from_details(details: &Details) -> Self {
        if *details == Details::default() {
            Self::Boolean(true)
        } else {
            Self::Details(details.clone())
        }
    }

    fn into_details(self) -> Option<Details> {
        match self {
            Self::Boolean(is_set) => is_set.then(Details::default),
            Self::Details(details) => Some(details),
        }
    }
}

pub(super) fn parse(page: &[u8], page_url: &Url) -> serde_json::Result<Listing> {
    let page: Page = serde_json::from_slice(page)?;
    let listed = |file: File| {
        Some(ListedFile {
            filename: file.filename,
            source_index: 0,
            url: page_url.join(&file.url).ok()?,
            hashes: file.hashes,
            requires_python: file.requires_python,
            yanked: file.yanked.and_then(Flag::into_details),
            size: file.size,
            upload_time: file.upload_time,
            metadata: file
                .core_metadata
                .or(file.dist_info_metadata)
                .and_then(Flag::into_details),
        })
    };
    Ok(Listing {
        files: page.files.into_iter().filter_map(listed).collect(),
        versions: page.versions,
    })
}

/// Returns the project names on an index's root page, or none if the page is invalid.
pub(super) fn parse_project_names(page: &[u8]) -> Vec<String> {
    #[derive(Deserialize)]
    struct RootPage {
        projects: Vec<ProjectEntry>,
    }
    #[derive(Deserialize)]
    struct ProjectEntry {
        name: String,
    }
    let projects = serde_json::from_slice(page).map(|page: RootPage| page.projects);
    projects
        .into_iter()
        .flatten()
        .map(|project| project.name)
        .collect()
}

pub(super) fn render(listing: &Listing, project: &Project) -> serde_json::Result<Vec<u8>> {
    let relayed = |file: &ListedFile| File {
        filename: file.filename.clone(),
        url: file.build_relay_path(project),
        hashes: file.hashes.clone(),
        requires_python: file.requires_python.clone(),
        yanked: file.yanked.as_ref().map(Flag::from_details),
        size: file.size,
        upload_time: file.upload_time.clone(),
        core_metadata: file.metadata.as_ref().map(Flag::from_details),
        dist_info_metadata: None,
    };
    // API version 1.1 requires `versions` and the `size` of every file.
    let complete =
        listing.versions.is_some() && listing.files.iter().all(|file| file.size.is_some());
    serde_json::to_vec(&Page {
        meta: serde_json::json!({ "api-version": if complete { "1.1" } else { "1.0" } }),
        name: project.to_string(),
        versions: listing.versions.clone(),
        files: listing.files.iter().map(relayed).collect(),
    })
}
