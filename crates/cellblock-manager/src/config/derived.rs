//! Validates the configuration, and derives from it the inputs of the crates below.

use std::path::Path;

use cellblock_environment::Environment;
use cellblock_jail::{HostConfig, Mount, Owner};
use cellblock_model::settings::SettingsPolicy;
use cellblock_model::{ErrorKind, Result};

use super::{Config, EnvironmentConfig};

impl Config {
    pub(crate) fn get_settings_policy(&self) -> SettingsPolicy<'_> {
        SettingsPolicy {
            ceilings: &self.ceilings,
            kernels: &self.kernels,
            datasets: &self.datasets,
            allow_hosts: &self.network.allow_hosts,
            requires_precheck: self.defaults.precheck == Some(true),
        }
    }

    /// The uid and gid that own a jail's files. `None` unless the server runs as root.
    pub(crate) fn get_file_owner(&self) -> Option<(u32, u32)> {
        rustix::process::geteuid()
            .is_root()
            .then_some((self.jail_user, self.jail_user))
    }

    /// Builds the default environment, unless it is cached.
    pub async fn prepare_environment(&self) -> Result<Environment> {
        self.prepare_environment_from(&self.environment).await
    }

    pub(crate) async fn prepare_environment_from(
        &self,
        environment: &EnvironmentConfig,
    ) -> Result<Environment> {
        let options = cellblock_environment::Options {
            cache_dir: environment.cache_dir.clone(),
            python: environment.python.clone(),
            packages: environment.packages.clone(),
            indexes: self.packages.indexes.clone(),
            owner: self.get_file_owner(),
        };
        cellblock_environment::prepare(options)
            .await
            .map_err(|error| ErrorKind::Internal.with_message(error))
    }

    pub fn build_jail_config(
        &self,
        environment: &Environment,
        scratch_directory: &Path,
    ) -> HostConfig {
        let shared_paths = self.mounts.iter().chain(self.kernels.values());
        HostConfig {
            isolation: self.isolation,
            owner: self.get_file_owner().map(|(uid, gid)| Owner { uid, gid }),
            environment: environment.virtualenv.clone(),
            interpreter: environment.interpreter.clone(),
            runtime: environment.runtime.clone(),
            mounts: shared_paths
                .map(|path| Mount {
                    source: path.clone(),
                    target: path.clone(),
                })
                .collect(),
            scratch_directory: scratch_directory.to_owned(),
        }
    }

    /// Validates the host user and the host paths that jails are given.
    pub(crate) fn check_host_access(&self) -> Result<()> {
        let fail = |message: String| Err(ErrorKind::Invalid.with_message(message));
        if self.jail_user == 0 {
            return fail("jail_user cannot be root".into());
        }
        for name in self.datasets.keys() {
            if Path::new(name).file_name() != Some(name.as_ref()) {
                return fail(format!("datasets: {name:?} is not a valid directory name"));
            }
        }
        let paths = (self.mounts.iter().map(|path| ("mounts", path)))
            .chain(self.datasets.values().map(|path| ("datasets", path)))
            .chain(self.kernels.values().map(|path| ("kernels", path)));
        for (config_key, path) in paths {
            if !path.is_absolute() || !path.exists() {
                return fail(format!(
                    "{config_key}: {} must be an existing absolute path",
                    path.display()
                ));
            }
        }
        Ok(())
    }
}
