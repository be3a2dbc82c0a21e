//! Forks of the template that hold an image's pages, so that the loaders forked from them share those.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use cellblock_image::{Image, StagedPages, stage_image};
use cellblock_jail::Template;
use cellblock_model::settings::MEBIBYTE;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{ErrorKind, IoContext, Result};
use tokio::sync::Mutex;

use super::{BaseImage, TemplateSupervisor};
use crate::store::Store;

/// Below this, giving each fork its own copy is quicker.
const MIN_STAGED_BYTES: u64 = 32 * MEBIBYTE;
/// Each takes about as much memory as the template.
const MAX_STAGED_BASES: usize = 4;

pub(crate) struct StagedTemplates {
    store: Arc<Store>,
    template: Arc<TemplateSupervisor>,
    base_image: Arc<BaseImage>,
    /// For the bases of earlier servers' templates, by id. The most recently used is last.
    staged_bases: Mutex<VecDeque<(u128, Arc<Template>)>>,
}

impl StagedTemplates {
    pub(super) fn new(
        store: Arc<Store>,
        template: Arc<TemplateSupervisor>,
        base_image: Arc<BaseImage>,
    ) -> Self {
        Self {
            store,
            template,
            base_image,
            staged_bases: Mutex::default(),
        }
    }

    /// The template that has the most in common with `image` without holding any session's pages.
    pub(crate) async fn find_template(&self, image: Arc<Image>) -> Option<Arc<Template>> {
        let current = self.template.get_current()?;
        let Some(base_id) = image
            .get_base_id()
            .filter(|id| Some(*id) != self.base_image.get_captured_id())
        else {
            return Some(current);
        };
        let mut staged_bases = self.staged_bases.lock().await;
        let position = staged_bases.iter().position(|(id, _)| *id == base_id);
        let staged = match position.and_then(|index| staged_bases.remove(index)) {
            Some((_, staged)) => staged,
            None => match stage(&current, image, StagedPages::Base).await {
                Some(staged) => staged,
                None => return Some(current),
            },
        };
        if staged_bases.len() == MAX_STAGED_BASES {
            staged_bases.pop_front();
        }
        staged_bases.push_back((base_id, staged.clone()));
        Some(staged)
    }

    /// A template with all the pages of the image at `path`, for that session's forks alone.
    ///
    /// No session is charged for those pages, so an image above `max_bytes` is not staged.
    pub(crate) async fn stage_for_forks(
        &self,
        path: PathBuf,
        max_bytes: u64,
    ) -> Option<Arc<Template>> {
        let (current, key) = (self.template.get_current()?, self.store.image_key.clone());
        let image = run_blocking(move || Image::open(&path, &key)).await.ok()?;
        if !(MIN_STAGED_BYTES..=max_bytes).contains(&image.count_own_bytes()) {
            return None;
        }
        stage(&current, Arc::new(image), StagedPages::All).await
    }
}

/// A failure only costs memory, because a loader is sent every page that it lacks.
async fn stage(
    template: &Template,
    image: Arc<Image>,
    selection: StagedPages,
) -> Option<Arc<Template>> {
    let staging = async {
        let (socket, template_end) = UnixStream::pair().context("create a socket for staging")?;
        let staged = template.fork_staged(template_end.into()).await?;
        let sent = run_blocking(move || stage_image(socket, &image, selection)).await;
        sent.map_err(|error| ErrorKind::Internal.with_message(error))?;
        staged.wait_until_ready().await?;
        Result::<_>::Ok(Arc::new(staged))
    };
    staging
        .await
        .inspect_err(|error| tracing::warn!(%error, "cannot stage an image"))
        .ok()
}
