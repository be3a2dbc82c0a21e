//! A session and a jail that launch scripted kernels in a temporary directory.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use cellblock_image::{Image, Key};
use cellblock_jail::Stdio;
use cellblock_model::status::Variables;
use cellblock_model::{ErrorKind, Result};
use cellblock_workspace::Changes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use jiff::Timestamp;
use tempfile::TempDir;
use tokio::sync::{Notify, watch};

use super::scripted_kernel::{ProcessTable, ScriptedProcess};
use crate::connection::{
    CheckpointProcesses, JailDescription, KernelConfiguration, KernelConnection, KernelJail,
    KernelLaunch, KernelProcess, LimitCounters, MessageRouter, SharedProcess,
};
use crate::host::{
    ImagePolicy, KernelHost, KernelInfo, KernelSettings, SnapshotFiles, StateFiles, WriteLimiter,
};

pub(super) struct ScriptedHost {
    pub(super) jail: Arc<ScriptedJail>,
    pub(super) fails_launch: AtomicBool,
    pub(super) launch_count: AtomicU32,
    pub(super) kernel_replaced: Notify,
    checkpoints: bool,
}

pub(super) struct ScriptedJail {
    pub(super) processes: ProcessTable,
    pub(super) quota_violations: watch::Sender<String>,
    checkpoint_processes: CheckpointProcesses,
    directory: TempDir,
}

impl ScriptedHost {
    pub(super) fn new(checkpoints: bool) -> Arc<Self> {
        let jail = ScriptedJail {
            processes: ProcessTable::default(),
            quota_violations: watch::Sender::default(),
            checkpoint_processes: CheckpointProcesses::default(),
            directory: TempDir::new().unwrap(),
        };
        Arc::new(Self {
            jail: Arc::new(jail),
            fails_launch: false.into(),
            launch_count: 0.into(),
            kernel_replaced: Notify::new(),
            checkpoints,
        })
    }
}

impl KernelHost for ScriptedHost {
    fn session_id(&self) -> &str {
        "scripted"
    }

    fn get_kernel_settings(&self) -> KernelSettings {
        KernelSettings {
            timeout: Duration::from_secs(60),
            checkpoints: self.checkpoints,
            memory_mb: 128,
            disk_mb: 16,
            processes: 32,
        }
    }

    fn get_kernel_configuration(&self) -> Option<KernelConfiguration> {
        None
    }

    fn get_kernel_jail(&self) -> Option<Arc<dyn KernelJail>> {
        Some(self.jail.clone())
    }

    fn count_kernels(&self) -> usize {
        1
    }

    fn launch_kernel<'a>(
        &'a self,
        _: &'a KernelInfo,
        router: Arc<MessageRouter>,
    ) -> BoxFuture<'a, Result<KernelConnection>> {
        Box::pin(async {
            if self.fails_launch.load(Ordering::Relaxed) {
                return Err(ErrorKind::Internal.with_message("the launch failed"));
            }
            self.launch_count.fetch_add(1, Ordering::Relaxed);
            let (launch, stdio) = KernelLaunch::prepare(self.jail.clone(), router)?;
            let pid = ScriptedProcess::spawn(&self.jail.processes, stdio, 0);
            launch
                .connect_python(self.jail.watch_process(pid).await?)
                .await
        })
    }

    fn wake_jail(&self) -> BoxFuture<'_, Result<Arc<dyn KernelJail>>> {
        ready(Ok(self.jail.clone() as Arc<dyn KernelJail>)).boxed()
    }

    fn start_loader(
        &self,
        _: Arc<Image>,
        _: Stdio,
        _: bool,
    ) -> BoxFuture<'_, Result<SharedProcess>> {
        unreachable!("a scripted kernel has no image that opens")
    }

    fn get_state_files(&self, _: &str) -> StateFiles {
        let build_files = |name: &str| {
            let path = self.jail.directory.path().join(name);
            SnapshotFiles {
                stale: path.with_extension("stale"),
                backup: path.with_extension("backup"),
                current: path,
            }
        };
        StateFiles {
            image: build_files("image"),
            pickle: build_files("pickle"),
        }
    }

    fn get_image_policy(&self) -> ImagePolicy {
        ImagePolicy {
            key: Key::generate(),
            write_limiter: Arc::new(WriteLimiter::new(u64::MAX)),
            is_session_stored: true,
            are_images_portable: true,
        }
    }

    fn get_base_image(&self) -> BoxFuture<'_, Option<Arc<Image>>> {
        ready(None).boxed()
    }

    fn has_had_secrets(&self) -> bool {
        false
    }

    fn list_executions_since<'a>(
        &'a self,
        _: &'a str,
        _: Timestamp,
    ) -> BoxFuture<'a, Vec<(u32, String)>> {
        ready(Vec::new()).boxed()
    }

    fn request_disk_sync(&self) {}

    fn has_disk_capacity(&self, _: u64) -> bool {
        true
    }

    fn record_kernel_replacement(&self, _: &str, _: Variables) {
        self.kernel_replaced.notify_one();
    }

    fn evict_cached_executions(&self) {}
}

impl KernelJail for ScriptedJail {
    fn socket_directory(&self) -> &Path {
        self.directory.path()
    }

    fn open_socket_directory(&self) -> Result<OwnedFd> {
        Ok(File::open(self.directory.path()).unwrap().into())
    }

    fn snapshot_directory(&self) -> &Path {
        self.directory.path()
    }

    fn get_owner(&self) -> Option<(u32, u32)> {
        None
    }

    fn set_next_pid(&self, _: u32) -> BoxFuture<'_, Option<u32>> {
        ready(None).boxed()
    }

    fn describe_for_images(&self) -> JailDescription {
        JailDescription {
            environment: serde_json::Value::Null,
            lasting_directory: "/".into(),
            has_private_dev_shm: false,
        }
    }

    fn watch_process(&self, pid: u32) -> BoxFuture<'_, Result<SharedProcess>> {
        let process: SharedProcess = self.processes.lock()[&pid].clone();
        ready(Ok(process)).boxed()
    }

    fn checkpoint_processes(&self) -> &CheckpointProcesses {
        &self.checkpoint_processes
    }

    fn mark_time(&self) -> Instant {
        Instant::now()
    }

    fn kill_background_processes(&self, _: &dyn KernelProcess) {}

    fn get_memory_bytes(&self) -> u64 {
        0
    }

    fn measure_memory_bytes(&self) -> BoxFuture<'_, Option<u64>> {
        ready(Some(0)).boxed()
    }

    fn clear_shared_memory(&self) -> BoxFuture<'_, ()> {
        ready(()).boxed()
    }

    fn set_checkpoint_allowance<'a>(&'a self, _: &'a str, _: u64) -> BoxFuture<'a, ()> {
        ready(()).boxed()
    }

    fn get_limit_counters(&self) -> Option<LimitCounters> {
        Some(LimitCounters::default())
    }

    fn refresh_limit_counters(&self) -> BoxFuture<'_, ()> {
        ready(()).boxed()
    }

    fn subscribe_to_quota_violations(&self) -> watch::Receiver<String> {
        self.quota_violations.subscribe()
    }

    fn check_disk_quota(&self) -> BoxFuture<'_, Option<String>> {
        ready(None).boxed()
    }

    fn track_file_changes(&self) -> BoxFuture<'_, BoxFuture<'_, Changes>> {
        ready(ready(Changes::default()).boxed()).boxed()
    }
}
