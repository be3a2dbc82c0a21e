//! Caller-supplied paths, validated before any filesystem access.

use std::fmt;
use std::path::Path;

use super::error::{Error, Result};

pub const MAX_PATH_BYTES: usize = 4096;
pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_DEPTH: usize = 128;

/// A subdirectory of a session's storage that callers can access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Area {
    Home,
    Temporary,
}

impl Area {
    pub(super) fn directory_name(self) -> &'static str {
        match self {
            Self::Home => "home",
            Self::Temporary => "tmp",
        }
    }

    /// Splits an absolute path in the jail into its area and the path relative to that area.
    pub(super) fn split_path(path: &Path) -> Option<(Self, &Path)> {
        [
            ("/home/user", Self::Home),
            ("/mnt/data", Self::Home),
            ("/tmp", Self::Temporary),
        ]
        .into_iter()
        .find_map(|(mount, area)| Some((area, path.strip_prefix(mount).ok()?)))
    }
}

/// A validated path without `..`, in the workspace or in the session's `/tmp`.
///
/// It displays as relative to the workspace, or as `/tmp/...`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FilePath {
    area: Area,
    relative: String,
}

impl FilePath {
    /// The workspace's root directory.
    pub fn root() -> Self {
        Self {
            area: Area::Home,
            relative: String::new(),
        }
    }

    /// Parses a path that is relative to the workspace, or absolute under `/home/user` or
    /// `/mnt/data`. `..` is rejected. Nothing is decoded: `%2e` is three characters.
    pub fn parse(text: &str) -> Result<Self> {
        check_text(text)?;
        let outside = || Error::OutsideWorkspace(text.to_owned());
        if split_components(text).any(|name| name == "..") {
            return Err(outside());
        }
        if !text.starts_with('/') {
            return Self::new(Area::Home, text);
        }
        match Area::split_path(Path::new(text)) {
            Some((Area::Home, relative)) => Self::new(Area::Home, &relative.to_string_lossy()),
            Some((Area::Temporary, _)) | None => Err(outside()),
        }
    }

    /// Parses a path as code in the jail would write it. `~` is expanded, and `..` is resolved
    /// lexically.
    pub fn parse_jail_path(text: &str) -> Result<Self> {
        check_text(text)?;
        let absolute = match text.split('/').next() {
            Some("~") => text.replacen('~', "/home/user", 1),
            _ if text.starts_with('/') => text.to_owned(),
            _ => format!("/home/user/{text}"),
        };
        let mut names = Vec::new();
        for name in split_components(&absolute) {
            if name == ".." {
                names.pop();
            } else {
                names.push(name);
            }
        }
        let normal = format!("/{}", names.join("/"));
        let (area, rest) = Area::split_path(Path::new(&normal))
            .ok_or_else(|| Error::OutsideWorkspace(text.to_owned()))?;
        Self::new(area, &rest.to_string_lossy())
    }

    fn new(area: Area, relative: &str) -> Result<Self> {
        let names: Vec<_> = split_components(relative).collect();
        if names.len() > MAX_DEPTH {
            return Err(Error::InvalidPath(format!(
                "a path may have at most {MAX_DEPTH} components, got {}",
                names.len()
            )));
        }
        if let Some(name) = names.iter().find(|name| name.len() > MAX_NAME_BYTES) {
            return Err(Error::InvalidPath(format!(
                "a file name may be at most {MAX_NAME_BYTES} bytes long, got {}",
                name.len()
            )));
        }
        let relative = names.join("/");
        Ok(Self { area, relative })
    }

    /// Whether this is the root of the workspace or of `/tmp`.
    pub fn is_root(&self) -> bool {
        self.relative.is_empty()
    }

    /// The last component, or `None` for a root.
    pub fn name(&self) -> Option<&str> {
        split_components(&self.relative).next_back()
    }

    /// The absolute path inside the jail.
    pub fn to_jail_path(&self) -> String {
        let mount = match self.area {
            Area::Home => "/home/user",
            Area::Temporary => "/tmp",
        };
        join(mount, &self.relative)
    }

    pub(super) fn area(&self) -> Area {
        self.area
    }

    pub(super) fn relative(&self) -> &Path {
        Path::new(&self.relative)
    }

    /// Formats `rest` relative to this path, replacing invalid UTF-8 with U+FFFD.
    pub(super) fn format_descendant(&self, rest: &Path) -> String {
        join(&self.to_string(), &rest.to_string_lossy())
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.area {
            Area::Home => formatter.write_str(&self.relative),
            Area::Temporary => formatter.write_str(&self.to_jail_path()),
        }
    }
}

/// Whether `path` is within `MAX_PATH_BYTES` and `MAX_DEPTH`. A session can create longer paths.
pub(super) fn is_within_path_limits(path: &Path) -> bool {
    path.as_os_str().len() <= MAX_PATH_BYTES && path.iter().count() <= MAX_DEPTH
}

fn join(directory: &str, rest: &str) -> String {
    let between = if directory.is_empty() || rest.is_empty() {
        ""
    } else {
        "/"
    };
    format!("{directory}{between}{rest}")
}

fn split_components(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split('/').filter(|name| !matches!(*name, "" | "."))
}

fn check_text(text: &str) -> Result<()> {
    if text.len() > MAX_PATH_BYTES {
        return Err(Error::InvalidPath(format!(
            "a path may be at most {MAX_PATH_BYTES} bytes long, got {}",
            text.len()
        )));
    }
    if text.contains('\0') {
        return Err(Error::InvalidPath("a path may not contain NUL".into()));
    }
    Ok(())
}
