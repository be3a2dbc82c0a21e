//! The restrictions that a process applies to itself when it enters a jail.
//!
//! They are serialized, so that init's children (this module) and the template's forks
//! (`forking.py`) apply the same ones. `forking.py` depends on the field names.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::config::{Mechanism, Policy};
use crate::error::{Context, Result};
use crate::sys;

const MAX_OPEN_FILES: u64 = 4096;
const MAX_PENDING_SIGNALS: u64 = 1024;
/// Makes the host's OOM killer select jailed processes before the server.
const OOM_SCORE_ADJUSTMENT: i32 = 500;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Confinement {
    rlimits: Vec<ResourceLimit>,
    oom_score_adjustment: Option<i32>,
    seccomp: Vec<u64>,
}

/// `None` is unlimited.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ResourceLimit {
    resource: u32,
    soft: Option<u64>,
    hard: Option<u64>,
}

impl Confinement {
    /// For a process on the host kernel.
    pub(crate) fn for_host(policy: &Policy, seccomp: Vec<u64>) -> Self {
        let mut rlimits = build_host_rlimits(policy);
        // Linux charges these two resources to the host UID, which all jails share.
        rlimits.push(ResourceLimit::fixed(Resource::Msgqueue, 0));
        rlimits.push(ResourceLimit::fixed(
            Resource::Sigpending,
            MAX_PENDING_SIGNALS,
        ));
        Self::new(rlimits, seccomp)
    }

    /// Adds the restrictions that are common to all backends to `rlimits`.
    pub(crate) fn new(mut rlimits: Vec<ResourceLimit>, seccomp: Vec<u64>) -> Self {
        rlimits.push(ResourceLimit::fixed(Resource::Core, 0));
        rlimits.push(ResourceLimit::fixed(Resource::Nofile, MAX_OPEN_FILES));
        Self {
            rlimits,
            oom_score_adjustment: Some(OOM_SCORE_ADJUSTMENT),
            seccomp,
        }
    }

    pub(crate) fn without_rlimit(mut self, resource: Resource) -> Self {
        self.rlimits
            .retain(|limit| limit.resource != resource as u32);
        self
    }

    /// Runs in a child of init, just before `execve`.
    pub(crate) fn apply(&self) -> Result<()> {
        if let Some(adjustment) = self.oom_score_adjustment {
            fs::write("/proc/self/oom_score_adj", adjustment.to_string())
                .context("write oom_score_adj")?;
        }
        for limit in &self.rlimits {
            let (resource, value) = limit.to_rustix();
            setrlimit(resource, value)
                .context(format_args!("set the rlimit {resource:?} to {value:?}"))?;
        }
        if !self.seccomp.is_empty() {
            sys::load_seccomp_filter(&self.seccomp)
                .context("load the seccomp filter")
                .map_err(|error| {
                    error.with_hint("use a kernel built with CONFIG_SECCOMP_FILTER")
                })?;
        }
        Ok(())
    }
}

/// On the host kernel, init has the same UID as the programs and counts against `RLIMIT_NPROC`.
pub(crate) fn build_host_rlimits(policy: &Policy) -> Vec<ResourceLimit> {
    build_adjustable_rlimits(policy, 1)
}

/// The rlimits that derive from `policy.limits`. They are soft limits, because raising a hard limit
/// requires `CAP_SYS_RESOURCE` on the host. The seccomp filter denies programs changing them.
pub(crate) fn build_adjustable_rlimits(
    policy: &Policy,
    init_process_count: u64,
) -> Vec<ResourceLimit> {
    let mut rlimits = vec![ResourceLimit::soft(
        Resource::Fsize,
        policy.limits.file_bytes,
    )];
    if policy.enforcement.processes == Mechanism::Rlimit {
        // Linux counts a UID's processes separately in each user namespace.
        let process_count = u64::from(policy.limits.processes) + init_process_count;
        rlimits.push(ResourceLimit::soft(Resource::Nproc, process_count));
    }
    rlimits
}

impl ResourceLimit {
    const RESOURCES: [Resource; 6] = [
        Resource::Sigpending,
        Resource::Fsize,
        Resource::Nproc,
        Resource::Core,
        Resource::Nofile,
        Resource::Msgqueue,
    ];

    fn soft(resource: Resource, value: u64) -> Self {
        let hard = getrlimit(resource).maximum;
        // Linux compares a file offset with RLIMIT_FSIZE as a signed integer.
        let soft = Some(value.min(hard.unwrap_or(i64::MAX as u64)));
        Self {
            resource: resource as u32,
            soft,
            hard,
        }
    }

    fn fixed(resource: Resource, value: u64) -> Self {
        let limit = Self::soft(resource, value);
        Self {
            hard: limit.soft,
            ..limit
        }
    }

    pub(crate) fn without_hard_limit(self) -> Self {
        Self { hard: None, ..self }
    }

    pub(crate) fn to_rustix(self) -> (Resource, Rlimit) {
        let resource = Self::RESOURCES
            .into_iter()
            .find(|&candidate| candidate as u32 == self.resource);
        let value = Rlimit {
            current: self.soft,
            maximum: self.hard,
        };
        (
            resource.expect("every ResourceLimit is for one of RESOURCES"),
            value,
        )
    }
}
