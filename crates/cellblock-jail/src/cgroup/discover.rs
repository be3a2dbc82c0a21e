//! Finds the cgroups that this process is in.

use std::path::{Path, PathBuf};

use super::v1::V1;
use super::v2::V2;
use super::{Cgroup, CgroupVersion, Controller};

/// Parses `proc_cgroup` and `mountinfo`, the contents of `/proc/self/cgroup` and
/// `/proc/self/mountinfo`. `read_controllers` reads `cgroup.controllers` in a v2 cgroup directory.
pub(super) fn find_current_cgroups(
    proc_cgroup: &str,
    mountinfo: &str,
    read_controllers: impl Fn(&Path) -> String,
) -> Vec<Cgroup> {
    let parse_line = |line: &str| {
        let (names, cgroup_path) = line.split_once(':')?.1.split_once(':')?;
        let path = mountinfo
            .lines()
            .find_map(|mount| resolve_cgroup_path(mount, names, cgroup_path))?;
        // The line of the v2 hierarchy has an empty controller list.
        let (version, names): (&dyn CgroupVersion, _) = match names {
            "" => (&V2, read_controllers(&path)),
            _ => (&V1, names.to_owned()),
        };
        let mut controllers = Controller::ALL.to_vec();
        controllers.retain(|&controller| {
            names
                .split([',', ' ', '\n'])
                .any(|name| name == version.controller_name(controller))
        });
        (!controllers.is_empty()).then_some(Cgroup {
            path,
            version,
            controllers,
        })
    };
    proc_cgroup.lines().filter_map(parse_line).collect()
}

/// Returns the directory of `cgroup`, if the mountinfo line `mount` is for the hierarchy with the
/// controllers `names` and its root contains `cgroup`.
fn resolve_cgroup_path(mount: &str, names: &str, cgroup: &str) -> Option<PathBuf> {
    let (mount_fields, filesystem) = mount.split_once(" - ")?;
    let mut mount_fields = mount_fields.split(' ').skip(3);
    let (root, mount_point) = (mount_fields.next()?, mount_fields.next()?);
    let mut filesystem = filesystem.split(' ');
    let (filesystem_type, options) = (filesystem.next()?, filesystem.nth(1)?);
    let is_same_hierarchy = match names.split(',').next()? {
        "" => filesystem_type == "cgroup2",
        name => filesystem_type == "cgroup" && options.split(',').any(|option| option == name),
    };
    let relative_path = Path::new(cgroup)
        .strip_prefix(root)
        .ok()
        .filter(|_| is_same_hierarchy)?;
    Some(Path::new(mount_point).join(relative_path))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Mechanism;
    use Controller::{Cpu, CpuAccounting, Memory, Pids};

    fn summarize_cgroups(
        proc_cgroup: &str,
        mountinfo: &str,
        read_controllers: impl Fn(&Path) -> String,
    ) -> Vec<(PathBuf, Mechanism, Vec<Controller>)> {
        find_current_cgroups(proc_cgroup, mountinfo, read_controllers)
            .into_iter()
            .map(|cgroup| (cgroup.path, cgroup.version.mechanism(), cgroup.controllers))
            .collect()
    }

    #[test]
    fn v1_in_a_container_with_comounted_controllers() {
        let proc_cgroup = "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a/b\n3:cpuset:/\n0::/\n";
        let mountinfo = "\
            1 0 0:1 /docker/a /sys/fs/cgroup/cpu,cpuacct rw shared:3 - cgroup cgroup rw,cpu,cpuacct\n\
            2 0 0:2 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            3 0 0:3 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
            4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        assert_eq!(
            summarize_cgroups(proc_cgroup, mountinfo, |_| "hugetlb\n".into()),
            [
                (
                    "/sys/fs/cgroup/cpu,cpuacct".into(),
                    Mechanism::CgroupV1,
                    vec![Cpu, CpuAccounting]
                ),
                (
                    "/sys/fs/cgroup/memory/b".into(),
                    Mechanism::CgroupV1,
                    vec![Memory]
                ),
            ]
        );
    }

    #[test]
    fn v2_with_only_some_controllers_delegated() {
        let mountinfo = "4 0 0:4 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n";
        assert_eq!(
            summarize_cgroups("0::/user.slice/a.scope\n", mountinfo, |_| {
                "cpuset memory pids\n".into()
            }),
            [(
                "/sys/fs/cgroup/user.slice/a.scope".into(),
                Mechanism::CgroupV2,
                vec![Memory, Pids]
            )]
        );
    }
}
