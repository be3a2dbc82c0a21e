//! What all runtimes of a server share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use cellblock_kernel::connection::KernelSpec;
use cellblock_kernel::host::WriteLimiter;
use cellblock_model::settings::MEBIBYTE;
use cellblock_model::{ErrorKind, Result};
use cellblock_relay::{Index, IndexConfig, IndexSettings};
use cellblock_workspace::Watcher;

use crate::config::Config;
use crate::store::Store;

pub(crate) struct SharedResources {
    pub(super) config: Arc<Config>,
    pub(super) store: Arc<Store>,
    pub(super) kernel_specs: BTreeMap<String, KernelSpec>,
    /// `None` unless `packages.enabled`.
    pub(super) package_index: Option<Index>,
    pub(super) file_watcher: Watcher,
    pub(super) write_limiter: Arc<WriteLimiter>,
}

impl SharedResources {
    pub(crate) fn new(config: Arc<Config>, store: Arc<Store>) -> Result<Self> {
        Ok(Self {
            kernel_specs: KernelSpec::read_all(&config.kernels)?,
            package_index: config
                .packages
                .enabled
                .then(|| build_package_index(&config, &store))
                .transpose()?,
            file_watcher: Watcher::start(),
            write_limiter: Arc::new(WriteLimiter::new(
                config.capacity.idle_write_mb_per_s.saturating_mul(MEBIBYTE),
            )),
            config,
            store,
        })
    }
}

fn build_package_index(config: &Config, store: &Store) -> Result<Index> {
    let packages = &config.packages;
    let to_config_error =
        |error: &dyn Display| ErrorKind::Invalid.with_message(format!("packages: {error}"));
    let index = Index::new(IndexConfig {
        settings: IndexSettings::discover(&packages.indexes)
            .map_err(|error| to_config_error(&error))?,
        cache_dir: store.get_package_cache_path(),
        cache_bytes: packages.cache_mb.saturating_mul(MEBIBYTE),
        allow: packages.allow.clone(),
        deny: packages.deny.clone(),
    });
    index.map_err(|error| to_config_error(&error))
}
