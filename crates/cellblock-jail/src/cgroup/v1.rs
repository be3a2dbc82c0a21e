//! Cgroup v1: one hierarchy for each set of co-mounted controllers.

use std::time::Duration;

use super::{Cgroup, CgroupVersion, Controller};
use crate::config::Mechanism;
use crate::error::Result;

pub(super) struct V1;

impl CgroupVersion for V1 {
    fn mechanism(&self) -> Mechanism {
        Mechanism::CgroupV1
    }

    fn controller_name(&self, controller: Controller) -> &'static str {
        match controller {
            Controller::Memory => "memory",
            Controller::Cpu => "cpu",
            Controller::CpuAccounting => "cpuacct",
            Controller::Pids => "pids",
        }
    }

    /// Moving only the calling thread avoids a host-wide lock that takes milliseconds to acquire.
    fn procs_file_name(&self) -> &'static str {
        "tasks"
    }

    fn prepare_subtree(&self, _parent: &Cgroup, child: &mut Cgroup) -> Result<()> {
        // The file does not exist if the kernel was built without CONFIG_CFS_BANDWIDTH.
        if !child.path.join("cpu.cfs_quota_us").exists() {
            child
                .controllers
                .retain(|&controller| controller != Controller::Cpu);
        }
        Ok(())
    }

    fn set_memory_limit(&self, cgroup: &Cgroup, limit_bytes: u64) -> Result<()> {
        cgroup.write_file("memory.swappiness", 0)?;
        // A new cgroup inherits `oom_kill_disable`, with which a jail would hang at its limit.
        if cgroup.sum_fields("memory.oom_control", &["oom_kill_disable"])? != 0 {
            cgroup.write_file("memory.oom_control", 0)?;
        }
        // The kernel requires memsw.limit_in_bytes >= limit_in_bytes after each write.
        let set_memsw_limit =
            || cgroup.write_optional_file("memory.memsw.limit_in_bytes", limit_bytes);
        if limit_bytes > cgroup.read_number("memory.limit_in_bytes")? {
            set_memsw_limit()?;
        }
        cgroup.write_file("memory.limit_in_bytes", limit_bytes)?;
        set_memsw_limit()
    }

    fn set_cpu_quota(&self, cgroup: &Cgroup, quota_microseconds: u64) -> Result<()> {
        match cgroup.write_file("cpu.cfs_quota_us", quota_microseconds) {
            // The quota exceeds an ancestor's. With -1, the ancestor's quota applies.
            Err(error) if error.errno() == Some(libc::EINVAL) => {
                cgroup.write_file("cpu.cfs_quota_us", -1)
            }
            result => result,
        }
    }

    fn read_memory_bytes(&self, cgroup: &Cgroup) -> Result<u64> {
        cgroup.sum_fields("memory.stat", &["rss", "shmem"])
    }

    fn read_oom_kill_count(&self, cgroup: &Cgroup) -> Result<u64> {
        cgroup.sum_fields("memory.oom_control", &["oom_kill"])
    }

    fn read_cpu_time(&self, cgroup: &Cgroup) -> Result<Duration> {
        cgroup
            .read_number("cpuacct.usage")
            .map(Duration::from_nanos)
    }
}
