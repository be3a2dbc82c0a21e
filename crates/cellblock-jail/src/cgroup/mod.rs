//! Cgroups of version 1 or 2, always created below the cgroups that the server was started in.

mod discover;
mod tree;
mod v1;
mod v2;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use self::tree::{CgroupGuard, ServerCgroups, remove_cgroup_tree};
use crate::config::{Limits, Mechanism, Usage};
use crate::error::{Context, Result};
use crate::procfs::parse_field;

/// The CFS bandwidth period, which is also the kernel's default.
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// The kernel rejects a smaller CFS quota.
const MIN_CPU_QUOTA_MICROSECONDS: u64 = 1000;
/// `PID_MAX_LIMIT`, the largest value that `pids.max` accepts.
const MAX_PIDS: u32 = 4 * 1024 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Controller {
    Memory,
    Cpu,
    CpuAccounting,
    Pids,
}

impl Controller {
    const ALL: [Self; 4] = [Self::Memory, Self::Cpu, Self::CpuAccounting, Self::Pids];
}

/// The operations that differ between cgroup versions. The `pids` files are the same in both.
trait CgroupVersion: Sync {
    fn mechanism(&self) -> Mechanism;

    /// The kernel's name for `controller`.
    fn controller_name(&self, controller: Controller) -> &'static str;

    /// The file to which a single-threaded process writes `0` to join a cgroup.
    fn procs_file_name(&self) -> &'static str;

    /// Prepares `child`, a new child of the server's initial cgroup `parent`, to contain jails.
    /// Removes the controllers that are unusable from `child.controllers`.
    fn prepare_subtree(&self, parent: &Cgroup, child: &mut Cgroup) -> Result<()>;

    /// Also disables swap. Fails with EBUSY if the unreclaimable usage exceeds `limit_bytes`.
    fn set_memory_limit(&self, cgroup: &Cgroup, limit_bytes: u64) -> Result<()>;

    /// Sets the CPU time that is allowed per [`CPU_PERIOD_MICROSECONDS`].
    fn set_cpu_quota(&self, cgroup: &Cgroup, quota_microseconds: u64) -> Result<()>;

    /// Anonymous and shared memory, without the page cache.
    fn read_memory_bytes(&self, cgroup: &Cgroup) -> Result<u64>;

    fn read_oom_kill_count(&self, cgroup: &Cgroup) -> Result<u64>;

    fn read_cpu_time(&self, cgroup: &Cgroup) -> Result<Duration>;
}

/// A cgroup in one hierarchy.
#[derive(Clone)]
struct Cgroup {
    path: PathBuf,
    version: &'static dyn CgroupVersion,
    controllers: Vec<Controller>,
}

impl Cgroup {
    /// Describes the child `name` without creating it.
    fn join(&self, name: &str) -> Self {
        Self {
            path: self.path.join(name),
            ..self.clone()
        }
    }

    fn create(&self) -> Result<()> {
        fs::create_dir(&self.path)
            .context(format_args!("create the cgroup {}", self.path.display()))
    }

    fn open_procs_file(&self) -> Result<OwnedFd> {
        let path = self.path.join(self.version.procs_file_name());
        let file = File::options().write(true).open(&path);
        Ok(file
            .context(format_args!("open {}", path.display()))?
            .into())
    }

    /// Opens without `O_CREAT`, so that a missing interface file gives ENOENT instead of EACCES.
    fn write_file(&self, name: &str, value: impl ToString) -> Result<()> {
        let (path, value) = (self.path.join(name), value.to_string());
        let file = File::options().write(true).truncate(true).open(&path);
        file.and_then(|mut file| file.write_all(value.as_bytes()))
            .context(format_args!("write {value} to {}", path.display()))
    }

    /// For the swap files, which do not exist if the kernel has no swap accounting.
    fn write_optional_file(&self, name: &str, value: u64) -> Result<()> {
        match self.write_file(name, value) {
            Err(error) if error.errno() == Some(libc::ENOENT) => Ok(()),
            result => result,
        }
    }

    fn read_file(&self, name: &str) -> Result<String> {
        let path = self.path.join(name);
        fs::read_to_string(&path).context(format_args!("read {}", path.display()))
    }

    fn read_number(&self, name: &str) -> Result<u64> {
        let text = self.read_file(name)?;
        let number = text.trim().parse().map_err(io::Error::other);
        number.context(format_args!(
            "parse {text:?} in {}/{name}",
            self.path.display()
        ))
    }

