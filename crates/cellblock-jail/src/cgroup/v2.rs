//! Cgroup v2: one unified hierarchy.

use std::fs;
use std::time::Duration;

use super::{CPU_PERIOD_MICROSECONDS, Cgroup, CgroupVersion, Controller};
use crate::config::Mechanism;
use crate::error::{Context, Result};

/// A cgroup cannot both contain processes and enable controllers for its children, so the server
/// moves into this child of its initial cgroup.
pub(super) const SERVER_LEAF: &str = "cellblock-server";

pub(super) struct V2;

impl CgroupVersion for V2 {
    fn mechanism(&self) -> Mechanism {
        Mechanism::CgroupV2
    }

    fn controller_name(&self, controller: Controller) -> &'static str {
        match controller {
            Controller::Memory => "memory",
            Controller::Cpu | Controller::CpuAccounting => "cpu",
            Controller::Pids => "pids",
        }
    }

    fn procs_file_name(&self) -> &'static str {
        "cgroup.procs"
    }

    /// Fails if `parent` contains a process other than the server.
    fn prepare_subtree(&self, parent: &Cgroup, child: &mut Cgroup) -> Result<()> {
        // Only the host's root cgroup has no `cgroup.type`, and it may contain processes.
        if parent.path.join("cgroup.type").exists() {
            move_to_leaf_cgroup(parent)?;
        } else {
            enable_subtree_controllers(parent)?;
        }
        enable_subtree_controllers(child)
    }

    fn set_memory_limit(&self, cgroup: &Cgroup, limit_bytes: u64) -> Result<()> {
        // Writing a `memory.max` below the usage would invoke the OOM killer. Fail as v1 does.
        let reclaimable_keys = ["active_file", "inactive_file", "slab_reclaimable"];
        let usage_bytes = cgroup.read_number("memory.current")?;
        if usage_bytes > limit_bytes
            && usage_bytes - limit_bytes > cgroup.sum_fields("memory.stat", &reclaimable_keys)?
        {
            return Err(rustix::io::Errno::BUSY).context(format_args!(
                "lower the memory limit to {limit_bytes} bytes with {usage_bytes} bytes in use"
            ));
        }
        cgroup.write_optional_file("memory.swap.max", 0)?;
        cgroup.write_file("memory.max", limit_bytes)
    }

    fn set_cpu_quota(&self, cgroup: &Cgroup, quota_microseconds: u64) -> Result<()> {
        cgroup.write_file(
            "cpu.max",
            format!("{quota_microseconds} {CPU_PERIOD_MICROSECONDS}"),
        )
    }

    fn read_memory_bytes(&self, cgroup: &Cgroup) -> Result<u64> {
        cgroup.sum_fields("memory.stat", &["anon", "shmem"])
    }

    fn read_oom_kill_count(&self, cgroup: &Cgroup) -> Result<u64> {
        cgroup.sum_fields("memory.events", &["oom_kill"])
    }

    fn read_cpu_time(&self, cgroup: &Cgroup) -> Result<Duration> {
        cgroup
            .sum_fields("cpu.stat", &["usage_usec"])
            .map(Duration::from_micros)
    }
}

/// Moves the server from `parent` to [`SERVER_LEAF`], then enables `parent`'s controllers. On
/// failure, moves it back. The order matters: with the server still inside, `parent` would accept
/// `+cpu +pids` but become a threaded domain, whose children cannot contain jails.
fn move_to_leaf_cgroup(parent: &Cgroup) -> Result<()> {
    let leaf = parent.join(SERVER_LEAF);
    fs::create_dir_all(&leaf.path)
        .context(format_args!("create the cgroup {}", leaf.path.display()))?;
    leaf.write_file("cgroup.procs", 0)
        .and_then(|()| enable_subtree_controllers(parent))
        .inspect_err(|_| {
            let _ = parent.write_file("cgroup.procs", 0);
            let _ = fs::remove_dir(&leaf.path);
        })
}

fn enable_subtree_controllers(cgroup: &Cgroup) -> Result<()> {
    let controllers = cgroup.controllers.iter();
    let changes: Vec<_> = controllers
        .map(|&controller| format!("+{}", V2.controller_name(controller)))
        .collect();
    cgroup.write_file("cgroup.subtree_control", changes.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::CgroupSet;
    use crate::config::{Limits, Usage};

    #[test]
    fn limits_and_usage_use_the_v2_interface_files() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("memory.max", "max"),
            ("memory.current", "1012287\n"),
            ("memory.swap.max", "max"),
            ("cpu.max", "max 100000"),
            ("pids.max", "max"),
            (
                "memory.stat",
                "anon 4096\ninactive_file 999999\nshmem 8192\nanon_thp 7\n",
            ),
            (
                "memory.events",
                "max 9\noom 3\noom_kill 2\noom_group_kill 0\n",
            ),
            ("cpu.stat", "usage_usec 1500\nuser_usec 1000\n"),
            ("pids.current", "5\n"),
            ("pids.events", "max 4\n"),
        ] {
            fs::write(root.path().join(name), text).unwrap();
        }
        let cgroup = Cgroup {
            path: root.path().into(),
            version: &V2,
            controllers: Controller::ALL.into(),
        };
        let cgroups = CgroupSet(vec![cgroup.clone()]);

        let limits = Limits {
            memory_bytes: 1 << 27,
            cpus: 0.5,
            processes: 32,
            file_bytes: 1,
        };
        cgroups.set_limits(&limits).unwrap();
        let file_names = ["memory.max", "memory.swap.max", "cpu.max", "pids.max"];
        assert_eq!(
            file_names.map(|name| cgroup.read_file(name).unwrap()),
            ["134217728", "0", "50000 100000", "32"]
        );

        V2.set_memory_limit(&cgroup, 12288).unwrap();
        let error = V2.set_memory_limit(&cgroup, 12287).unwrap_err();
        assert_eq!(error.errno(), Some(libc::EBUSY));
        assert_eq!(cgroup.read_number("memory.max").unwrap(), 12288);

        let mut usage = Usage::default();
        cgroups.read_usage(&mut usage).unwrap();
        let cpu_time = Duration::from_micros(1500);
        assert_eq!(
            usage,
            Usage {
                memory_bytes: 12288,
                cpu_time,
                processes: 5,
                oom_kills: 2,
                failed_forks: 4
            }
        );
    }
}
