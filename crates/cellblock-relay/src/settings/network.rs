//! TLS, proxy and credential options for requests to package sources.

use std::path::{Path, PathBuf};

use url::Url;

use super::host::Host;

#[derive(Clone, Default)]
pub struct NetworkSettings {
    /// A PEM bundle of certificate authorities, trusted in addition to the system's.
    pub ca_bundle: Option<PathBuf>,
    /// A PEM file with a TLS client certificate and its private key.
    pub client_certificate: Option<PathBuf>,
    /// Hosts whose certificates are not verified, each as `host`, `host:port`, a URL or `*`.
    pub insecure_hosts: Vec<String>,
    /// Overrides the `HTTP_PROXY` variable.
    pub http_proxy: Option<String>,
    /// Overrides the `HTTPS_PROXY` variable.
    pub https_proxy: Option<String>,
    /// Hosts that bypass `http_proxy` and `https_proxy`.
    pub no_proxy: Vec<String>,
    /// The `.netrc` file, which need not exist.
    pub netrc_path: Option<PathBuf>,
    /// Whether requests to remote sources are disabled.
    pub offline: bool,
}

impl NetworkSettings {
    /// Reads the variables that belong to neither tool.
    pub(super) fn from_variables(host: &Host) -> Self {
        let get_path = |name| Some(host.resolve_path(host.get_variable(name)?, Path::new("")));
        let netrc_paths = [".netrc", "_netrc"].map(|name| host.join_home(name));
        Self {
            ca_bundle: ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
                .into_iter()
                .find_map(get_path),
            client_certificate: get_path("SSL_CLIENT_CERT"),
            netrc_path: get_path("NETRC")
                .or_else(|| {
                    netrc_paths
                        .iter()
                        .flatten()
                        .find(|path| path.exists())
                        .cloned()
                })
                .or_else(|| host.join_home(".netrc")),
            ..Self::default()
        }
    }

    /// Concatenates lists. For a single value, `self` takes precedence over `fallback`.
    pub(super) fn merge(self, fallback: Self) -> Self {
        Self {
            ca_bundle: self.ca_bundle.or(fallback.ca_bundle),
            client_certificate: self.client_certificate.or(fallback.client_certificate),
            insecure_hosts: [self.insecure_hosts, fallback.insecure_hosts].concat(),
            http_proxy: self.http_proxy.or(fallback.http_proxy),
            https_proxy: self.https_proxy.or(fallback.https_proxy),
            no_proxy: [self.no_proxy, fallback.no_proxy].concat(),
            netrc_path: self.netrc_path.or(fallback.netrc_path),
            offline: self.offline || fallback.offline,
        }
    }

    /// Whether `url` matches an entry of `insecure_hosts`. An entry without a port matches any
    /// port.
    pub(crate) fn is_insecure_host(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let host_and_port = format!("{host}:{port}");
        self.insecure_hosts.iter().any(|entry| {
            let entry = entry.strip_prefix("https://").unwrap_or(entry);
            let authority = entry.trim_end_matches('/');
            ["*", host, &host_and_port]
                .iter()
                .any(|candidate| authority.eq_ignore_ascii_case(candidate))
        })
    }
}
