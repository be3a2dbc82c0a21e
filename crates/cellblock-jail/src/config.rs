//! The configuration and usage types of the crate's API.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::Error;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    #[default]
    Namespaces,
    Gvisor,
    /// Processes run as the server's user, with the same access to the host.
    None,
}

impl fmt::Display for Isolation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl FromStr for Isolation {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// A UID and GID on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// A read-only bind mount of a host file or directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
}

impl Mount {
    /// Returns `target` relative to `parent`. Fails unless it is strictly below `parent`, with no
    /// `..`.
    pub(crate) fn strip_target_prefix(&self, parent: &Path) -> Result<&Path, Error> {
        let is_normal = |component| matches!(component, Component::Normal(_));
        match self.target.strip_prefix(parent) {
            Ok(path) if path.file_name().is_some() && path.components().all(is_normal) => Ok(path),
            _ => Err(Error::failed(
                format!(
                    "mount {} at {}",
                    self.source.display(),
                    self.target.display()
                ),
                format!("the target must be below {}", parent.display()),
            )),
        }
    }
}

/// The settings that all jails of one server share.
#[derive(Debug, Clone)]
pub struct HostConfig {
    pub isolation: Isolation,
    /// The jail user: the host user that jails run as. Set if and only if the server is root.
    pub owner: Option<Owner>,
    /// The relocatable base virtualenv, owned by the jail user.
    pub environment: PathBuf,
    /// Python's `sys.base_prefix`, mounted at the same path in jails.
    pub interpreter: PathBuf,
    /// The directory that is mounted read-only at [`Paths::runtime`].
    pub runtime: PathBuf,
    /// Additional mounts for every jail and for the template.
    pub mounts: Vec<Mount>,
    /// A directory that only this server uses. The cgroup names derive from its path.
    pub scratch_directory: PathBuf,
}

impl HostConfig {
    pub(crate) fn with_environment(&self, environment: &BaseEnvironment) -> Self {
        Self {
            environment: environment.virtualenv.clone(),
            interpreter: environment.interpreter.clone(),
            ..self.clone()
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// Excludes the memory that is shared with the template. Swap is disabled.
    pub memory_bytes: u64,
    pub cpus: f64,
    /// Counts both processes and threads.
    pub processes: u32,
    /// The maximum size of a single file.
    pub file_bytes: u64,
}

/// The backing store of a jail's writable directories.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Storage {
    /// On disk, in `storage/` of the jail's directory.
    Disk,
    /// In one size-limited tmpfs that is mounted `noexec`. The virtualenv is read-only.
    Memory { bytes: u64, inodes: u64 },
}

#[derive(Debug, Clone)]
pub struct JailSpec {
    /// The jail's host directory, which contains `snapshots/` and `storage/`.
    pub directory: PathBuf,
    pub storage: Storage,
    pub limits: Limits,
    /// Each target must be below `/data`.
    pub datasets: Vec<Mount>,
    /// Extra lines for `/etc/hosts`.
    pub hosts: Vec<(String, Ipv4Addr)>,
}

/// What a process that ran in an earlier jail requires of a new one. The default requires nothing.
#[derive(Debug, Clone, Default)]
pub struct ResumeSpec {
    /// Replaces the environment of [`HostConfig`]. The runtime directory is not replaced.
    pub environment: Option<BaseEnvironment>,
    /// A lower bound for `CLOCK_MONOTONIC` and `CLOCK_BOOTTIME` in the jail. If the host's clock is
    /// below it, the jail gets a time namespace.
    pub min_monotonic_time: Duration,
}

/// A base virtualenv and the Python installation that it links to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BaseEnvironment {
    /// As [`HostConfig::environment`].
    pub virtualenv: PathBuf,
    /// As [`HostConfig::interpreter`].
    pub interpreter: PathBuf,
}

/// Directory paths as seen by a jail's processes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Paths {
    pub home: PathBuf,
    pub tmp: PathBuf,
    pub venv: PathBuf,
    pub run: PathBuf,
    pub snapshots: PathBuf,
    pub runtime: PathBuf,
    pub data: PathBuf,
}

#[derive(Debug)]
pub struct Stdio {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

impl Stdio {
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [&self.stdin, &self.stdout, &self.stderr].map(AsFd::as_fd)
    }
}

#[derive(Debug)]
pub struct Command {
    /// `argv[0]` is looked up in the `PATH` of `env`.
    pub argv: Vec<String>,
    /// The complete environment. `argv` and `env` together may take up to 192 KiB.
    pub env: BTreeMap<String, String>,
    pub cwd: PathBuf,
    pub stdio: Stdio,
    /// Makes stdin the controlling terminal.
    pub terminal: bool,
}

/// How a limit is enforced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mechanism {
    CgroupV2,
    CgroupV1,
    Polled,
    Rlimit,
    None,
}

impl Mechanism {
    pub fn is_cgroup(self) -> bool {
        matches!(self, Self::CgroupV1 | Self::CgroupV2)
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enforcement {
    pub memory: Mechanism,
    pub cpu: Mechanism,
    pub processes: Mechanism,
}

/// The limits of an init's descendants, and the mechanisms that enforce them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub limits: Limits,
    pub enforcement: Enforcement,
    /// Whether init must poll `/proc` for a field of [`Usage`] that no cgroup provides.
    pub needs_polling: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Excludes the reclaimable page cache.
    pub memory_bytes: u64,
    pub cpu_time: Duration,
    /// Counts both processes and threads.
    pub processes: u32,
    /// The cumulative number of processes killed for exceeding the memory limit.
    pub oom_kills: u64,
    /// Increases when the process limit is reached. Only with cgroups is it the exact number of
    /// failed forks.
    pub failed_forks: u64,
}

/// The limit event counters of [`Usage`].
#[derive(Debug, Clone, Copy, Default)]
pub struct LimitEvents {
    pub oom_kills: u64,
    pub failed_forks: u64,
}
