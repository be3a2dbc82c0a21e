//! Creates jails and templates. A server has one `Jailer`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;

use crate::backend::{Backend, create_backend};
use crate::cgroup::ServerCgroups;
use crate::config::{
    BaseEnvironment, Command, Enforcement, HostConfig, Isolation, JailSpec, Limits, Paths,
    ResumeSpec, Storage,
};
use crate::error::{Context, Error, Result};
use crate::jail::Jail;
use crate::launcher::{Launcher, create_user_namespace};
use crate::probe::{PROBE_LIMITS, ProbeJail, ProbeOutput};
use crate::storage::{canonicalize_path, create_directory, open_directory};
use crate::task::run_blocking;
use crate::template::Template;

/// Dropping it terminates every jail in the background.
pub struct Jailer {
    isolation: Isolation,
    current_environment: BaseEnvironment,
    scratch_directory: PathBuf,
    backend: Arc<dyn Backend>,
    cgroups: Arc<ServerCgroups>,
    launcher: Launcher,
    /// Each jail and template holds a receiver until it has terminated.
    shutdown: watch::Sender<bool>,
}

impl Jailer {
    /// Prepares the cgroups and runs Python in a probe jail. If that fails, [`Error::hint`] names
    /// the host setting to change.
    ///
    /// Raises this process's soft `RLIMIT_NOFILE` to the hard limit: a jail uses four descriptors.
    pub async fn start(config: HostConfig) -> Result<Self> {
        let jailer = Self::prepare(config).await?;
        if let Err(error) = jailer.check_python().await {
            jailer.shutdown().await;
            return Err(error);
        }
        Ok(jailer)
    }

    async fn prepare(mut config: HostConfig) -> Result<Self> {
        create_directory(&config.scratch_directory)?;
        let sources = config.mounts.iter_mut().map(|mount| &mut mount.source);
        for path in sources.chain([
            &mut config.environment,
            &mut config.runtime,
            &mut config.scratch_directory,
        ]) {
            *path = canonicalize_path(path)?;
        }
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .context("raise RLIMIT_NOFILE")?;

        let backend = create_backend(&config)?;
        let user_namespace = match backend.is_isolated() {
            true => Some(create_user_namespace(config.owner).await?),
            false => None,
        };
        let scratch_directory = config.scratch_directory.clone();
        let cgroups = run_blocking(move || ServerCgroups::prepare(&scratch_directory)).await;
        for error in &cgroups.setup_errors {
            tracing::debug!("{error}");
        }
        let launcher = Launcher::start(user_namespace, cgroups.parent.list_paths()).await;
        Ok(Self {
            isolation: config.isolation,
            current_environment: BaseEnvironment {
                virtualenv: config.environment,
                interpreter: config.interpreter,
            },
            scratch_directory: config.scratch_directory,
            backend,
            launcher: launcher.inspect_err(|_| cgroups.parent.remove())?,
            cgroups: Arc::new(cgroups),
            shutdown: watch::Sender::new(false),
        })
    }

    async fn check_python(&self) -> Result<()> {
        let probe = self.create_probe(Storage::Disk, PROBE_LIMITS).await?;
        let result = probe
            .run_python("")
            .await
            .and_then(ProbeOutput::check_success);
        probe.destroy().await?;
        result.map(drop).map_err(|error| match error.hint() {
            Some(_) => error,
            None => error.with_hint(
                "the jail user must be able to read the environment and its interpreter, and their \
                 shared libraries must be in the system directories or the configured mounts",
            ),
        })
    }

    /// All probes use the same directory, so only one may exist at a time.
    pub(crate) async fn create_probe(&self, storage: Storage, limits: Limits) -> Result<ProbeJail> {
        let directory = self.scratch_directory.join("probe");
        let spec = JailSpec {
            directory: directory.clone(),
            storage,
            limits,
            datasets: Vec::new(),
            hosts: Vec::new(),
        };
        let jail = self.create(spec).await?;
        Ok(ProbeJail { jail, directory })
    }

    pub(crate) fn scratch_directory(&self) -> &Path {
        &self.scratch_directory
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn cgroups(&self) -> &ServerCgroups {
        &self.cgroups
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    pub fn enforcement(&self) -> Enforcement {
        self.backend.enforcement(&self.cgroups.parent)
    }

    /// The paths inside a template, or `None` if the backend does not support templates.
    pub fn template_paths(&self) -> Option<&Paths> {
        self.backend.template_plan().map(|plan| &plan.paths)
    }

    /// Runs `command`, which must call `serve_forks()`. Its control socket is descriptor 3.
    pub async fn start_template(&self, command: Command) -> Result<Template> {
        let plan = self.backend.template_plan().ok_or_else(|| {
            Error::Unsupported(format!("a template with isolation {}", self.isolation))
        })?;
        let shutdown = self.shutdown.subscribe();
        Template::start(
            self.launcher.start_init(&plan.init).await?,
            command,
            shutdown,
        )
        .await
    }

    pub async fn create(&self, spec: JailSpec) -> Result<Jail> {
        self.create_for_resume(spec, ResumeSpec::default()).await
    }

    /// Succeeds even if the backend or the host cannot meet `resume.min_monotonic_time`. See
    /// [`Jail::meets_min_monotonic_time`].
    pub async fn create_for_resume(
        &self,
        mut spec: JailSpec,
        mut resume: ResumeSpec,
    ) -> Result<Jail> {
        if let Some(environment) = &mut resume.environment {
            environment.virtualenv = canonicalize_path(&environment.virtualenv)?;
        }
        resume
            .environment
            .take_if(|environment| *environment == self.current_environment);
        // The working directory of the helpers is `/`, not the server's.
        let sources = spec.datasets.iter_mut().map(|dataset| &mut dataset.source);
        for path in sources.chain([&mut spec.directory]) {
            *path =
                std::path::absolute(&path).context(format_args!("resolve {}", path.display()))?;
        }
        let shutdown = self.shutdown.subscribe();
        let plan = self
            .backend
            .plan_jail(&spec, &resume, &self.cgroups.parent)
            .await?;

        let (cgroups, host_limits) = (Arc::clone(&self.cgroups), plan.host_policy.limits);
        let (init, cgroup_guard) = tokio::join!(
            self.launcher.start_init(&plan.host_init),
            run_blocking(move || cgroups.create_jail_cgroups(&host_limits))
        );
        let (mut init, cgroup_guard) = (init?, cgroup_guard?);
        let storage = match init.storage_tmpfs.take() {
            Some(tmpfs) => tmpfs,
            None => open_directory(&spec.directory.join("storage"))?,
        };
        let backend = Arc::clone(&self.backend);
        Jail::start(
            backend,
            plan,
            &resume,
            init,
            storage,
            cgroup_guard,
            shutdown,
        )
        .await
    }

    /// Terminates every jail and template, and waits until their processes and cgroups are gone.
    /// Their directories are kept.
    pub async fn shutdown(&self) {
        self.shutdown.send_replace(true);
        self.shutdown.closed().await;
        self.launcher.shutdown().await;
    }
}