    /// Sums the values of `keys` in a flat-keyed file. A missing key counts as 0.
    fn sum_fields(&self, name: &str, keys: &[&str]) -> Result<u64> {
        let text = self.read_file(name)?;
        Ok(keys.iter().filter_map(|key| parse_field(&text, key)).sum())
    }
}

/// One cgroup in each usable hierarchy. Empty if no hierarchy is usable.
#[derive(Clone, Default)]
pub(crate) struct CgroupSet(Vec<Cgroup>);

impl CgroupSet {
    fn find_cgroup(&self, controller: Controller) -> Option<&Cgroup> {
        self.0
            .iter()
            .find(|cgroup| cgroup.controllers.contains(&controller))
    }

    /// `None` if `controller` is unavailable.
    pub(crate) fn mechanism(&self, controller: Controller) -> Option<Mechanism> {
        self.find_cgroup(controller)
            .map(|cgroup| cgroup.version.mechanism())
    }

    /// Whether [`Self::read_usage`] sets every field of [`Usage`].
    pub(crate) fn measures_all_usage(&self) -> bool {
        [
            Controller::Memory,
            Controller::CpuAccounting,
            Controller::Pids,
        ]
        .into_iter()
        .all(|controller| self.find_cgroup(controller).is_some())
    }

    pub(crate) fn list_paths(&self) -> Vec<PathBuf> {
        self.0.iter().map(|cgroup| cgroup.path.clone()).collect()
    }

    /// A single-threaded process joins these cgroups by writing `0` to each returned file.
    pub(crate) fn open_procs_files(&self) -> Result<Vec<OwnedFd>> {
        self.0.iter().map(Cgroup::open_procs_file).collect()
    }

    pub(crate) fn set_limits(&self, limits: &Limits) -> Result<()> {
        if let Some(cgroup) = self.find_cgroup(Controller::Memory) {
            cgroup
                .version
                .set_memory_limit(cgroup, limits.memory_bytes)?;
        }
        if let Some(cgroup) = self.find_cgroup(Controller::Cpu) {
            let quota = (limits.cpus * CPU_PERIOD_MICROSECONDS as f64) as u64;
            let quota = quota.clamp(MIN_CPU_QUOTA_MICROSECONDS, u32::MAX.into());
            cgroup.version.set_cpu_quota(cgroup, quota)?;
        }
        if let Some(cgroup) = self.find_cgroup(Controller::Pids) {
            cgroup.write_file("pids.max", limits.processes.min(MAX_PIDS))?;
        }
        Ok(())
    }

    /// Overwrites each field of `usage` whose controller is available.
    pub(crate) fn read_usage(&self, usage: &mut Usage) -> Result<()> {
        self.read_memory_usage(usage)?;
        self.read_limit_events(usage)?;
        if let Some(cgroup) = self.find_cgroup(Controller::CpuAccounting) {
            usage.cpu_time = cgroup.version.read_cpu_time(cgroup)?;
        }
        if let Some(cgroup) = self.find_cgroup(Controller::Pids) {
            usage.processes = cgroup.read_number("pids.current")? as u32;
        }
        Ok(())
    }

    /// Like [`Self::read_usage`], for `memory_bytes` only.
    pub(crate) fn read_memory_usage(&self, usage: &mut Usage) -> Result<()> {
        if let Some(cgroup) = self.find_cgroup(Controller::Memory) {
            usage.memory_bytes = cgroup.version.read_memory_bytes(cgroup)?;
        }
        Ok(())
    }

    /// Like [`Self::read_usage`], for `oom_kills` and `failed_forks` only.
    pub(crate) fn read_limit_events(&self, usage: &mut Usage) -> Result<()> {
        if let Some(cgroup) = self.find_cgroup(Controller::Memory) {
            usage.oom_kills = cgroup.version.read_oom_kill_count(cgroup)?;
        }
        if let Some(cgroup) = self.find_cgroup(Controller::Pids) {
            usage.failed_forks = cgroup.sum_fields("pids.events", &["max"])?;
        }
        Ok(())
    }

    /// Kills the remaining processes, and blocks until they have exited. Logs any failure.
    pub(crate) fn remove(&self) {
        for Cgroup { path, .. } in &self.0 {
            if let Err(error) = remove_cgroup_tree(path) {
                tracing::warn!("cannot remove the cgroup {}: {error}", path.display());
            }
        }
    }
}
