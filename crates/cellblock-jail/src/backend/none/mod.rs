//! Jails without isolation: a jail is the descendants of its init, which run as the server's user.
//! Limits still apply. There are no mounts, so programs use host paths.

mod virtualenv;

use std::os::fd::BorrowedFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::WaitOptions;

use super::{Backend, InitPlan, JailPlan, build_host_policy, select_enforcement};
use crate::cgroup::CgroupSet;
use crate::config::{Enforcement, HostConfig, JailSpec, Mechanism, Paths, Policy, ResumeSpec};
use crate::error::{Context, Result};
use crate::init::{self, InitHooks, InitOptions};
use crate::procfs::ProcessTable;
use crate::storage::{self, remove_tree};
use crate::sys::{self, SingleThreaded};
use crate::task::{BoxFuture, run_blocking};

pub(super) struct UnisolatedBackend {
    config: Arc<HostConfig>,
}

impl UnisolatedBackend {
    pub(super) fn new(config: &HostConfig) -> Self {
        Self {
            config: Arc::new(config.clone()),
        }
    }
}

impl Backend for UnisolatedBackend {
    fn is_isolated(&self) -> bool {
        false
    }

    fn plan_jail<'a>(
        &'a self,
        spec: &'a JailSpec,
        resume: &'a ResumeSpec,
        parent_cgroups: &'a CgroupSet,
    ) -> BoxFuture<'a, Result<JailPlan>> {
        let policy = build_host_policy(self, spec.limits, parent_cgroups);
        let config = match &resume.environment {
            Some(environment) => Arc::new(self.config.with_environment(environment)),
            None => Arc::clone(&self.config),
        };
        let spec = spec.clone();
        Box::pin(async move {
            Ok(JailPlan {
                host_init: InitPlan::Unisolated(policy),
                host_policy: policy,
                policy,
                paths: run_blocking(move || prepare_directories(&config, &spec)).await?,
                seccomp_filter: Vec::new(),
            })
        })
    }

    /// Without a user namespace, `RLIMIT_NPROC` would count every process of the server's user.
    fn host_enforcement(&self, parent_cgroups: &CgroupSet) -> Enforcement {
        select_enforcement(parent_cgroups, Mechanism::Polled)
    }
}

fn prepare_directories(config: &HostConfig, spec: &JailSpec) -> Result<Paths> {
    let storage = spec.directory.join("storage");
    storage::prepare_directories(&storage, None)?;
    let paths = Paths {
        home: storage.join("home"),
        tmp: storage.join("tmp"),
        venv: storage.join("venv/upper"),
        run: storage.join("run"),
        snapshots: spec.directory.join("snapshots"),
        runtime: config.runtime.clone(),
        data: spec.directory.join("data"),
    };
    storage::create_directory(&paths.snapshots)?;
    virtualenv::create_layered_virtualenv(&config.environment, &paths.venv)
        .context("create the jail's virtualenv")?;
    remove_tree(&paths.data).context("remove the previous jail's dataset symlinks")?;
    for dataset in &spec.datasets {
        let link = paths
            .data
            .join(dataset.strip_target_prefix(Path::new("/data"))?);
        storage::create_directory(link.parent().unwrap_or(&paths.data))?;
        symlink(&dataset.source, &link)
            .context(format_args!("create the symlink {}", link.display()))?;
    }
    Ok(paths)
}

pub(super) fn run_init(
    single_threaded: SingleThreaded,
    server: BorrowedFd<'_>,
    policy: Policy,
) -> Result<()> {
    init::run(
        single_threaded,
        server,
        &UnisolatedHooks,
        InitOptions::with_policy(policy),
    )
}

struct UnisolatedHooks;

impl InitHooks for UnisolatedHooks {
    fn has_private_dev_shm(&self) -> bool {
        false
    }

    /// Init is a subreaper, so all descendants have exited once `wait` fails with ECHILD.
    fn terminate_processes(&self, table: &ProcessTable) {
        loop {
            for pid in table.list_pids() {
                sys::kill(pid as i32, libc::SIGKILL);
            }
            loop {
                match rustix::process::wait(WaitOptions::NOHANG) {
                    Ok(Some(_)) => {}
                    Ok(None) => break std::thread::sleep(Duration::from_millis(1)),
                    Err(_) => return,
                }
            }
        }
    }
}
