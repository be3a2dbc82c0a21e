//! Starts jails, and kernels in them: forked from the template where possible, otherwise spawned.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use cellblock_environment::Environment;
use cellblock_jail::{Command, Jailer, Process, ResumeSpec, Stdio, Template};
use cellblock_kernel::connection::{
    KernelConfiguration, KernelConnection, KernelLaunch, MessageRouter,
};
use cellblock_kernel::host::KernelInfo;
use cellblock_model::settings::{PYTHON_KERNEL, Settings};
use cellblock_model::tasks::run_blocking;
use cellblock_model::{IoContext, Result};

use super::environments::plan_resume;
use super::overlay::overrides_base_packages;
use super::process::{build_loader_argv, build_python_argv};
use super::{LiveJail, SharedResources, TemplateSupervisor};
use crate::store::StateDirectory;

static HOST_CPU_COUNT: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub(crate) struct Launcher {
    pub(super) resources: Arc<SharedResources>,
    pub(super) environment: Arc<Environment>,
    pub(super) jailer: Arc<Jailer>,
    pub(super) template: Arc<TemplateSupervisor>,
}

impl Launcher {
    /// The jail gets the environment and the clock that `images` need.
    pub(crate) async fn start_jail(
        &self,
        directory: &StateDirectory,
        settings: &Settings,
        images: Vec<PathBuf>,
    ) -> Result<Arc<LiveJail>> {
        let (store, current) = (self.resources.store.clone(), self.environment.clone());
        let (environment, resume) = match images.is_empty() {
            true => (current, ResumeSpec::default()),
            false => run_blocking(move || plan_resume(&store, &current, &images)).await,
        };
        LiveJail::start(
            &self.resources,
            &self.jailer,
            directory,
            settings,
            environment,
            resume,
        )
        .await
        .map(Arc::new)
    }

    /// Returns a connected and configured kernel that has no variables.
    pub(crate) async fn launch_kernel(
        &self,
        live: &Arc<LiveJail>,
        settings: &Settings,
        args: &[String],
        info: &KernelInfo,
        router: Arc<MessageRouter>,
    ) -> Result<KernelConnection> {
        let config = &self.resources.config;
        config.get_settings_policy().check_kernel(&info.kernel)?;
        router.set_redactor(settings.secrets.redactor());
        let (launch, stdio) = KernelLaunch::prepare(live.clone(), router)?;
        if info.kernel == PYTHON_KERNEL {
            let process = self.start_python(live, settings, stdio).await?;
            let configuration = KernelConfiguration {
                cwd: info.cwd.clone(),
                ..build_kernel_configuration(live, settings, args)
            };
            let kernel = launch.connect_python(Arc::new(process)).await?;
            return kernel.configure_or_kill(&configuration).await;
        }
        let spec = &self.resources.kernel_specs[&info.kernel];
        let mut env = live.build_full_env(settings);
        env.extend(spec.env.clone());
        let command = Command {
            argv: launch.write_connection_file(spec)?,
            env,
            cwd: live
                .jail
                .paths()
                .home
                .join(info.cwd.as_deref().unwrap_or("")),
            stdio,
            terminal: false,
        };
        let process = live.jail.spawn(command).await?;
        launch.connect_external(Arc::new(process), spec).await
    }

    async fn start_python(
        &self,
        live: &LiveJail,
        settings: &Settings,
        stdio: Stdio,
    ) -> Result<Process> {
        let may_fork =
            settings.allows_template_fork() && !overrides_base_packages(live, &live.environment);
        let argv = build_python_argv(live.jail.paths(), "kernel");
        let template = self.template.get_current().filter(|_| may_fork);
        self.fork_or_spawn(live, template, stdio, argv, || {
            live.build_full_env(settings)
        })
        .await
    }

    /// The image replaces all of the process, so the session's settings and packages do not matter.
    pub(crate) async fn start_loader(
        &self,
        live: &LiveJail,
        template: Option<Arc<Template>>,
        stdio: Stdio,
    ) -> Result<Process> {
        self.fork_or_spawn(
            live,
            template,
            stdio,
            build_loader_argv(live.jail.paths()),
            BTreeMap::new,
        )
        .await
    }

    async fn fork_or_spawn(
        &self,
        live: &LiveJail,
        template: Option<Arc<Template>>,
        stdio: Stdio,
        argv: Vec<String>,
        build_env: impl FnOnce() -> BTreeMap<String, String>,
    ) -> Result<Process> {
        if let Some(template) = template.filter(|_| live.jail.uses_current_environment()) {
            // The originals are needed if the fork fails.
            let duplicate = |fd: &OwnedFd| fd.try_clone().context("duplicate a descriptor");
            let duplicates = Stdio {
                stdin: duplicate(&stdio.stdin)?,
                stdout: duplicate(&stdio.stdout)?,
                stderr: duplicate(&stdio.stderr)?,
            };
            match live.jail.fork(&template, duplicates).await {
                Ok(process) => return Ok(process),
                Err(error) => {
                    tracing::warn!(%error, "cannot fork the template; starting a kernel cold")
                }
            }
        }
        let command = Command {
            argv,
            env: build_env(),
            cwd: live.jail.paths().home.clone(),
            stdio,
            terminal: false,
        };
        Ok(live.jail.spawn(command).await?)
    }
}

pub(crate) fn build_kernel_configuration(
    live: &LiveJail,
    settings: &Settings,
    args: &[String],
) -> KernelConfiguration {
    KernelConfiguration {
        env: live.build_session_env(settings),
        args: args.to_vec(),
        cpus: (settings.limits.cpus.ceil() as usize).min(*HOST_CPU_COUNT),
        cwd: None,
    }
}
