//! Jails on the host kernel, isolated by six namespaces, a private root file system and seccomp.

mod layout;
mod rootfs;
mod setup;

use std::time::Duration;

use rustix::process::geteuid;

use self::layout::Layout;
pub(super) use self::layout::{Entry, HOSTNAME, Node};
pub(crate) use self::setup::{JailSetup, TemplateSetup};
use super::{Backend, InitPlan, JailHandles, JailPlan, TemplatePlan, build_host_policy};
use crate::cgroup::CgroupSet;
use crate::clock;
use crate::config::{HostConfig, JailSpec, Owner, Paths, Policy, ResumeSpec, Storage};
use crate::error::{Error, Result};
use crate::protocol::Request;
use crate::seccomp;
use crate::task::BoxFuture;

pub(super) struct NamespacesBackend {
    planner: NamespacePlanner,
    template: TemplatePlan,
}

impl NamespacesBackend {
    pub(super) fn new(config: &HostConfig) -> Result<Self> {
        let planner = NamespacePlanner::new(config)?;
        let rootfs = planner.layout.list_template_entries();
        let template = TemplatePlan {
            init: InitPlan::Template(TemplateSetup { rootfs }),
            paths: planner.paths().clone(),
        };
        Ok(Self { planner, template })
    }
}

impl Backend for NamespacesBackend {
    fn plan_jail<'a>(
        &'a self,
        spec: &'a JailSpec,
        resume: &'a ResumeSpec,
        parent_cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<JailPlan>> {
        let policy = build_host_policy(self, spec.limits, parent_cgroups);
        Box::pin(async move {
            self.planner
                .plan_jail(spec, resume, policy, layout::list_proc_masks())
        })
    }

    fn template_plan(&self) -> Option<&TemplatePlan> {
        Some(&self.template)
    }

    fn meets_min_monotonic_time<'a>(
        &'a self,
        jail: &'a JailHandles,
        minimum: Duration,
    ) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            clock::compute_offset_seconds(minimum).is_none()
                || matches!(jail.init.call(Request::HasTimeNamespace).await, Ok((1, _)))
        })
    }
}

/// Plans namespace jails, for this backend and for backends that run a guest kernel inside one.
pub(super) struct NamespacePlanner {
    config: HostConfig,
    /// For the environment of `config`.
    layout: Layout,
}

impl NamespacePlanner {
    pub(super) fn new(config: &HostConfig) -> Result<Self> {
        check_owner(config.owner)?;
        Ok(Self {
            config: config.clone(),
            layout: Layout::new(config)?,
        })
    }

    pub(super) fn paths(&self) -> &Paths {
        &self.layout.paths
    }

    /// `extra_entries` are added to the root file system after the standard entries.
    pub(super) fn plan_jail(
        &self,
        spec: &JailSpec,
        resume: &ResumeSpec,
        policy: Policy,
        extra_entries: impl IntoIterator<Item = Entry>,
    ) -> Result<JailPlan> {
        let layout = match &resume.environment {
            Some(environment) => &Layout::new(&self.config.with_environment(environment))?,
            None => &self.layout,
        };
        let mut rootfs = layout.list_jail_entries(spec)?;
        rootfs.extend(extra_entries);
        let allow_detached_memory =
            policy.enforcement.memory.is_cgroup() && spec.storage == Storage::Disk;
        Ok(JailPlan {
            host_init: InitPlan::Namespaces(JailSetup {
                directory: spec.directory.clone(),
                storage: spec.storage,
                rootfs,
                policy,
                clock_offset_seconds: clock::compute_offset_seconds(resume.min_monotonic_time),
            }),
            host_policy: policy,
            policy,
            paths: self.paths().clone(),
            seccomp_filter: seccomp::compile_filter(allow_detached_memory),
        })
    }
}

fn check_owner(owner: Option<Owner>) -> Result<()> {
    let server_uid = geteuid();
    let cause = match (server_uid.is_root(), owner) {
        (true, None) => "the server runs as root, so jails need a separate non-root user".into(),
        (true, Some(Owner { uid, gid })) if uid == 0 || gid == 0 => {
            format!("jails never run as root: expected a non-zero UID and GID, got {uid}:{gid}")
        }
        (false, Some(Owner { uid, .. })) => format!(
            "only root can run jails as UID {uid}, but the server runs as UID {}",
            server_uid.as_raw()
        ),
        _ => return Ok(()),
    };
    Err(Error::failed("select the jail user", cause))
}
