//! Creates the namespaces of a jail or of the template. Runs in a fork of the builder, which
//! starts as the server's user with all capabilities in the shared user namespace.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::mount::MountPropagationFlags;
use rustix::process::{DumpableBehavior, WaitOptions, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use serde::{Deserialize, Serialize};

use super::layout::{Entry, HOSTNAME, Node};
use super::rootfs::{self, DetachedMounts};
use crate::clock::unshare_time_namespace;
use crate::config::{Policy, Storage};
use crate::error::{Context, Error, Result};
use crate::init::{self, InitHooks, InitOptions};
use crate::privileges::{USER_ID, change_user, clear_bounding_set, write_id_maps};
use crate::procfs::ProcessTable;
use crate::protocol::report_failure;
use crate::sys::{self, SingleThreaded};

/// The namespaces that both a jail and the template create, in addition to a mount namespace.
const COMMON_NAMESPACES: UnshareFlags = UnshareFlags::NEWNET
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS);

/// For listening on ports below 1024, and for writing `ns_last_pid` of the jail's PID namespace.
const JAIL_INIT_CAPABILITIES: CapabilitySet =
    CapabilitySet::NET_BIND_SERVICE.union(CapabilitySet::CHECKPOINT_RESTORE);

/// A jail with its own user, mount, PID, network, IPC and UTS namespaces. Its init is PID 1.
#[derive(Serialize, Deserialize)]
pub(crate) struct JailSetup {
    /// The host directory that contains `storage` and `snapshots`.
    pub(super) directory: PathBuf,
    pub(super) storage: Storage,
    pub(super) rootfs: Vec<Entry>,
    pub(super) policy: Policy,
    /// If set, the jail's programs also get a time namespace with this offset.
    pub(super) clock_offset_seconds: Option<u64>,
}

/// The template stays in the shared user namespace and in the server's PID namespace, because
/// `setns` can only enter a namespace of these two types if it descends from the caller's.
#[derive(Serialize, Deserialize)]
pub(crate) struct TemplateSetup {
    pub(super) rootfs: Vec<Entry>,
}

impl JailSetup {
    pub(crate) fn run_init(
        &self,
        single_threaded: SingleThreaded,
        server: BorrowedFd<'_>,
    ) -> Result<()> {
        // Open the mount sources before `change_user`: only the server's user may reach them.
        unshare_mounts(single_threaded)?;
        let storage_tmpfs = rootfs::prepare_storage(&self.directory, self.storage)?;
        let mounts = DetachedMounts::open(&self.rootfs)?;

        change_user(USER_ID).context("switch to the jail user")?;
        let jail_only = UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWPID;
        unshare_namespaces(single_threaded, COMMON_NAMESPACES | jail_only)?;
        map_jail_user()
            .context("write the jail's UID and GID maps")
            .map_err(Error::with_namespace_hint)?;

        let run_as_pid_1 = || {
            mounts.pivot_root()?;
            configure_network()?;
            limit_inotify().context("set the inotify limits")?;
            // A failure is not fatal. The server detects it with `Request::HasTimeNamespace`.
            let has_time_namespace = self
                .clock_offset_seconds
                .is_some_and(|seconds| unshare_time_namespace(single_threaded, seconds).is_ok());
            drop_privileges(JAIL_INIT_CAPABILITIES).context("drop privileges")?;
            let options = InitOptions {
                has_time_namespace,
                policy: Some(self.policy),
                tmpfs_paths: self.list_tmpfs_paths(),
                storage_tmpfs,
            };
            init::run(single_threaded, server, &JailHooks, options)
        };
        // CLONE_NEWPID applies to children: the first one is PID 1 of the new namespace.
        single_threaded
            .fork(|| report_failure(server, run_as_pid_1()))
            .map(drop)
            .context("fork the jail's init")
    }

