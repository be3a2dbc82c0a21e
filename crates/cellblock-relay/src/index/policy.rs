//! Project names, and the operator's allow and deny lists.

use std::fmt;

use regex::bytes::{RegexSet, RegexSetBuilder};
use url::Url;

use super::IndexError;

const MAX_NAME_BYTES: usize = 200;
const SOURCE_ARCHIVE_EXTENSIONS: [&str; 6] =
    [".tar.gz", ".zip", ".tgz", ".tar.bz2", ".tar.xz", ".tar"];
/// Sufficient for lists of a few hundred thousand names.
const MAX_COMPILED_LIST_BYTES: usize = 256 << 20;

/// Why a project name is rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum PolicyError {
    #[error("{0:?} is not a package name")]
    InvalidName(String),
    #[error("the package {0} is on the operator's deny list")]
    Denied(String),
    #[error("the package {0} is not on the operator's allow list")]
    NotAllowed(String),
}

/// A valid project name, normalized as in PEP 503.
#[derive(Clone)]
pub(super) struct Project(String);

impl Project {
    pub(super) fn parse(name: &str) -> Option<Self> {
        let normalized = normalize(name);
        let is_valid = name.len() <= MAX_NAME_BYTES
            && has_only_safe_characters(name, b"-_.")
            && normalized.trim_matches('-') == normalized;
        is_valid.then_some(Self(normalized))
    }

    pub(super) fn has_name(&self, name: &str) -> bool {
        normalize(name) == self.0
    }

    /// `index_url` must end with a slash. Its query is preserved.
    pub(super) fn build_page_url(&self, index_url: &Url) -> Url {
        let mut url = index_url.clone();
        url.set_path(&format!("{}{self}/", index_url.path()));
        url
    }

    /// Whether `filename` is a wheel or a source archive of this project. This is stricter than
    /// [`Self::matches_filename`], because a flat source can list both `demo` and `demo-2fa`.
    pub(super) fn has_distribution(&self, filename: &str) -> bool {
        if filename.ends_with(".whl") {
            return filename
                .split_once('-')
                .is_some_and(|(name, _)| self.has_name(name));
        }
        SOURCE_ARCHIVE_EXTENSIONS
            .iter()
            .any(|extension| filename.ends_with(extension))
            && filename.match_indices('-').any(|(offset, _)| {
                let version = filename[offset + 1..].split('-').next();
                self.has_name(&filename[..offset]) && version.is_some_and(|text| text.contains('.'))
            })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether `filename` consists of safe characters, and starts with this project's name and a
    /// version.
    pub(super) fn matches_filename(&self, filename: &str) -> bool {
        let normalized = normalize(filename);
        let version = normalized
            .strip_prefix(&self.0)
            .and_then(|rest| rest.strip_prefix('-'));
        has_only_safe_characters(filename, b"-_.+!")
            && version.is_some_and(|version| {
                version
                    .trim_start_matches('v')
                    .starts_with(|first: char| first.is_ascii_digit())
            })
    }
}

impl fmt::Display for Project {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub(super) struct Policy {
    allow: RegexSet,
    deny: RegexSet,
}

impl Policy {
    pub(super) fn new(allow: &[String], deny: &[String]) -> Result<Self, IndexError> {
        Ok(Self {
            allow: compile(allow)?,
            deny: compile(deny)?,
        })
    }

    pub(super) fn check_project(&self, name: &str) -> Result<Project, PolicyError> {
        let project = Project::parse(name)
            .ok_or_else(|| PolicyError::InvalidName(name.chars().take(MAX_NAME_BYTES).collect()))?;
        if self.deny.is_match(project.0.as_bytes()) {
            Err(PolicyError::Denied(project.0))
        } else if !self.allow.is_empty() && !self.allow.is_match(project.0.as_bytes()) {
            Err(PolicyError::NotAllowed(project.0))
        } else {
            Ok(project)
        }
    }
}

fn compile(patterns: &[String]) -> Result<RegexSet, IndexError> {
    if let Some(pattern) = patterns
        .iter()
        .find(|pattern| !has_only_safe_characters(pattern, b"-_.*"))
    {
        return Err(IndexError::Pattern {
            pattern: pattern.clone(),
        });
    }
    let expressions = patterns
        .iter()
        .map(|pattern| format!("^{}$", normalize(pattern).replace('*', ".*")));
    let compiled = RegexSetBuilder::new(expressions)
        .unicode(false)
        .size_limit(MAX_COMPILED_LIST_BYTES)
        .build();
    compiled.map_err(|_| IndexError::TooManyPatterns)
}

fn has_only_safe_characters(text: &str, punctuation: &[u8]) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

/// PEP 503: lower case, with one `-` for each run of `-`, `_` and `.`.
fn normalize(name: &str) -> String {
    let mut normalized = String::with_capacity(name.len());
    for character in name.chars() {
        match character {
            '-' | '_' | '.' if normalized.ends_with('-') => {}
            '-' | '_' | '.' => normalized.push('-'),
            _ => normalized.push(character.to_ascii_lowercase()),
        }
    }
    normalized
}
