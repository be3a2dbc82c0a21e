//! The operator's configuration. Every field has a safe default.

mod defaults;
mod derived;

use std::collections::BTreeMap;
use std::path::PathBuf;

use cellblock_jail::Isolation;
use cellblock_relay::HostRule;
use ipnet::IpNet;
use serde::Deserialize;
use url::Url;

pub(crate) use self::defaults::DefaultSettings;
use cellblock_model::settings::{Ceilings, Seconds, SettingsRequest};

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data_dir: PathBuf,
    /// Holds the key that encrypts the images of sessions with secrets. It must be outside `data_dir`.
    /// `None` means `image-key` in the environment's cache directory.
    pub image_key_file: Option<PathBuf>,
    pub isolation: Isolation,
    /// The number of warm sessions that the pool keeps.
    pub pool: usize,
    /// This server's index in `http.peers`. It is encoded in the ids that the server generates.
    pub node: u16,
    /// How long running cells may continue after a shutdown signal.
    pub drain_s: Seconds,
    /// API keys by name. Each can access only the sessions and snapshots that it created.
    pub keys: BTreeMap<String, KeyConfig>,
    /// The host user and group of every jail when the server is root. It must own nothing else.
    pub jail_user: u32,
    /// Host paths that are mounted read-only in every jail, at the same path.
    pub mounts: Vec<PathBuf>,
    /// Host directories that a session may request by name.
    pub datasets: BTreeMap<String, PathBuf>,
    /// Directories that contain a Jupyter `kernel.json`, by the name that sessions use.
    pub kernels: BTreeMap<String, PathBuf>,
    pub environment: EnvironmentConfig,
    pub defaults: SettingsRequest,
    pub ceilings: Ceilings,
    pub capacity: Capacity,
    pub packages: PackagesConfig,
    pub network: NetworkConfig,
    pub precheck: PrecheckConfig,
    pub audit: AuditConfig,
}

impl Default for Config {
    fn default() -> Self {
        let data_home = std::env::var_os("XDG_DATA_HOME")
            .map(PathBuf::from)
            .unwrap_or_else(|| {
                std::env::home_dir()
                    .unwrap_or_default()
                    .join(".local/share")
            });
        Self {
            data_dir: data_home.join("cellblock"),
            image_key_file: None,
            isolation: Isolation::default(),
            pool: 4,
            node: 0,
            drain_s: Seconds::from_secs(10),
            keys: BTreeMap::new(),
            // In a range that neither Debian nor systemd allocates.
            jail_user: 60_999,
            mounts: Vec::new(),
            datasets: BTreeMap::new(),
            kernels: BTreeMap::new(),
            environment: EnvironmentConfig::default(),
            defaults: SettingsRequest::default(),
            ceilings: Ceilings::default(),
            capacity: Capacity::default(),
            packages: PackagesConfig::default(),
            network: NetworkConfig::default(),
            precheck: PrecheckConfig::default(),
            audit: AuditConfig::default(),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnvironmentConfig {
    pub cache_dir: Option<PathBuf>,
    pub python: Option<PathBuf>,
    /// Requirements to install in addition to the locked ones.
    pub packages: Vec<String>,
    /// Modules that the template imports.
    pub preload: Vec<String>,
}

impl Default for EnvironmentConfig {
    fn default() -> Self {
        let preload = ["numpy", "pandas", "matplotlib.pyplot"]
            .map(String::from)
            .into();
        Self {
            cache_dir: None,
            python: None,
            packages: Vec::new(),
            preload,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyConfig {
    /// The SHA-256 of the key, in hex, so that the file holds no secret.
    pub sha256: String,
    /// The key's quotas on this server. Where one is `None`, only the server's capacity applies.
    pub sessions: Option<usize>,
    pub live_sessions: Option<usize>,
    pub snapshots_mb: Option<u64>,
}

/// Server-wide limits. A request that would exceed one gets 429, or 507 for disk space.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    /// Sessions that have processes.
    pub live_sessions: usize,
    /// All sessions, including hibernated ones.
    pub sessions: usize,
    /// Total memory in use by sessions. `None` means 80% of the host's or the container's memory.
    pub memory_mb: Option<u64>,
    /// Queued cells per kernel.
    pub queued_cells: usize,
    /// Kernels per session.
    pub kernels: usize,
    /// Free disk space that is used only to save sessions at shutdown.
    pub disk_reserve_mb: u64,
    /// The total size of named snapshots.
    pub snapshots_mb: u64,
    /// The disk bandwidth for writing the images of idle sessions, all together.
    pub idle_write_mb_per_s: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            live_sessions: 1024,
            sessions: 100_000,
            memory_mb: None,
            queued_cells: 1024,
            kernels: 16,
            disk_reserve_mb: 1024,
            snapshots_mb: 65_536,
            idle_write_mb_per_s: 200,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PackagesConfig {
    pub enabled: bool,
    /// Simple indexes in search order; public indexes are searched last. If empty, the indexes of
    /// the host's pip and uv configuration are used.
    pub indexes: Vec<Url>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub cache_mb: u64,
    pub timeout_s: Seconds,
}

impl Default for PackagesConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            indexes: Vec::new(),
            allow: Vec::new(),
            deny: Vec::new(),
            cache_mb: 8192,
            timeout_s: Seconds::from_secs(600),
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    /// The hosts that sessions may list in `network.allow_hosts`.
    pub allow_hosts: Vec<HostRule>,
    /// Private, loopback and link-local ranges that those names may resolve to.
    pub private_ranges: Vec<IpNet>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditConfig {
    /// `None` means `audit.jsonl` in the data directory.
    pub path: Option<PathBuf>,
    /// Whether to record each cell's source in addition to its hash.
    pub code: bool,
    /// At this size the log is renamed to `PATH.TIMESTAMP`.
    pub rotate_mb: u64,
    /// How long a rotated log is kept. `None` keeps it indefinitely.
    pub retention_s: Option<Seconds>,
}

impl Default for AuditConfig {
    fn default() -> Self {
        Self {
            path: None,
            code: true,
            rotate_mb: 512,
            retention_s: None,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrecheckConfig {
    /// Module names. Each also covers its submodules and attributes.
    pub denied_imports: Vec<String>,
    /// Qualified function names. A trailing `*` matches any suffix.
    pub denied_calls: Vec<String>,
    /// Regular expressions, matched against each line of a cell in any language.
    pub denied_patterns: Vec<String>,
}

impl Default for PrecheckConfig {
    fn default() -> Self {
        let list = |words: &str| words.split_whitespace().map(String::from).collect();
        Self {
            denied_imports: list("ctypes cffi importlib multiprocessing pty socket subprocess"),
            denied_calls: list(
                "eval exec compile __import__ get_ipython os.system os.popen os.fork* os.exec* os.spawn* os.posix_spawn* os.kill*",
            ),
            // IPython's shell escapes and magics, which are not Python and so not in the tree.
            denied_patterns: list(
                r"^\s*(?:[\w,\x20]+=\s*)?(?:![^=]|%%\w|%(?:sx|system|sc|run|pip|uv|alias|load_ext|time|timeit)\b)",
            ),
        }
    }
}
