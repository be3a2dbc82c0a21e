//! The isolation backends, one for each value of [`Isolation`].
//!
//! A backend has two parts. [`Backend`] runs in the server and plans each jail. The plan is sent
//! to a helper process, where [`InitPlan::run`] builds the jail and runs its init with the
//! backend's `InitHooks`. No code outside this module depends on which backend is in use.

mod gvisor;
mod namespaces;
mod none;

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupSet, Controller};
use crate::channel::Channel;
use crate::clock;
use crate::config::{
    Command, Enforcement, HostConfig, Isolation, JailSpec, Limits, Mechanism, Paths, Policy,
    ResumeSpec, Usage,
};
use crate::confinement::Confinement;
use crate::error::Result;
use crate::procfs::ProcessTable;
use crate::sys::SingleThreaded;
use crate::task::BoxFuture;

/// Validates `config` for the backend that it selects. Its paths must be canonical.
pub(crate) fn create_backend(config: &HostConfig) -> Result<Arc<dyn Backend>> {
    Ok(match config.isolation {
        Isolation::Namespaces => Arc::new(namespaces::NamespacesBackend::new(config)?),
        Isolation::Gvisor => Arc::new(gvisor::GvisorBackend::new(config)?),
        Isolation::None => Arc::new(none::UnisolatedBackend::new(config)),
    })
}

/// The message from which a helper process builds one init.
#[derive(Serialize, Deserialize)]
pub(crate) enum InitPlan {
    Namespaces(namespaces::JailSetup),
    Template(namespaces::TemplateSetup),
    Gvisor(Policy),
    Unisolated(Policy),
}

impl InitPlan {
    /// Runs in a helper process, which exits when this returns. `server` is init's socket.
    pub(crate) fn run(
        &self,
        single_threaded: SingleThreaded,
        server: BorrowedFd<'_>,
    ) -> Result<()> {
        match self {
            Self::Namespaces(setup) => setup.run_init(single_threaded, server),
            Self::Template(setup) => setup.run_init(single_threaded, server),
            Self::Gvisor(policy) => gvisor::run_init(single_threaded, server, *policy),
            Self::Unisolated(policy) => none::run_init(single_threaded, server, *policy),
        }
    }
}

/// The server side of an isolation mechanism.
///
/// Every jail has a *host init*, which the builder forks. The default methods are for a backend
/// whose programs are children of that init. A backend with a guest kernel overrides them, and
/// starts a *guest init* that runs the programs.
pub(crate) trait Backend: Send + Sync {
    /// Whether jails are isolated from the host. If so, the builder runs in a user namespace and
    /// `diagnose` probes the file system, network and seccomp boundaries.
    fn is_isolated(&self) -> bool {
        true
    }

    /// Plans one jail, whose cgroups will be children of `parent_cgroups`.
    fn plan_jail<'a>(
        &'a self,
        spec: &'a JailSpec,
        resume: &'a ResumeSpec,
        parent_cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<JailPlan>>;

    /// `None` if a template cannot fork into this backend's jails.
    fn template_plan(&self) -> Option<&TemplatePlan> {
        None
    }

    /// The mechanisms that limit the host init's descendants.
    fn host_enforcement(&self, parent_cgroups: &CgroupSet) -> Enforcement {
        select_enforcement(parent_cgroups, Mechanism::Rlimit)
    }

    /// The mechanisms that limit the jail's programs.
    fn enforcement(&self, parent_cgroups: &CgroupSet) -> Enforcement {
        self.host_enforcement(parent_cgroups)
    }

    /// The limits of the host init's descendants in a jail with `limits`.
    fn compute_host_limits(&self, limits: Limits) -> Limits {
        limits
    }

    /// Starts the guest init, if the backend has one, and returns the channel to it.
    fn start_guest_init<'a>(
        &'a self,
        _plan: &'a JailPlan,
        _host_init: &'a Arc<Channel>,
        _cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<Option<Arc<Channel>>>> {
        Box::pin(async { Ok(None) })
    }

    /// Whether the programs' `CLOCK_MONOTONIC` is at least `minimum`, which the jail was planned with.
    fn meets_min_monotonic_time<'a>(
        &'a self,
        _jail: &'a JailHandles,
        minimum: Duration,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move { clock::compute_offset_seconds(minimum).is_none() })
    }

    /// Returns `Error::Unsupported` if the backend cannot run `command`.
    fn check_command(&self, _command: &Command) -> Result<()> {
        Ok(())
    }

    /// The restrictions that a new program applies to itself.
    fn build_confinement(&self, policy: &Policy, seccomp_filter: Vec<u64>) -> Confinement {
        Confinement::for_host(policy, seccomp_filter)
    }

    /// The cgroup files through which a new program joins the jail's cgroups.
    fn open_procs_files(&self, jail: &JailHandles) -> Result<Vec<OwnedFd>> {
        jail.cgroups.open_procs_files()
    }

    /// The jail's programs in the host's `/proc`, or `None` if they are not visible there.
    fn process_table<'a>(&self, jail: &'a JailHandles) -> Option<&'a ProcessTable> {
        Some(&jail.host_processes)
    }

    /// The usage to report, given `host_usage` from the host init and the cgroups.
    fn compute_usage(&self, _jail: &JailHandles, host_usage: Usage) -> Usage {
        host_usage
    }

    /// Passes the result of [`Self::compute_host_limits`] to the host init, unless that init
    /// also runs the programs and therefore receives the jail's own limits.
    fn send_host_limits<'a>(
        &'a self,
        _jail: &'a JailHandles,
        _host_limits: Limits,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// Makes a listener in the host init's network namespace reachable from the jail's programs.
    fn expose_listener<'a>(
        &'a self,
        _jail: &'a JailHandles,
        _address: SocketAddr,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

pub(crate) struct JailPlan {
    pub host_init: InitPlan,
    /// The policy of the host init, whose limits also apply to the jail's cgroups.
    pub host_policy: Policy,
    /// The policy of the init that runs the programs.
    pub policy: Policy,
    pub paths: Paths,
    /// Empty for no filter.
    pub seccomp_filter: Vec<u64>,
}

pub(crate) struct TemplatePlan {
    pub init: InitPlan,
    pub paths: Paths,
}

/// The server's handles to one running jail.
pub(crate) struct JailHandles {
    /// The init that runs the programs: the guest init if there is one, otherwise the host init.
    pub init: Arc<Channel>,
    pub host_init: Arc<Channel>,
    /// The host init's descendants.
    pub host_processes: ProcessTable,
    pub cgroups: CgroupSet,
}

/// Uses a cgroup for each limit whose controller is available, and otherwise its fallback.
fn select_enforcement(cgroups: &CgroupSet, process_fallback: Mechanism) -> Enforcement {
    Enforcement {
        memory: cgroups
            .mechanism(Controller::Memory)
            .unwrap_or(Mechanism::Polled),
        cpu: cgroups
            .mechanism(Controller::Cpu)
            .unwrap_or(Mechanism::None),
        processes: cgroups
            .mechanism(Controller::Pids)
            .unwrap_or(process_fallback),
    }
}

fn build_host_policy(backend: &impl Backend, limits: Limits, cgroups: &CgroupSet) -> Policy {
    Policy {
        limits: backend.compute_host_limits(limits),
        enforcement: backend.host_enforcement(cgroups),
        needs_polling: !cgroups.measures_all_usage(),
    }
}
