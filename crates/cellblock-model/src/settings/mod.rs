//! A session's settings, and the requests that create or change them.
//!
//! Every rule destructures [`Settings`] without `..`, so a new field does not compile until each
//! rule handles it. The doc comments of these types are part of the OpenAPI document.

mod changes;
mod origin;
mod policy;
mod seconds;

use std::collections::BTreeMap;

use cellblock_relay::HostRule;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::origin::{AdapterState, NotebookBinding, Origin, SandboxOptions};
pub use self::policy::{Ceilings, SettingsPolicy, check_metadata, check_timeout, check_variables};
pub use self::seconds::Seconds;
pub use crate::secrets::Secrets;

pub const MEBIBYTE: u64 = 1 << 20;
/// The kernelspec name of the built-in kernel, the only one with a control socket.
pub const PYTHON_KERNEL: &str = "python3";
/// The largest `limits.disk_mb` at which an ephemeral session's files are on a tmpfs, which enforces
/// the limit exactly.
const MAX_TMPFS_DISK_MB: u64 = 64;
/// Prefixes of the environment variables that a process reads only when it starts.
const STARTUP_VARIABLE_PREFIXES: [&str; 6] = ["PYTHON", "LD_", "MALLOC_", "MPL", "LC_", "LANG"];

/// A moment at which a session is put away, whatever it is doing.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Deadline {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    pub then: DeadlineAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeadlineAction {
    Delete,
    /// Interrupts its cells and hibernates it. The deadline is then cleared.
    Hibernate,
}

/// A caller's own labels, returned as they were given.
pub type Metadata = Map<String, Value>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    #[default]
    Default,
    /// Small limits, the code pre-check, no packages and nothing kept.
    Strict,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Limits {
    pub memory_mb: u64,
    pub cpus: f64,
    pub processes: u32,
    pub disk_mb: u64,
    /// For each of a cell's streams.
    pub output_kb: u64,
    pub code_kb: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// `example.com`, `*.example.com` or `db.example.com:5432`.
    #[schema(value_type = Vec<String>)]
    pub allow_hosts: Vec<HostRule>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
pub struct Settings {
    pub profile: Profile,
    pub limits: Limits,
    /// For a cell that names no timeout of its own.
    pub timeout_s: Seconds,
    /// After this long without a call, the session hibernates.
    pub idle_timeout_s: Seconds,
    /// After this long in hibernation it is deleted; null for never.
    pub retention_s: Option<Seconds>,
    pub deadline: Option<Deadline>,
    pub checkpoints: bool,
    pub kernel: String,
    pub env: BTreeMap<String, String>,
    #[serde(skip)]
    pub secrets: Secrets,
    #[schema(value_type = Object)]
    pub metadata: Metadata,
    pub network: Network,
    pub datasets: Vec<String>,
    /// Whether `pip` and `uv` reach the operator's package index.
    pub package_relay: bool,
    pub precheck: bool,
}

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitsRequest {
    pub memory_mb: Option<u64>,
    pub cpus: Option<f64>,
    pub processes: Option<u32>,
    pub disk_mb: Option<u64>,
    pub output_kb: Option<u64>,
    pub code_kb: Option<u64>,
}

/// Settings to start a session with, or to change. What is left out stays as it is.
#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingsRequest {
    pub profile: Option<Profile>,
    pub limits: Option<LimitsRequest>,
    pub timeout_s: Option<Seconds>,
    pub idle_timeout_s: Option<Seconds>,
    #[serde(default, deserialize_with = "deserialize_nullable")]
    pub retention_s: Option<Option<Seconds>>,
    #[serde(default, deserialize_with = "deserialize_nullable")]
    pub deadline: Option<Option<Deadline>>,
    pub checkpoints: Option<bool>,
    pub kernel: Option<String>,
    /// Added to the variables that the session already has.
    pub env: Option<BTreeMap<String, String>>,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub secrets: Option<Secrets>,
    #[schema(value_type = Option<Object>)]
    pub metadata: Option<Metadata>,
    pub network: Option<Network>,
    pub datasets: Option<Vec<String>>,
    pub package_relay: Option<bool>,
    pub precheck: Option<bool>,
    /// The id of a snapshot to start from.
    pub snapshot: Option<String>,
}

/// Distinguishes a null field (`Some(None)`) from an absent one (`None`).
fn deserialize_nullable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(input).map(Some)
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            profile: Profile::Default,
            limits: Limits {
                memory_mb: 2048,
                cpus: 2.0,
                processes: 256,
                disk_mb: 4096,
                output_kb: 1024,
                code_kb: 1024,
            },
            timeout_s: Seconds::from_secs(300),
            idle_timeout_s: Seconds::from_secs(3600),
            retention_s: Some(Seconds::from_secs(604_800)),
            deadline: None,
            checkpoints: true,
            kernel: PYTHON_KERNEL.into(),
            env: BTreeMap::new(),
            secrets: Secrets::default(),
            metadata: Metadata::new(),
            network: Network::default(),
            datasets: Vec::new(),
            package_relay: true,
            precheck: false,
        }
    }
}

impl Settings {
    /// Whether the session is deleted when its processes end, so that it needs no record.
    pub fn is_ephemeral(&self) -> bool {
        self.retention_s == Some(Seconds::from_secs(0))
    }

    pub fn keeps_files_in_memory(&self) -> bool {
        self.is_ephemeral() && self.limits.disk_mb <= MAX_TMPFS_DISK_MB
    }

    /// False if a variable is set that a kernel forked from the template would ignore.
    pub fn allows_template_fork(&self) -> bool {
        let mut names = self.env.keys().chain(self.secrets.variables().keys());
        !names.any(|name| {
            STARTUP_VARIABLE_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        })
    }
}

impl Limits {
    /// Each limit with its name in the API.
    fn list_named_values(&self) -> [(&'static str, f64); 6] {
        let Self {
            memory_mb,
            cpus,
            processes,
            disk_mb,
            output_kb,
            code_kb,
        } = *self;
        [
            ("limits.memory_mb", memory_mb as f64),
            ("limits.cpus", cpus),
            ("limits.processes", processes.into()),
            ("limits.disk_mb", disk_mb as f64),
            ("limits.output_kb", output_kb as f64),
            ("limits.code_kb", code_kb as f64),
        ]
    }
}
