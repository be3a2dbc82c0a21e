//! A Python environment, with the template and the pool of sessions that are built from it.
//!
//! A [`Runtime`] is a value with no global state. Each session holds the one that it runs on.

mod base_image;
mod environments;
mod kernel_jail;
mod launcher;
mod live_jail;
mod network;
mod overlay;
mod pool;
mod process;
mod resources;
mod staging;
mod template;

use std::collections::BTreeMap;
use std::sync::Arc;

use cellblock_environment::Environment;
use cellblock_jail::Jailer;
use cellblock_kernel::connection::KernelSpec;
use cellblock_kernel::host::WriteLimiter;
use cellblock_model::Result;
use cellblock_model::settings::Settings;

use self::base_image::BaseImage;
pub(crate) use self::launcher::{Launcher, build_kernel_configuration};
pub(crate) use self::live_jail::LiveJail;
use self::pool::Pool;
pub(crate) use self::process::open_output_pipe;
pub(crate) use self::resources::SharedResources;
use self::staging::StagedTemplates;
use self::template::TemplateSupervisor;
use crate::config::EnvironmentConfig;

pub(crate) struct Runtime {
    pub(crate) environment: Arc<Environment>,
    /// Its jails mount `environment`.
    pub(crate) jailer: Arc<Jailer>,
    template: Arc<TemplateSupervisor>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) base_image: Arc<BaseImage>,
    pub(crate) staged_templates: StagedTemplates,
}

impl Runtime {
    /// Builds the environment if necessary, and starts the template and one session, which proves
    /// that sessions can start. The pool's sessions have `pool_settings`.
    pub(crate) async fn start(
        resources: Arc<SharedResources>,
        environment_config: &EnvironmentConfig,
        pool_settings: Settings,
    ) -> Result<Self> {
        let config = resources.config.clone();
        let environment = Arc::new(config.prepare_environment_from(environment_config).await?);
        let scratch = resources.store.get_scratch_path();
        let jailer =
            Arc::new(Jailer::start(config.build_jail_config(&environment, &scratch)).await?);
        let template = Arc::new(TemplateSupervisor::new(
            jailer.clone(),
            environment_config.preload.clone(),
        ));
        let launcher = Arc::new(Launcher {
            resources,
            environment: environment.clone(),
            jailer: jailer.clone(),
            template: template.clone(),
        });
        let base_image = Arc::new(BaseImage::new(launcher.clone(), pool_settings.clone()));
        environments::spawn_pin_cleanup(
            launcher.resources.store.clone(),
            environment.fingerprint.clone(),
        );
        let pool = Arc::new(Pool::new(launcher.clone(), pool_settings, config.pool));
        let runtime = Self {
            staged_templates: StagedTemplates::new(
                launcher.resources.store.clone(),
                template.clone(),
                base_image.clone(),
            ),
            environment,
            jailer,
            template,
            launcher,
            pool,
            base_image,
        };
        // A server for a single session, such as `cellblock run`, uses the first one even with no pool.
        let keeps_first_session = config.pool > 0 || config.capacity.sessions <= 1;
        let starting = async {
            runtime.template.start().await?;
            runtime.pool.start(keeps_first_session).await
        };
        if let Err(error) = starting.await {
            runtime.shut_down().await;
            return Err(error);
        }
        Ok(runtime)
    }

    pub(crate) fn get_kernel_specs(&self) -> &BTreeMap<String, KernelSpec> {
        &self.launcher.resources.kernel_specs
    }

    pub(crate) fn get_write_limiter(&self) -> Arc<WriteLimiter> {
        self.launcher.resources.write_limiter.clone()
    }

    /// Destroys the pool, the template and any jail that is left.
    pub(crate) async fn shut_down(&self) {
        self.pool.shut_down().await;
        self.base_image.remove().await;
        self.template.shut_down().await;
        self.jailer.shutdown().await;
    }
}
