//! Jails on the gVisor guest kernel.
//!
//! `runsc` runs inside a namespace jail, the *outer jail*, and uses that jail's root file system
//! as the sandbox's root. A guest init runs in the sandbox and uses the same protocol as the host
//! init, except that it can receive descriptors but cannot send them.

mod bridge;
mod bundle;
mod init;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Resource;

use self::bundle::Bundle;
pub(super) use self::init::run_init;
use super::namespaces::NamespacePlanner;
use super::{Backend, InitPlan, JailHandles, JailPlan, build_host_policy};
use crate::capture::OutputCapture;
use crate::cgroup::CgroupSet;
use crate::channel::Channel;
use crate::config::{
    Command, Enforcement, HostConfig, JailSpec, Limits, Mechanism, Policy, ResumeSpec, Stdio, Usage,
};
use crate::confinement::Confinement;
use crate::error::{Context, Error, Result};
use crate::procfs::ProcessTable;
use crate::protocol::{HelperRole, Request, receive_ready};
use crate::socket::Socket;
use crate::task::BoxFuture;

/// Headroom for gVisor itself, and for memory allocated between two polls of the guest init.
const MEMORY_OVERHEAD_BYTES: u64 = 256 << 20;

pub(super) struct GvisorBackend {
    outer_jails: NamespacePlanner,
    bundle: Bundle,
}

impl GvisorBackend {
    pub(super) fn new(config: &HostConfig) -> Result<Self> {
        Ok(Self {
            outer_jails: NamespacePlanner::new(config)?,
            bundle: Bundle::prepare(&config.scratch_directory)?,
        })
    }
}

impl Backend for GvisorBackend {
    fn plan_jail<'a>(
        &'a self,
        spec: &'a JailSpec,
        resume: &'a ResumeSpec,
        parent_cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<JailPlan>> {
        Box::pin(async move {
            let host_policy = build_host_policy(self, spec.limits, parent_cgroups);
            // No file in the outer `/proc` is masked, because `runsc` could then not mount a procfs
            // of its own. The sandbox sees neither of them.
            let entries = self.bundle.list_entries(spec, self.outer_jails.paths());
            // A time namespace of the outer jail would not affect the guest's clocks.
            let resume = ResumeSpec {
                min_monotonic_time: Duration::ZERO,
                ..resume.clone()
            };
            Ok(JailPlan {
                policy: Policy {
                    limits: spec.limits,
                    enforcement: self.enforcement(parent_cgroups),
                    needs_polling: true,
                },
                ..self
                    .outer_jails
                    .plan_jail(spec, &resume, host_policy, entries)?
            })
        })
    }

    /// The guest init enforces memory and processes: a cgroup could only kill the whole sandbox.
    fn enforcement(&self, parent_cgroups: &CgroupSet) -> Enforcement {
        Enforcement {
            memory: Mechanism::Polled,
            processes: Mechanism::Rlimit,
            ..self.host_enforcement(parent_cgroups)
        }
    }

    /// These are a fallback for the guest's limits. Reaching one terminates the jail.
    fn compute_host_limits(&self, limits: Limits) -> Limits {
        Limits {
            memory_bytes: limits.memory_bytes.saturating_add(MEMORY_OVERHEAD_BYTES),
            cpus: limits.cpus,
            // gVisor uses several host threads per guest thread, and dozens during concurrent
            // forks.
            processes: limits.processes.saturating_mul(8).saturating_add(2048),
            // gVisor backs all guest memory with one file, to which RLIMIT_FSIZE would apply.
            file_bytes: u64::MAX,
        }
    }

    fn start_guest_init<'a>(
        &'a self,
        plan: &'a JailPlan,
        host_init: &'a Arc<Channel>,
        cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<Option<Arc<Channel>>>> {
        Box::pin(async move { start_sandbox(plan, host_init, cgroups).await.map(Some) })
    }

    /// The guest's `CLOCK_MONOTONIC` starts at zero with each sandbox.
    fn meets_min_monotonic_time<'a>(
        &'a self,
        _jail: &'a JailHandles,
        minimum: Duration,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move { minimum.is_zero() })
    }

    fn check_command(&self, command: &Command) -> Result<()> {
        if command.terminal {
            return Err(Error::Unsupported("a terminal under gVisor".into()));
        }
        Ok(())
    }

    fn build_confinement(&self, policy: &Policy, seccomp_filter: Vec<u64>) -> Confinement {
        Confinement::new(init::build_guest_rlimits(policy), seccomp_filter)
    }

    /// Guest processes are part of `runsc`, which has already joined the cgroups.
    fn open_procs_files(&self, _jail: &JailHandles) -> Result<Vec<OwnedFd>> {
        Ok(Vec::new())
    }

    fn process_table<'a>(&self, _jail: &'a JailHandles) -> Option<&'a ProcessTable> {
        None
    }

    fn compute_usage(&self, jail: &JailHandles, host_usage: Usage) -> Usage {
        let guest_usage = jail.init.polled_usage();
        Usage {
            cpu_time: host_usage.cpu_time,
            oom_kills: host_usage.oom_kills + guest_usage.oom_kills,
            ..guest_usage
        }
    }

    fn send_host_limits<'a>(
        &'a self,
        jail: &'a JailHandles,
        host_limits: Limits,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            jail.host_init
                .call(Request::SetLimits(host_limits))
                .await
                .map(drop)
        })
    }

    fn expose_listener<'a>(
        &'a self,
        jail: &'a JailHandles,
        address: SocketAddr,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(bridge::start_bridge(&jail.init, &jail.host_init, address))
    }
}

/// Starts `runsc` in the outer jail, and returns the channel to the guest init.
async fn start_sandbox(
    plan: &JailPlan,
    host_init: &Arc<Channel>,
    cgroups: &CgroupSet,
) -> Result<Arc<Channel>> {
    let (socket, stdin) = Socket::pair()?;
    socket
        .send(&HelperRole::GuestInit(InitPlan::Gvisor(plan.policy)), &[])
        .await
        .context("send the plan to the guest init")?;
    let (stdio, runsc_output) = OutputCapture::open()?;
    let command = Command {
        argv: bundle::build_runsc_argv(),
        env: Default::default(),
        cwd: "/".into(),
        stdio: Stdio { stdin, ..stdio },
        terminal: false,
    };
    // `runsc` loads its own seccomp filter, and holds a descriptor for every open guest file.
    let confinement =
        Confinement::for_host(&plan.host_policy, Vec::new()).without_rlimit(Resource::Nofile);
    host_init
        .spawn(command, None, confinement, &cgroups.open_procs_files()?)
        .await?;
    if let Err(error) = receive_ready(&socket, "start gVisor").await {
        host_init.close();
        let output = runsc_output.read_text().await;
        let error = if output.is_empty() {
            error
        } else {
            Error::failed("start gVisor", output)
        };
        return Err(error.with_hint(
            "gVisor needs nested user namespaces, and `kernel.yama.ptrace_scope` below 2",
        ));
    }
    Ok(Channel::new(socket))
}
