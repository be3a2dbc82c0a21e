//! What a kernel's supervisor needs from the session that owns it.

mod snapshot_files;
mod write_limiter;

use std::sync::Arc;
use std::time::Duration;

use cellblock_image::{Image, Key};
use cellblock_jail::Stdio;
use cellblock_model::Result;
use cellblock_model::settings::{MEBIBYTE, PYTHON_KERNEL};
use cellblock_model::status::Variables;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::snapshot_files::{SnapshotFiles, StateFiles};
pub use self::write_limiter::WriteLimiter;
use crate::MAIN_KERNEL;
use crate::connection::{
    KernelConfiguration, KernelConnection, KernelJail, MessageRouter, SharedProcess,
};

pub trait KernelHost: Send + Sync {
    fn session_id(&self) -> &str;
    /// The current values. They may change between two calls.
    fn get_kernel_settings(&self) -> KernelSettings;
    /// The current configuration, with `cwd` unset. `None` while the session is hibernated.
    fn get_kernel_configuration(&self) -> Option<KernelConfiguration>;
    /// `None` while the session is hibernated.
    fn get_kernel_jail(&self) -> Option<Arc<dyn KernelJail>>;
    fn count_kernels(&self) -> usize;

    /// Wakes the session if necessary, and returns a configured kernel that has no variables.
    fn launch_kernel<'a>(
        &'a self,
        info: &'a KernelInfo,
        router: Arc<MessageRouter>,
    ) -> BoxFuture<'a, Result<KernelConnection>>;

    /// Wakes the session if necessary.
    fn wake_jail(&self) -> BoxFuture<'_, Result<Arc<dyn KernelJail>>>;
    /// Starts a confined process that loads `image` from `stdio.stdin`. Unless `may_fork`, it must be
    /// a new program and not a fork of the template.
    fn start_loader(
        &self,
        image: Arc<Image>,
        stdio: Stdio,
        may_fork: bool,
    ) -> BoxFuture<'_, Result<SharedProcess>>;

    fn get_state_files(&self, kernel_id: &str) -> StateFiles;
    fn get_image_policy(&self) -> ImagePolicy;
    /// An image of the template, whose pages a session's image need not store.
    fn get_base_image(&self) -> BoxFuture<'_, Option<Arc<Image>>>;
    /// Whether the session has been given a secret since the server started.
    fn has_had_secrets(&self) -> bool;
    /// The number and id of each execution that started at `time` or later and kept its changes.
    fn list_executions_since<'a>(
        &'a self,
        kernel_id: &'a str,
        time: Timestamp,
    ) -> BoxFuture<'a, Vec<(u32, String)>>;
    /// Starts to sync the session's record, history and files, which its image depends on.
    fn request_disk_sync(&self);
    /// Whether the server's disk can take `bytes` more.
    fn has_disk_capacity(&self, bytes: u64) -> bool;

    /// Called after a kernel has been replaced between cells.
    fn record_kernel_replacement(&self, cause: &str, variables: Variables);
    /// Called when the kernel has been idle for so long that no stream is likely to resume.
    fn evict_cached_executions(&self);
}

pub struct ImagePolicy {
    /// Encrypts the images that may hold secrets.
    pub key: Key,
    pub write_limiter: Arc<WriteLimiter>,
    /// False if the session does not outlive the server, so that an idle kernel needs no image.
    pub is_session_stored: bool,
    /// False if each session has paths of its own, so that another cannot resume its image.
    pub are_images_portable: bool,
}

/// The part of a session's settings that a supervisor applies or quotes in messages.
#[derive(Clone, Copy)]
pub struct KernelSettings {
    /// For a request that has no timeout of its own.
    pub timeout: Duration,
    pub checkpoints: bool,
    pub memory_mb: u64,
    pub disk_mb: u64,
    pub processes: u32,
}

impl KernelSettings {
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory_mb * MEBIBYTE
    }
}

/// One of a session's kernels. Stored in the session's record.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct KernelInfo {
    pub id: String,
    /// The name of its kernelspec.
    pub kernel: String,
    /// The folder that it starts in, if not the workspace.
    pub cwd: Option<String>,
    /// How many cells it has run.
    pub execution_count: u32,
}

impl KernelInfo {
    /// The kernel that a session is created with.
    pub fn new_main(kernelspec_name: &str) -> Self {
        Self {
            id: MAIN_KERNEL.into(),
            kernel: kernelspec_name.into(),
            cwd: None,
            execution_count: 0,
        }
    }

    pub(crate) fn is_builtin_python(&self) -> bool {
        self.kernel == PYTHON_KERNEL
    }
}
