//! The server's subtree of each hierarchy, which contains one cgroup for each jail.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::discover::find_current_cgroups;
use super::v2::SERVER_LEAF;
use super::{Cgroup, CgroupSet};
use crate::config::Limits;
use crate::error::{Context, Error, Result};
use crate::sys;

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct ServerCgroups {
    /// The parent of every jail's cgroups.
    pub parent: CgroupSet,
    /// One error for each hierarchy that is mounted but unusable.
    pub setup_errors: Vec<Error>,
    next_jail_id: AtomicU64,
}

impl ServerCgroups {
    /// Creates a subtree in every writable hierarchy. Removes the subtrees left by previous
    /// servers that had the same `scratch_directory`.
    pub(crate) fn prepare(scratch_directory: &Path) -> Self {
        let read_file = |path: &Path| fs::read_to_string(path).unwrap_or_default();
        let current_cgroups = find_current_cgroups(
            &read_file(Path::new("/proc/self/cgroup")),
            &read_file(Path::new("/proc/self/mountinfo")),
            |cgroup| read_file(&cgroup.join("cgroup.controllers")),
        );
        let prefix = format!("cellblock-{:016x}", hash_path(scratch_directory));
        let (mut subtrees, mut setup_errors) = (Vec::new(), Vec::new());
        for cgroup in current_cgroups {
            match create_subtree(cgroup, &prefix) {
                Ok(subtree) => subtrees.push(subtree),
                Err(error) => setup_errors.push(error),
            }
        }
        Self {
            parent: CgroupSet(subtrees),
            setup_errors,
            next_jail_id: AtomicU64::new(1),
        }
    }

    pub(crate) fn create_jail_cgroups(&self, limits: &Limits) -> Result<CgroupGuard> {
        let name = format!("jail-{}", self.next_jail_id.fetch_add(1, Ordering::Relaxed));
        let children = self.parent.0.iter().map(|parent| parent.join(&name));
        let guard = CgroupGuard(CgroupSet(children.collect()));
        guard.cgroups().0.iter().try_for_each(Cgroup::create)?;
        guard.cgroups().set_limits(limits)?;
        Ok(guard)
    }
}

/// Removes a jail's cgroups when dropped.
pub(crate) struct CgroupGuard(CgroupSet);

impl CgroupGuard {
    pub(crate) fn cgroups(&self) -> &CgroupSet {
        &self.0
    }
}

impl Drop for CgroupGuard {
    fn drop(&mut self) {
        self.0.remove();
    }
}

/// The builder of a previous server may be removing the same subtrees concurrently.
fn remove_stale_subtrees(parent: &Path, prefix: &str) -> io::Result<()> {
    fs::read_dir(parent)?
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .try_for_each(|entry| remove_cgroup_tree(&entry.path()))
}

fn create_subtree(mut parent: Cgroup, prefix: &str) -> Result<Cgroup> {
    // An earlier `Jailer` in this process may already have moved it to the leaf.
    if parent.path.ends_with(SERVER_LEAF) {
        parent.path.pop();
    }
    remove_stale_subtrees(&parent.path, prefix).context(format_args!(
        "remove stale cgroups in {}",
        parent.path.display()
    ))?;
    // The PID makes the name unique, so the builder of a killed server cannot remove this subtree.
    let mut subtree = parent.join(&format!("{prefix}-{}", std::process::id()));
    subtree.create()?;
    parent
        .version
        .prepare_subtree(&parent, &mut subtree)
        .inspect_err(|_| drop(fs::remove_dir(&subtree.path)))?;
    Ok(subtree)
}

/// Kills the processes in `cgroup` and its descendants, and removes them. Ignores ENOENT.
pub(crate) fn remove_cgroup_tree(cgroup: &Path) -> io::Result<()> {
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    loop {
        match fs::remove_dir(cgroup) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => return result,
        }
        // Read errors are ignored: if the cgroup was removed concurrently, the next `rmdir` returns
        // ENOENT.
        let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
        for child in entries.filter(|child| child.path().is_dir()) {
            remove_cgroup_tree(&child.path())?;
        }
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
        // A process outside this PID namespace is listed as PID 0.
        for pid in members
            .lines()
            .filter_map(|pid| pid.parse().ok())
            .filter(|&pid| pid > 0)
        {
            sys::kill(pid, libc::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// FNV-1a. Later releases must compute the same value, which `DefaultHasher` does not guarantee.
fn hash_path(path: &Path) -> u64 {
    let hash_byte = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    path.as_os_str()
        .as_encoded_bytes()
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, hash_byte)
}
