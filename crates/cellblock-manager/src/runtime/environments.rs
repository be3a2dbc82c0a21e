//! Keeps the environments that images were written in, and finds them again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use cellblock_environment::{Environment, EnvironmentId};
use cellblock_image::read_metadata;
use cellblock_jail::{BaseEnvironment, ResumeSpec};
use cellblock_kernel::ImageMetadata;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{ErrorKind, IoContext, Result};
use serde::{Deserialize, Serialize};

use crate::store::Store;

/// Stored in each image as `ImageMetadata::environment`, so its fields are part of the on-disk format.
#[derive(Deserialize, Serialize)]
pub(super) struct ImageEnvironment {
    pub(super) id: EnvironmentId,
    pub(super) fingerprint: String,
    /// The workspace's path in the jail. Without isolation, each session has its own.
    pub(super) home: PathBuf,
}

impl ImageEnvironment {
    fn from_metadata(metadata: &ImageMetadata) -> Option<Self> {
        Self::deserialize(&metadata.environment).ok()
    }
}

/// The environment and the clock that a jail needs in order to resume `images`. If the environment is
/// gone, the result is `current`, and the kernels then find that their images do not fit. Blocks.
pub(super) fn plan_resume(
    store: &Store,
    current: &Arc<Environment>,
    images: &[PathBuf],
) -> (Arc<Environment>, ResumeSpec) {
    let metadata: Vec<ImageMetadata> = images
        .iter()
        .filter_map(|path| read_metadata(path, &store.image_key).ok())
        .collect();
    let earlier_id = metadata
        .iter()
        .find_map(ImageEnvironment::from_metadata)
        .map(|stored| stored.id)
        .filter(|id| *id != current.id());
    let reopen = |id| {
        current
            .reopen(&id)
            .inspect_err(|error| tracing::warn!(%error, "an image's environment is not available"))
            .ok()
    };
    let earlier = earlier_id.and_then(reopen);
    let spec = ResumeSpec {
        environment: earlier.as_ref().map(|earlier| BaseEnvironment {
            virtualenv: earlier.virtualenv.clone(),
            interpreter: earlier.interpreter.clone(),
        }),
        min_monotonic_time: metadata
            .iter()
            .map(ImageMetadata::get_monotonic_time)
            .max()
            .unwrap_or_default(),
    };
    (earlier.map_or_else(|| current.clone(), Arc::new), spec)
}

/// Keeps `environment` in the cache until [`spawn_pin_cleanup`] finds that no image names it.
pub(super) async fn pin_environment(
    store: Arc<Store>,
    environment: Arc<Environment>,
) -> Result<()> {
    run_blocking(move || {
        let referrer = store
            .get_environment_pins_path()
            .join(&environment.fingerprint);
        File::create(&referrer).context("create an environment's pin")?;
        environment
            .pin(&referrer)
            .map_err(|error| ErrorKind::Internal.with_message(error))
    })
    .await
}

/// Releases the earlier environments that no image names any more.
pub(super) fn spawn_pin_cleanup(store: Arc<Store>, current_fingerprint: String) {
    tokio::task::spawn_blocking(move || {
        let pins = store.get_environment_pins_path();
        let names =
            fs::read_dir(&pins)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut unused: HashSet<_> = names.filter(|name| *name != current_fingerprint).collect();
        if unused.is_empty() {
            return Ok(());
        }
        for directory in store.list_state_directories()? {
            for image in directory.list_images() {
                // An image that cannot be read now, such as for lack of its key, may name any of them.
                let Some(stored) = read_metadata(&image, &store.image_key)
                    .ok()
                    .as_ref()
                    .and_then(ImageEnvironment::from_metadata)
                else {
                    return Ok(());
                };
                unused.remove(&stored.fingerprint);
                if unused.is_empty() {
                    return Ok(());
                }
            }
        }
        unused
            .iter()
            .try_for_each(|name| fs::remove_file(pins.join(name)))
    });
}
