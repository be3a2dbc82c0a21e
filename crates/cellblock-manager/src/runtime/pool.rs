//! Sessions that are started in advance. Each is handed out once, and never returns to the pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cellblock_kernel::connection::KernelConnection;
use cellblock_kernel::host::KernelInfo;
use cellblock_model::Result;
use cellblock_model::settings::Settings;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::{Launcher, LiveJail, build_kernel_configuration};

/// A refill waits this long, so that it does not compete for the CPU with the session's first cell.
const REFILL_DELAY: Duration = Duration::from_millis(15);
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// A jail with a running kernel that has no owner yet.
pub(crate) struct WarmSession {
    pub(crate) id: String,
    pub(crate) live_jail: Arc<LiveJail>,
    pub(crate) kernel: KernelConnection,
    pub(crate) was_pooled: bool,
}

pub(crate) struct Pool {
    launcher: Arc<Launcher>,
    /// The settings of the sessions in `ready`.
    settings: Settings,
    target_size: usize,
    ready: Mutex<Vec<WarmSession>>,
    changed: Notify,
    is_closed: AtomicBool,
    refill_task: Mutex<Option<JoinHandle<()>>>,
}

impl Pool {
    pub(super) fn new(launcher: Arc<Launcher>, settings: Settings, target_size: usize) -> Self {
        Self {
            launcher,
            settings,
            target_size,
            ready: Mutex::default(),
            changed: Notify::new(),
            is_closed: AtomicBool::new(false),
            refill_task: Mutex::default(),
        }
    }

    /// Starts one session, and then refills the pool in the background.
    pub(super) async fn start(self: &Arc<Self>, keeps_first_session: bool) -> Result<()> {
        let first = self.start_session(&self.settings, &[]).await?;
        match keeps_first_session {
            true => self.ready.lock().push(first),
            false => self.discard_session(first).await,
        }
        *self.refill_task.lock() = Some(tokio::spawn(self.clone().refill_until_closed()));
        Ok(())
    }

    /// Stops refilling, and begins to destroy the unused sessions.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.changed.notify_one();
    }

    pub(super) async fn shut_down(&self) {
        self.close();
        let task = self.refill_task.lock().take();
        if let Some(task) = task {
            let _ = task.await;
        }
    }

    pub(crate) fn count_ready(&self) -> usize {
        self.ready.lock().len()
    }

    /// Takes a session from the pool if one can be given `settings`, and otherwise starts one.
    pub(crate) async fn acquire_session(
        &self,
        settings: &Settings,
        args: &[String],
    ) -> Result<WarmSession> {
        while let Some(mut warm) = self.pop_compatible(settings) {
            if self.apply_settings(&mut warm, settings, args).await {
                return Ok(WarmSession {
                    was_pooled: true,
                    ..warm
                });
            }
            self.discard_session(warm).await;
        }
        self.start_session(settings, args).await
    }

    fn pop_compatible(&self, settings: &Settings) -> Option<WarmSession> {
        // The newest session's memory is the most likely to be in the CPU caches.
        let warm = self
            .settings
            .is_adaptable_to(settings)
            .then(|| self.ready.lock().pop())?;
        self.changed.notify_one();
        warm
    }

    /// Returns false if the session has died.
    async fn apply_settings(
        &self,
        warm: &mut WarmSession,
        settings: &Settings,
        args: &[String],
    ) -> bool {
        if warm.kernel.wait_for_failure().now_or_never().is_some()
            || warm.live_jail.set_limits(settings.limits).await.is_err()
        {
            return false;
        }
        if args.is_empty() && !self.settings.requires_kernel_reconfiguration(settings) {
            return true;
        }
        let configuration = build_kernel_configuration(&warm.live_jail, settings, args);
        warm.kernel.configure(&configuration).await.is_ok()
    }

    async fn start_session(&self, settings: &Settings, args: &[String]) -> Result<WarmSession> {
        let store = &self.launcher.resources.store;
        let id = store.generate_id();
        let directory = store.get_session_directory(&id);
        let starting = async {
            let live_jail = self
                .launcher
                .start_jail(&directory, settings, Vec::new())
                .await?;
            let info = KernelInfo::new_main(&settings.kernel);
            match self
                .launcher
                .launch_kernel(&live_jail, settings, args, &info, Arc::default())
                .await
            {
                Ok(kernel) => Ok(WarmSession {
                    id,
                    live_jail,
                    kernel,
                    was_pooled: false,
                }),
                Err(error) => {
                    live_jail.jail.destroy().await;
                    Err(error)
                }
            }
        };
        let started = starting.await;
        if started.is_err() {
            directory.remove().await;
        }
        started
    }

    async fn discard_session(&self, warm: WarmSession) {
        warm.live_jail.jail.destroy().await;
        let store = &self.launcher.resources.store;
        store.get_session_directory(&warm.id).remove().await;
    }

    async fn refill_until_closed(self: Arc<Self>) {
        while !self.is_closed.load(Ordering::Relaxed) {
            if self.count_ready() >= self.target_size {
                self.changed.notified().await;
                // A second acquisition ends the delay, because the pool may be about to run out.
                let _ = timeout(REFILL_DELAY, self.changed.notified()).await;
                continue;
            }
            match self.start_session(&self.settings, &[]).await {
                Ok(warm) => {
                    warm.kernel.prefault_pages().await;
                    self.ready.lock().push(warm);
                }
                Err(error) => {
                    tracing::error!(%error, "cannot refill the pool");
                    sleep(RETRY_DELAY).await;
                }
            }
        }
        let unused = std::mem::take(&mut *self.ready.lock());
        for warm in unused {
            self.discard_session(warm).await;
        }
    }
}