    /// Returns one mount point for each writable tmpfs.
    fn list_tmpfs_paths(&self) -> Vec<PathBuf> {
        let entries = || self.rootfs.iter();
        // With `Storage::Memory`, all `Writable` entries are bind mounts of the same tmpfs.
        let storage_entry = entries()
            .find(|entry| matches!(entry.node, Node::Writable(_)))
            .filter(|_| matches!(self.storage, Storage::Memory { .. }));
        entries()
            .filter(|entry| matches!(entry.node, Node::Tmpfs))
            .chain(storage_entry)
            .map(|entry| entry.path.clone())
            .collect()
    }
}

impl TemplateSetup {
    pub(crate) fn run_init(
        &self,
        single_threaded: SingleThreaded,
        server: BorrowedFd<'_>,
    ) -> Result<()> {
        unshare_mounts(single_threaded)?;
        let mounts = DetachedMounts::open(&self.rootfs)?;
        change_user(USER_ID).context("switch to the jail user")?;
        unshare_namespaces(single_threaded, COMMON_NAMESPACES)?;
        mounts.pivot_root()?;
        configure_network()?;
        drop_privileges(CapabilitySet::NET_BIND_SERVICE).context("drop privileges")?;
        init::run(
            single_threaded,
            server,
            &TemplateHooks,
            InitOptions::default(),
        )
    }
}

struct JailHooks;

impl InitHooks for JailHooks {
    fn can_set_next_pid(&self) -> bool {
        true
    }
}

struct TemplateHooks;

impl InitHooks for TemplateHooks {
    /// Kills only the processes in init's own PID namespace. Forks that have entered a jail stay
    /// alive, and init waits for them: a jail's PID namespace cannot exit until they are reaped.
    fn terminate_processes(&self, table: &ProcessTable) {
        let read_namespace_depth = |pid: u32| {
            let status = table.read_file(&format!("{pid}/status"))?;
            let line = status.lines().find(|line| line.starts_with("NSpid:"))?;
            Some(line.split('\t').count())
        };
        let init_depth = read_namespace_depth(std::process::id());
        for pid in table.list_pids() {
            if read_namespace_depth(pid) == init_depth {
                sys::kill(pid as i32, libc::SIGKILL);
            }
        }
        while !matches!(
            rustix::process::wait(WaitOptions::empty()),
            Err(Errno::CHILD)
        ) {}
    }
}

fn unshare_namespaces(single_threaded: SingleThreaded, flags: UnshareFlags) -> Result<()> {
    single_threaded
        .unshare(flags)
        .context("create namespaces")
        .map_err(Error::with_namespace_hint)
}

/// Enters a new mount namespace that has no mount propagation to or from the host.
fn unshare_mounts(single_threaded: SingleThreaded) -> Result<()> {
    unshare_namespaces(single_threaded, UnshareFlags::NEWNS)?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .context("set mount propagation to private")
    .map_err(Error::with_namespace_hint)
}

fn map_jail_user() -> std::io::Result<()> {
    // `setresuid` clears the dumpable flag, which makes root the owner of `/proc/self/*`.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    fs::write("/proc/self/setgroups", "deny")?;
    write_id_maps(USER_ID)
}

/// Linux charges inotify objects to the host UID, which all jails share, so one jail could
/// exhaust them. These sysctls apply only to the caller's user namespace.
fn limit_inotify() -> std::io::Result<()> {
    fs::write("/proc/sys/user/max_inotify_instances", "8")?;
    fs::write("/proc/sys/user/max_inotify_watches", "4096")
}

fn configure_network() -> Result<()> {
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the hostname")?;
    UnixDatagram::unbound()
        .and_then(|socket| sys::bring_up_loopback(socket.as_fd()))
        .context("bring up the loopback interface")
}

/// Init keeps only `retained`, which its children lose on `execve`. Because jailed processes lack
/// these capabilities, Linux also denies them access to init's memory, descriptors and scheduling
/// parameters.
fn drop_privileges(retained: CapabilitySet) -> rustix::io::Result<()> {
    clear_bounding_set()?;
    let capabilities = CapabilitySets {
        effective: retained,
        permitted: retained,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, capabilities)?;
    thread::set_no_new_privs(true)?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)
}
