//! The `[http]` table of the configuration file.

use serde::Deserialize;

use super::Tls;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    /// Origins whose pages may call the server, such as `https://app.example.com`.
    pub allowed_origins: Vec<String>,
    /// Host names to accept, in addition to IP addresses and private names such as `localhost`.
    pub allowed_hosts: Vec<String>,
    pub tls: Option<Tls>,
    /// The URL of every server in the cluster, including this one, by node index.
    pub peers: Vec<String>,
}
