//! A parsed project page, independent of its format.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use url::Url;

use super::policy::Project;

pub(super) const MAX_PAGE_BYTES: u64 = 64 << 20;

/// Hexadecimal digests by the name of their algorithm.
pub(super) type Hashes = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Listing {
    pub(super) files: Vec<ListedFile>,
    /// Present only in the JSON format.
    pub(super) versions: Option<Vec<String>>,
}

pub(super) struct ListedFile {
    pub(super) filename: String,
    /// The index in `IndexSettings::sources` of the source that lists it.
    pub(super) source_index: usize,
    /// The upstream URL. It may hold a token, so it is never sent to a jail.
    pub(super) url: Url,
    pub(super) hashes: Hashes,
    pub(super) requires_python: Option<String>,
    /// The reason for the yank, which may be empty.
    pub(super) yanked: Option<String>,
    pub(super) size: Option<u64>,
    pub(super) upload_time: Option<String>,
    /// `Some` if the file has a `.metadata` file. The map of its hashes may be empty.
    pub(super) metadata: Option<Hashes>,
}

impl Listing {
    /// Removes links to other projects' files, which would bypass the allow and deny lists. Only a
    /// local source may link to local files.
    pub(super) fn retain_project_files(&mut self, project: &Project, is_local_source: bool) {
        self.files.retain(|file| {
            let scheme = file.url.scheme();
            (matches!(scheme, "http" | "https") || scheme == "file" && is_local_source)
                && project.matches_filename(&file.filename)
        });
        self.remove_duplicates();
    }

    /// Keeps the first link for each file name.
    pub(super) fn remove_duplicates(&mut self) {
        let mut seen = HashSet::new();
        self.files.retain(|file| seen.insert(file.filename.clone()));
    }
}

impl ListedFile {
    /// Returns `None` unless `path` is absolute and its file name is valid UTF-8.
    pub(super) fn from_path(path: &Path) -> Option<Self> {
        Some(Self {
            filename: path.file_name()?.to_str()?.to_owned(),
            source_index: 0,
            url: Url::from_file_path(path).ok()?,
            hashes: Hashes::new(),
            requires_python: None,
            yanked: None,
            size: None,
            upload_time: None,
            metadata: None,
        })
    }

    /// The file's path on the relay. [`Project::matches_filename`] rejects names that would need
    /// escaping.
    pub(super) fn build_relay_path(&self, project: &Project) -> String {
        format!("/files/{project}/{}", self.filename)
    }
}
