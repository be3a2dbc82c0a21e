//! Selects the credentials for an upstream request.

use std::io::ErrorKind;
use std::path::Path;

use percent_encoding::percent_decode_str;
use url::Url;
use uv_netrc::Netrc;

use crate::settings::{IndexSettings, PackageSource};

pub(super) struct Credentials {
    pub(super) username: String,
    pub(super) password: Option<String>,
}

impl Credentials {
    fn from_url(url: &Url) -> Option<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        (!url.username().is_empty() || url.password().is_some()).then(|| Self {
            username: decode(url.username()),
            password: url.password().map(decode),
        })
    }
}

/// Returns the credentials for `url`, which is `source` itself or a link or redirect from it.
///
/// The order is: `url`, the source's URL, `.netrc`, another source's URL. Credentials from a
/// source's URL are used only for that URL's origin.
pub(super) async fn find_credentials(
    settings: &IndexSettings,
    source: &PackageSource,
    url: &Url,
) -> Option<Credentials> {
    let from_source = |source: &PackageSource| {
        Credentials::from_url(&source.url).filter(|_| source.url.origin() == url.origin())
    };
    let explicit = Credentials::from_url(url).or_else(|| from_source(source));
    if explicit
        .as_ref()
        .is_some_and(|explicit| explicit.password.is_some())
    {
        return explicit;
    }
    let netrc = match &settings.network.netrc_path {
        Some(path) => read_netrc(path).await,
        None => None,
    };
    // The `default` entry matches every host, so it is limited to private sources' own origins.
    let may_use_default = source.url.origin() == url.origin() && !source.is_public();
    let host = url.host_str()?.trim_matches(['[', ']']);
    let entry = netrc.as_ref().and_then(|netrc| {
        let mut entries = netrc.hosts.iter();
        let entry =
            entries.find_map(|(name, entry)| name.eq_ignore_ascii_case(host).then_some(entry));
        entry.or_else(|| netrc.hosts.get("default").filter(|_| may_use_default))
    });
    entry
        .filter(|entry| {
            explicit
                .as_ref()
                .is_none_or(|explicit| explicit.username == entry.login)
        })
        .map(|entry| Credentials {
            username: entry.login.clone(),
            password: Some(entry.password.clone()),
        })
        .or(explicit)
        .or_else(|| settings.sources.iter().find_map(from_source))
}

/// Reads the file for every request, so that a rotated token takes effect without a restart.
/// Like pip and uv, ignores a file that cannot be parsed.
async fn read_netrc(path: &Path) -> Option<Netrc> {
    let cause = match tokio::fs::read(path).await {
        Ok(bytes) => match String::from_utf8_lossy(&bytes)
            .trim_start_matches('\u{feff}')
            .parse()
        {
            Ok(netrc) => return Some(netrc),
            // The parser's message quotes a token, which may be part of a password.
            Err(_) => "invalid netrc syntax".to_owned(),
        },
        Err(error) if error.kind() == ErrorKind::NotFound => return None,
        Err(error) => error.to_string(),
    };
    tracing::warn!("ignoring {}: {cause}", path.display());
    None
}
