//! A relay under test, and the indexes behind it.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use cellblock_relay::{Index, IndexConfig, IndexSettings};
use reqwest::{Client, Method, RequestBuilder, Response};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::origin::{self, Origin};

pub(crate) const HTML: &str = "200 OK\r\ncontent-type: text/html; charset=utf-8";
pub(crate) const JSON: &str = "200 OK\r\ncontent-type: application/vnd.pypi.simple.v1+json";

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Publishes one file of `project` at `/pool/{project}-1.0.zip`. Returns its path on a relay.
pub(crate) fn publish(index: &Origin, project: &str, content: impl AsRef<[u8]>) -> String {
    let path = format!("/pool/{project}-1.0.zip");
    index.set_response(
        &format!("/simple/{project}/"),
        HTML,
        format!("<a href='{path}#sha256={}'>", sha256(&content)),
    );
    index.set_response(&path, "200 OK", content);
    format!("/files/{project}/{project}-1.0.zip")
}

pub(crate) fn build_settings(index_urls: &[String]) -> IndexSettings {
    let urls: Vec<_> = index_urls.iter().map(|url| url.parse().unwrap()).collect();
    let mut settings = IndexSettings::default();
    settings.prepend_indexes(&urls).unwrap();
    settings
}

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    pub(crate) config: IndexConfig,
    client: Client,
    cache: TempDir,
}

impl Relay {
    pub(crate) async fn start(index: &Origin) -> Self {
        Self::start_with(index, |_| {}).await
    }

    pub(crate) async fn start_with(
        index: &Origin,
        configure: impl FnOnce(&mut IndexConfig),
    ) -> Self {
        let cache = TempDir::new().unwrap();
        let mut config = IndexConfig {
            settings: build_settings(&[index.url("/simple")]),
            cache_dir: cache.path().to_owned(),
            cache_bytes: 1 << 30,
            allow: Vec::new(),
            deny: Vec::new(),
        };
        configure(&mut config);
        #[allow(deprecated, reason = "the provider that the relay uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .unwrap();
        Self {
            address: serve(&config).await,
            config,
            client,
            cache,
        }
    }

    /// Starts a new relay with the same cache directory.
    pub(crate) async fn restart(&mut self) {
        self.list_cached_files().await;
        self.address = serve(&self.config).await;
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, format!("http://{}{path}", self.address))
    }

    pub(crate) async fn get(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    /// Returns the status code, a space and the body.
    pub(crate) async fn fetch_text(&self, path: &str) -> String {
        let response = self.get(path).await;
        format!(
            "{} {}",
            response.status().as_u16(),
            response.text().await.unwrap()
        )
    }

    /// Waits until no entry is pending, and returns the cache's files.
    pub(crate) async fn list_cached_files(&self) -> Vec<PathBuf> {
        for _ in 0..6000 {
            let files: Vec<_> = fs::read_dir(self.cache.path())
                .unwrap()
                .map(|item| item.unwrap().path())
                .collect();
            if !files.iter().any(|file| {
                file.file_name()
                    .unwrap()
                    .as_encoded_bytes()
                    .starts_with(b"draft-")
            }) {
                return files;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("a pending entry remained in the cache");
    }

    pub(crate) async fn expire_cache(&self) {
        for file in self.list_cached_files().await {
            File::open(file)
                .unwrap()
                .set_modified(SystemTime::now() - Duration::from_secs(3600))
                .unwrap();
        }
    }
}

async fn serve(config: &IndexConfig) -> SocketAddr {
    origin::start(|listener| Index::new(config.clone()).unwrap().serve(listener))
        .await
        .0
}
