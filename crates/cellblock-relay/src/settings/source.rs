//! One location that provides packages.

use std::fmt;

use url::Url;

use super::SettingsError;

/// Indexes on which anyone can publish a project, and well-known mirrors of them.
const PUBLIC_HOSTS: [&str; 14] = [
    "pypi.org",
    "pypi.python.org",
    "test.pypi.org",
    "piwheels.org",
    "mirror.kakao.com",
    "mirrors.aliyun.com",
    "mirrors.cloud.tencent.com",
    "mirrors.huaweicloud.com",
    "mirrors.tuna.tsinghua.edu.cn",
    "mirrors.ustc.edu.cn",
    "pypi.doubanio.com",
    "pypi.mirrors.ustc.edu.cn",
    "pypi.tuna.tsinghua.edu.cn",
    "repo.huaweicloud.com",
];

/// This index returns 403 for unknown projects. uv has the same special case.
const PYTORCH_HOST: &str = "download.pytorch.org";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourceKind {
    /// A PEP 503 index, with one page for each project.
    Simple,
    /// One directory or page that lists the files of all its projects.
    Flat,
    /// Like `Flat`, but the files of adjacent `FindLinks` sources are merged.
    FindLinks,
}

#[derive(Clone)]
pub struct PackageSource {
    /// An `http`, `https` or `file` URL, which may hold credentials.
    pub url: Url,
    pub kind: SourceKind,
    /// Status codes besides 404 that are configured to mean "no such project".
    pub ignored_status_codes: Vec<u16>,
    /// Whether the host's tool continues with the next index after status 401 or 403.
    pub skips_access_errors: bool,
    /// The index's `authenticate` option in `uv.toml`.
    pub uv_authenticate: Option<String>,
}

impl PackageSource {
    /// `setting_name` is used in the error for an unsupported URL scheme.
    pub fn new(setting_name: &str, mut url: Url, kind: SourceKind) -> Result<Self, SettingsError> {
        let is_supported = match url.scheme() {
            "http" | "https" => true,
            "file" => url.to_file_path().is_ok(),
            _ => false,
        };
        if !is_supported {
            return Err(SettingsError::Value {
                name: setting_name.to_owned(),
                expected: "an http, https or file URL, or a local path",
            });
        }
        if kind == SourceKind::Simple && !url.path().ends_with('/') {
            url.set_path(&format!("{}/", url.path()));
        }
        Ok(Self {
            ignored_status_codes: Vec::from_iter(
                (url.host_str() == Some(PYTORCH_HOST)).then_some(403),
            ),
            url,
            kind,
            skips_access_errors: false,
            uv_authenticate: None,
        })
    }

    pub(crate) fn is_public(&self) -> bool {
        let host = self.url.host_str().unwrap_or_default();
        self.kind == SourceKind::Simple
            && PUBLIC_HOSTS.contains(&host.trim_start_matches("www.").trim_end_matches('.'))
    }

    /// Whether this is a `file` URL whose path does not exist.
    pub fn is_missing(&self) -> bool {
        self.url.scheme() == "file" && !self.url.to_file_path().is_ok_and(|path| path.exists())
    }
}

/// For the operator's log. A remote URL is reduced to its origin, because some indexes put a token
/// in the path.
impl fmt::Display for PackageSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.url.scheme() {
            // A remote URL with a mistyped scheme is parsed as a path, credentials included.
            "file" if self.url.path().contains('@') => formatter.write_str("a local path"),
            "file" => formatter.write_str(self.url.path()),
            _ => formatter.write_str(&self.url.origin().ascii_serialization()),
        }
    }
}
