//! A session, as the supervisors of its kernels see it.

use std::sync::Arc;

use cellblock_image::Image;
use cellblock_jail::{Isolation, Stdio};
use cellblock_kernel::connection::{
    KernelConfiguration, KernelConnection, KernelJail, MessageRouter, SharedProcess,
};
use cellblock_kernel::host::{ImagePolicy, KernelHost, KernelInfo, KernelSettings, StateFiles};
use cellblock_kernel::supervisor::{PendingNotices, SupervisorHandle};
use cellblock_model::status::Variables;
use cellblock_model::{AuditEvent, Result};
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use serde_json::json;

use super::jail::wake_on_current_environment;
use super::{Session, wake_session};
use crate::runtime::build_kernel_configuration;

/// Adds a supervisor to `session`. Without `warm_kernel`, its first job starts a kernel.
pub(super) fn spawn_kernel(
    session: &Arc<Session>,
    info: KernelInfo,
    warm_kernel: Option<KernelConnection>,
    notices: PendingNotices,
) -> Arc<SupervisorHandle> {
    let capacity = session.services.config.capacity.queued_cells;
    let supervisor = SupervisorHandle::spawn(session.clone(), info, warm_kernel, notices, capacity);
    // Inserted first, so that a concurrent change of the secrets cannot miss it.
    session.kernels.insert(supervisor.clone());
    supervisor.set_redactor(session.get_settings().secrets.redactor());
    supervisor
}

impl KernelHost for Session {
    fn session_id(&self) -> &str {
        &self.id
    }

    fn get_kernel_settings(&self) -> KernelSettings {
        let settings = self.get_settings();
        KernelSettings {
            timeout: settings.timeout_s.duration(),
            checkpoints: settings.checkpoints,
            memory_mb: settings.limits.memory_mb,
            disk_mb: settings.limits.disk_mb,
            processes: settings.limits.processes,
        }
    }

    fn get_kernel_configuration(&self) -> Option<KernelConfiguration> {
        let live = self.state.get_live_jail()?;
        Some(build_kernel_configuration(
            &live,
            &self.get_settings(),
            &self.args,
        ))
    }

    fn get_kernel_jail(&self) -> Option<Arc<dyn KernelJail>> {
        Some(self.state.get_live_jail()?)
    }

    fn count_kernels(&self) -> usize {
        self.kernels.count()
    }

    fn launch_kernel<'a>(
        &'a self,
        info: &'a KernelInfo,
        router: Arc<MessageRouter>,
    ) -> BoxFuture<'a, Result<KernelConnection>> {
        Box::pin(async move {
            let live = wake_on_current_environment(self).await?;
            self.runtime
                .launcher
                .launch_kernel(&live, &self.get_settings(), &self.args, info, router)
                .await
        })
    }

    fn wake_jail(&self) -> BoxFuture<'_, Result<Arc<dyn KernelJail>>> {
        Box::pin(async { Ok(wake_session(self).await? as Arc<dyn KernelJail>) })
    }

    fn start_loader(
        &self,
        image: Arc<Image>,
        stdio: Stdio,
        may_fork: bool,
    ) -> BoxFuture<'_, Result<SharedProcess>> {
        Box::pin(async move {
            let live = wake_session(self).await?;
            let staged_template = self.staged_template.lock().take();
            let template = match staged_template {
                _ if !may_fork || !live.jail.uses_current_environment() => None,
                None => self.runtime.staged_templates.find_template(image).await,
                staged_template => staged_template,
            };
            let loader = self
                .runtime
                .launcher
                .start_loader(&live, template, stdio)
                .await?;
            Ok(Arc::new(loader) as SharedProcess)
        })
    }

    fn get_state_files(&self, kernel_id: &str) -> StateFiles {
        self.directory.get_state_files(kernel_id)
    }

    fn get_image_policy(&self) -> ImagePolicy {
        ImagePolicy {
            key: self.services.store.image_key.clone(),
            write_limiter: self.runtime.get_write_limiter(),
            is_session_stored: !self.get_settings().is_ephemeral(),
            are_images_portable: self.services.config.isolation != Isolation::None,
        }
    }

    fn get_base_image(&self) -> BoxFuture<'_, Option<Arc<Image>>> {
        Box::pin(self.runtime.base_image.get_or_capture())
    }

    fn has_had_secrets(&self) -> bool {
        self.get_settings().secrets.redactor().is_some()
    }

    fn list_executions_since<'a>(
        &'a self,
        kernel_id: &'a str,
        time: Timestamp,
    ) -> BoxFuture<'a, Vec<(u32, String)>> {
        Box::pin(async move {
            self.history
                .list_kept_since(kernel_id, time)
                .await
                .unwrap_or_default()
        })
    }

    fn request_disk_sync(&self) {
        self.services.store.disk_syncer.request_sync();
    }

    fn has_disk_capacity(&self, bytes: u64) -> bool {
        self.services.store.disk.has_capacity(bytes)
    }

    fn record_kernel_replacement(&self, cause: &str, variables: Variables) {
        let details = json!({"cause": cause, "variables": variables});
        self.log
            .publish_event(AuditEvent::KernelReplaced, None, details);
    }

    fn evict_cached_executions(&self) {
        self.history.evict_finished();
    }
}
