//! Loads the TOML configuration file and applies the flags that override it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;
use cellblock_jail::Isolation;
use cellblock_manager::Config;
use cellblock_server::ServerConfig;
use serde::Deserialize;

use crate::log::LogConfig;

const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8700);

/// The flags of every command that runs sessions.
#[derive(clap::Args)]
pub(crate) struct HostFlags {
    /// Where sessions, snapshots and the token are kept [default: ~/.local/share/cellblock]
    #[arg(long, value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
    /// How many sessions to start in advance [default: 4]
    #[arg(long, value_name = "N")]
    pub(crate) pool: Option<usize>,
    /// The isolation backend [default: namespaces]
    #[arg(long, value_name = "namespaces|gvisor|none")]
    pub(crate) isolation: Option<Isolation>,
    /// The Python, 3.11 or later, to build the environment with [default: python3]
    #[arg(long, value_name = "PATH")]
    pub(crate) python: Option<PathBuf>,
    /// A TOML configuration file; flags override its settings
    #[arg(long, value_name = "FILE", env = "CELLBLOCK_CONFIG")]
    pub(crate) config: Option<PathBuf>,
}

pub(crate) struct Options {
    pub(crate) listen: SocketAddr,
    pub(crate) log: LogConfig,
    pub(crate) http: ServerConfig,
    pub(crate) manager: Config,
}

impl HostFlags {
    pub(crate) fn resolve(self) -> anyhow::Result<Options> {
        let mut options = match &self.config {
            Some(path) => {
                let read = || Options::parse(&std::fs::read_to_string(path)?);
                read().with_context(|| format!("cannot use {}", path.display()))?
            }
            None => Options::parse("")?,
        };
        let manager = &mut options.manager;
        manager.data_dir = self.data_dir.unwrap_or(manager.data_dir.clone());
        manager.pool = self.pool.unwrap_or(manager.pool);
        manager.isolation = self.isolation.unwrap_or(manager.isolation);
        manager.environment.python = self.python.or(manager.environment.python.take());
        Ok(options)
    }
}

impl Options {
    /// Splits the file: `listen`, `[log]` and `[http]` configure the server, and all other keys the
    /// manager.
    fn parse(text: &str) -> anyhow::Result<Self> {
        let mut table: toml::Table = text.parse()?;
        let listen = table
            .remove("listen")
            .map(SocketAddr::deserialize)
            .transpose()
            .context("listen")?;
        let http = table
            .remove("http")
            .map(ServerConfig::deserialize)
            .transpose()
            .context("http")?;
        let log = table
            .remove("log")
            .map(LogConfig::deserialize)
            .transpose()
            .context("log")?;
        Ok(Self {
            log: log.unwrap_or_default(),
            listen: listen.unwrap_or(DEFAULT_ADDRESS),
            http: http.unwrap_or_default(),
            manager: Config::deserialize(table)?,
        })
    }
}
