//! A session's jail, as the kernel crate uses it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cellblock_jail::Isolation;
use cellblock_kernel::connection::{
    CheckpointProcesses, JailDescription, KernelJail, KernelProcess, LimitCounters, SharedProcess,
};
use cellblock_model::{IoContext, Result};
use cellblock_workspace::Changes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::fs::{Mode, OFlags, openat};
use tokio::sync::watch;

use super::LiveJail;
use super::environments::ImageEnvironment;

impl KernelJail for LiveJail {
    fn socket_directory(&self) -> &Path {
        &self.jail.paths().run
    }

    fn open_socket_directory(&self) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        openat(self.jail.storage(), "run", flags, Mode::empty())
            .context("open the directory of a kernel's sockets")
    }

    fn snapshot_directory(&self) -> &Path {
        &self.jail.paths().snapshots
    }

    fn get_owner(&self) -> Option<(u32, u32)> {
        self.config.get_file_owner()
    }

    fn set_next_pid(&self, pid: u32) -> BoxFuture<'_, Option<u32>> {
        Box::pin(async move { self.jail.set_next_pid(pid).await.ok()? })
    }

    fn describe_for_images(&self) -> JailDescription {
        let (paths, is_isolated) = (self.jail.paths(), self.config.isolation != Isolation::None);
        let environment = ImageEnvironment {
            id: self.environment.id(),
            fingerprint: self.environment.fingerprint.clone(),
            home: paths.home.clone(),
        };
        // Without isolation, the base packages are not mounted under the session's virtualenv.
        let lasting_directory = if is_isolated {
            &paths.venv
        } else {
            &self.environment.virtualenv
        };
        JailDescription {
            environment: serde_json::to_value(environment).unwrap_or_default(),
            lasting_directory: lasting_directory.display().to_string(),
            has_private_dev_shm: is_isolated,
        }
    }

    fn watch_process(&self, pid: u32) -> BoxFuture<'_, Result<SharedProcess>> {
        Box::pin(async move { Ok(Arc::new(self.jail.watch_process(pid).await?) as SharedProcess) })
    }

    fn checkpoint_processes(&self) -> &CheckpointProcesses {
        &self.checkpoint_processes
    }

    fn mark_time(&self) -> Instant {
        self.jail.snapshot_pids()
    }

    fn kill_background_processes(&self, kernel: &dyn KernelProcess) {
        kernel.kill_descendants_since(self.started_at);
        self.jail.kill_orphans();
    }

    fn get_memory_bytes(&self) -> u64 {
        self.jail.memory_bytes()
    }

    fn measure_memory_bytes(&self) -> BoxFuture<'_, Option<u64>> {
        Box::pin(async { Some(self.jail.measure_usage().await.ok()?.memory_bytes) })
    }

    fn clear_shared_memory(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.jail.clear_shared_memory().map(drop))
    }

    fn set_checkpoint_allowance<'a>(&'a self, kernel_id: &'a str, bytes: u64) -> BoxFuture<'a, ()> {
        Box::pin(self.update_allowance(kernel_id, bytes))
    }

    fn get_limit_counters(&self) -> Option<LimitCounters> {
        let counters = self.jail.read_limit_events().ok()?;
        Some(LimitCounters {
            oom_kills: counters.oom_kills,
            failed_forks: counters.failed_forks,
        })
    }

    fn refresh_limit_counters(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.jail.refresh_usage())
    }

    fn subscribe_to_quota_violations(&self) -> watch::Receiver<String> {
        self.quota_violations.clone()
    }

    fn check_disk_quota(&self) -> BoxFuture<'_, Option<String>> {
        Box::pin(async { Some(self.disk_watch.as_ref()?.check().await?.to_string()) })
    }

    #[expect(
        clippy::async_yields_async,
        reason = "the caller awaits the inner future after the cell"
    )]
    fn track_file_changes(&self) -> BoxFuture<'_, BoxFuture<'_, Changes>> {
        Box::pin(async {
            self.file_tracker
                .collect_changes(self.file_tracker.start_interval().await)
                .boxed()
        })
    }
}
