//! The HTTP clients for upstream requests, configured from [`NetworkSettings`].

use std::fs;
use std::path::Path;
use std::time::Duration;

use reqwest::{Certificate, Client, Identity, NoProxy, Proxy, redirect};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use url::Url;

use super::IndexError;
use crate::http::HttpError;
use crate::settings::NetworkSettings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Each client is built on first use, because that loads all the system's certificates.
pub(super) struct Clients {
    network: NetworkSettings,
    ca_certificates: Vec<Certificate>,
    identity: Option<Identity>,
    proxies: Vec<Proxy>,
    verifying_client: OnceCell<Client>,
    insecure_client: OnceCell<Client>,
}

impl Clients {
    pub(super) fn new(network: NetworkSettings) -> Result<Self, IndexError> {
        let ca_certificates = load_pem(network.ca_bundle.as_deref(), "certificate", |pem| {
            Certificate::from_pem_bundle(pem)
                .ok()
                .filter(|certificates| !certificates.is_empty())
        })?;
        let identity = load_pem(
            network.client_certificate.as_deref(),
            "certificate and private key",
            |pem| Identity::from_pem(pem).ok(),
        )?;
        let no_proxy = match network.no_proxy.as_slice() {
            [] => NoProxy::from_env(),
            hosts => NoProxy::from_string(&hosts.join(",")),
        };
        let proxies = (network.http_proxy.iter().map(Proxy::http))
            .chain(network.https_proxy.iter().map(Proxy::https))
            .map(|proxy| {
                Ok(proxy
                    .map_err(|_| IndexError::Proxy)?
                    .no_proxy(no_proxy.clone()))
            })
            .collect::<Result<_, IndexError>>()?;
        Ok(Self {
            network,
            ca_certificates: ca_certificates.unwrap_or_default(),
            identity,
            proxies,
            verifying_client: OnceCell::new(),
            insecure_client: OnceCell::new(),
        })
    }

    /// The returned client does not follow redirects.
    pub(super) async fn get_client(&self, url: &Url) -> Result<&Client, HttpError> {
        let is_insecure = self.network.is_insecure_host(url);
        let cell = if is_insecure {
            &self.insecure_client
        } else {
            &self.verifying_client
        };
        cell.get_or_try_init(|| self.build_client(is_insecure))
            .await
    }

    async fn build_client(&self, is_insecure: bool) -> Result<Client, HttpError> {
        // An error means that a provider is already installed.
        #[allow(
            deprecated,
            reason = "rustls deprecates ring only for its lack of post-quantum key exchange"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = Client::builder()
            .user_agent(concat!("cellblock/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .tls_danger_accept_invalid_certs(is_insecure)
            .tls_certs_merge(self.ca_certificates.clone());
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity.clone());
        }
        for proxy in &self.proxies {
            builder = builder.proxy(proxy.clone());
        }
        Ok(spawn_blocking(|| builder.build()).await??)
    }
}

fn load_pem<Parsed>(
    path: Option<&Path>,
    expected_content: &str,
    parse: impl FnOnce(&[u8]) -> Option<Parsed>,
) -> Result<Option<Parsed>, IndexError> {
    let Some(path) = path else {
        return Ok(None);
    };
    let build_error = |cause| IndexError::Certificate {
        path: path.to_owned(),
        cause,
    };
    let pem = fs::read(path).map_err(|error| build_error(error.to_string()))?;
    let parsed = parse(&pem)
        .ok_or_else(|| build_error(format!("it holds no {expected_content} in PEM format")))?;
    Ok(Some(parsed))
}

impl From<reqwest::Error> for HttpError {
    fn from(error: reqwest::Error) -> Self {
        Self::bad_gateway("cannot read from the package index", &error.without_url())
    }
}
