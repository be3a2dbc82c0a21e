//! Reads from the operator's package sources, and from the URLs that they link or redirect to.
//!
//! Errors are shown inside jails, so they contain no URL and no host path. A URL can hold a token
//! in its user information, its path or its query.

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use hyper::StatusCode;
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, LOCATION};
use reqwest::Response;
use tokio::fs;
use tokio_util::io::ReaderStream;
use url::{Position, Url};

use super::IndexError;
use super::client::Clients;
use super::credentials::find_credentials;
use crate::http::HttpError;
use crate::settings::{IndexSettings, PackageSource};

const MAX_REDIRECTS: usize = 10;
const LOCAL_CHUNK_BYTES: usize = 128 << 10;
pub(super) const ACCEPT_PAGE: &str = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1";
pub(super) const ACCEPT_FILE: &str = "*/*";

/// A page or a file whose body has not been read yet.
pub(super) struct Resource {
    /// The URL after redirects, without credentials.
    pub(super) url: Url,
    /// In lower case.
    pub(super) media_type: String,
    pub(super) length: Option<u64>,
    pub(super) body: BoxStream<'static, Result<Bytes, HttpError>>,
}

pub(super) struct Upstream {
    settings: IndexSettings,
    clients: Clients,
}

impl Upstream {
    pub(super) fn new(settings: IndexSettings) -> Result<Self, IndexError> {
        let clients = Clients::new(settings.network.clone())?;
        Ok(Self { settings, clients })
    }

    pub(super) fn sources(&self) -> &[PackageSource] {
        &self.settings.sources
    }

    pub(super) async fn has_credentials(&self, source: &PackageSource) -> bool {
        find_credentials(&self.settings, source, &source.url)
            .await
            .is_some()
    }

    /// Requests `url` on behalf of `source`. The inner error is an HTTP status other than 200. A
    /// local file that does not exist has status 404.
    pub(super) async fn open(
        &self,
        source: &PackageSource,
        url: Url,
        accept: &'static str,
    ) -> Result<Result<Resource, StatusCode>, HttpError> {
        if url.scheme() != "file" {
            return self.open_remote(source, url, accept).await;
        }
        match open_local(url).await {
            Ok(resource) => Ok(Ok(resource)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Err(StatusCode::NOT_FOUND)),
            Err(error) => Err(map_local_error(error)),
        }
    }

    /// Follows redirects itself, in order to select the credentials and the client for each hop.
    async fn open_remote(
        &self,
        source: &PackageSource,
        mut url: Url,
        accept: &'static str,
    ) -> Result<Result<Resource, StatusCode>, HttpError> {
        if self.settings.network.offline {
            let cause = "the package index is remote, and the host's uv is set to be offline";
            return Err(HttpError::new(StatusCode::BAD_GATEWAY, cause));
        }
        for _ in 0..=MAX_REDIRECTS {
            let credentials = find_credentials(&self.settings, source, &url).await;
            // These fail only for a URL that has no host.
            let _ = url.set_username("");
            let _ = url.set_password(None);
            let client = self.clients.get_client(&url).await?;
            let mut request = client
                .get(url)
                .header(ACCEPT, accept)
                .header(ACCEPT_ENCODING, "identity");
            if let Some(credentials) = credentials {
                request = request.basic_auth(credentials.username, credentials.password);
            }
            let response = request.send().await?;
            if response.status() == StatusCode::OK {
                return Ok(Ok(response.into()));
            }
            match get_redirect_target(&response) {
                Some(target) => url = target,
                None => return Ok(Err(response.status())),
            }
        }
        Err(HttpError::new(
            StatusCode::BAD_GATEWAY,
            format!("the package index redirected more than {MAX_REDIRECTS} times"),
        ))
    }
}

/// Identifies `source` in cache keys. The password is left out, so that a new one keeps the cache.
pub(super) fn format_source_id(source: &PackageSource) -> String {
    format!(
        "{:?} {}@{}\n",
        source.kind,
        &source.url[..Position::AfterUsername],
        &source.url[Position::BeforeHost..]
    )
}

pub(super) fn build_status_error(status: StatusCode) -> HttpError {
    let cause = format!("the package index returned {status}");
    HttpError::new(StatusCode::BAD_GATEWAY, cause)
}

pub(super) fn map_local_error(error: io::Error) -> HttpError {
    HttpError::bad_gateway("cannot read from the local package index", &error)
}

/// Returns `None` unless `url` is a `file` URL.
pub(super) fn get_local_path(url: &Url) -> Option<PathBuf> {
    url.to_file_path().ok().filter(|_| url.scheme() == "file")
}

async fn open_local(url: Url) -> io::Result<Resource> {
    let path = get_local_path(&url).ok_or(io::ErrorKind::InvalidInput)?;
    // Checked before `open`, which would block on a FIFO.
    let metadata = fs::metadata(&path).await?;
    if !metadata.is_file() {
        return Err(io::Error::other("the path is not a regular file"));
    }
    let chunks = ReaderStream::with_capacity(fs::File::open(path).await?, LOCAL_CHUNK_BYTES);
    Ok(Resource {
        url,
        media_type: "text/html".to_owned(),
        length: Some(metadata.len()),
        body: chunks.map_err(map_local_error).boxed(),
    })
}

impl From<Response> for Resource {
    fn from(response: Response) -> Self {
        let media_type = response.headers().get(CONTENT_TYPE);
        let media_type = media_type.and_then(|value| value.to_str().ok());
        Self {
            url: response.url().clone(),
            media_type: media_type.unwrap_or_default().to_ascii_lowercase(),
            length: response.content_length(),
            body: response.bytes_stream().err_into().boxed(),
        }
    }
}

fn get_redirect_target(response: &Response) -> Option<Url> {
    let location = response.headers().get(LOCATION);
    let location = location.filter(|_| response.status().is_redirection())?;
    response
        .url()
        .join(&String::from_utf8_lossy(location.as_bytes()))
        .ok()
}
