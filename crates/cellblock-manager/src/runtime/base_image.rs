//! An image of the template. A session's image stores only the pages that differ from it.

use std::sync::{Arc, Weak};

use cellblock_image::{CaptureOptions, FrozenProcess, Image, PendingImage, capture_base_image};
use cellblock_jail::Template;
use cellblock_kernel::connection::KernelJail;
use cellblock_kernel::open_loader_stdio;
use cellblock_model::settings::Settings;
use cellblock_model::tasks::{run_blocking, run_detached};
use cellblock_model::{ErrorKind, IoContext, Result};
use serde_json::value::RawValue;
use tokio::sync::{Mutex, OnceCell};

use super::environments::pin_environment;
use super::{Launcher, LiveJail};

pub(crate) struct BaseImage {
    launcher: Arc<Launcher>,
    /// For the jail in which the template's fork is read.
    settings: Settings,
    is_environment_pinned: OnceCell<()>,
    captured: Mutex<Option<CapturedTemplate>>,
    /// Can be read while a capture is in progress.
    captured_id: parking_lot::Mutex<Option<u128>>,
}

struct CapturedTemplate {
    template: Weak<Template>,
    image: Arc<Image>,
    _directory: PendingImage,
}

impl BaseImage {
    pub(super) fn new(launcher: Arc<Launcher>, settings: Settings) -> Self {
        Self {
            launcher,
            settings,
            is_environment_pinned: OnceCell::new(),
            captured: Mutex::default(),
            captured_id: Default::default(),
        }
    }

    /// Call it before each image is written: the first call also keeps the environment in the cache.
    /// `None` if there is no template or it cannot be read, and images then hold all their pages.
    pub(crate) fn get_or_capture(
        self: &Arc<Self>,
    ) -> impl Future<Output = Option<Arc<Image>>> + use<> {
        let this = self.clone();
        run_detached(async move {
            let Launcher {
                resources,
                environment,
                template,
                ..
            } = &*this.launcher;
            let pin = || pin_environment(resources.store.clone(), environment.clone());
            if let Err(error) = this.is_environment_pinned.get_or_try_init(pin).await {
                tracing::warn!(%error, "cannot pin the environment for images");
            }
            let template = template.get_current()?;
            let mut captured = this.captured.lock().await;
            if !captured
                .as_ref()
                .is_some_and(|captured| captured.template.ptr_eq(&Arc::downgrade(&template)))
            {
                let result = this.capture(&template).await;
                *captured = result
                    .inspect_err(
                        |error| tracing::warn!(%error, "cannot write the template's image"),
                    )
                    .ok();
            }
            let image = captured.as_ref()?.image.clone();
            *this.captured_id.lock() = image.get_base_id();
            Some(image)
        })
    }

    pub(super) fn get_captured_id(&self) -> Option<u128> {
        *self.captured_id.lock()
    }

    /// Sessions' images keep their links to its layers.
    pub(super) async fn remove(&self) {
        self.captured.lock().await.take();
    }

    /// Uses a jail of its own, because every session trusts these pages.
    async fn capture(&self, template: &Arc<Template>) -> Result<CapturedTemplate> {
        let store = &self.launcher.resources.store;
        // It has no record, so after a crash the next start deletes it.
        let directory = store.get_session_directory(&store.generate_id());
        let result = async {
            let live = self
                .launcher
                .start_jail(&directory, &self.settings, Vec::new())
                .await?;
            let result = self.read_fork(&live, template).await;
            live.jail.destroy().await;
            result
        };
        let result = result.await;
        directory.remove().await;
        result
    }

    async fn read_fork(
        &self,
        live: &LiveJail,
        template: &Arc<Template>,
    ) -> Result<CapturedTemplate> {
        let (socket, stdio) = open_loader_stdio().context("create a loader's socket")?;
        let _loader = live.jail.fork(template, stdio).await?;
        let (store, lasting_directory) = (
            self.launcher.resources.store.clone(),
            live.describe_for_images().lasting_directory,
        );
        let parent_directory = store.prepare_base_image_directory()?;
        let write = move || {
            let options = CaptureOptions {
                parent_directory: &parent_directory,
                base: None,
                previous: None,
                key: None,
                lasting_directory: &lasting_directory,
                save_dev_shm: false,
                max_bytes: u64::from(u32::MAX) << 8,
                metadata: RawValue::NULL.to_owned(),
            };
            let directory = capture_base_image(&mut FrozenProcess::connect(socket)?, options)?;
            Ok((
                Image::open(directory.get_path(), &store.image_key)?,
                directory,
            ))
        };
        let (image, directory) = run_blocking(write)
            .await
            .map_err(|error: cellblock_image::Error| ErrorKind::Internal.with_message(error))?;
        Ok(CapturedTemplate {
            template: Arc::downgrade(template),
            image: Arc::new(image),
            _directory: directory,
        })
    }
}
