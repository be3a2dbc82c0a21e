//! Deduplicates concurrent fetches of the same key (single flight).

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::store::Key;

const MAX_FETCHES_PER_JAIL: usize = 64;
/// How long a fetch continues without subscribers. Installers often disconnect and retry.
const IDLE_FETCH_TIMEOUT: Duration = Duration::from_secs(30);

/// Limits the fetches that one jail has started. A fetch holds its permit even if the jail
/// disconnects.
#[derive(Clone)]
pub(super) struct FetchLimiter(Arc<Semaphore>);

impl FetchLimiter {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_FETCHES_PER_JAIL)))
    }
}

struct ActiveFetch<Progress> {
    started_at: Instant,
    progress: watch::Sender<Progress>,
}

/// The fetches in progress, each of which publishes its `Progress`.
#[derive(Clone)]
pub(super) struct SingleFlight<Progress>(Arc<Mutex<HashMap<Key, ActiveFetch<Progress>>>>);

impl<Progress: Default + Clone + Send + Sync + 'static> SingleFlight<Progress> {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    /// Subscribes to the fetch of `key` and returns its start time. If there is none, spawns
    /// `fetch` as a separate task, so that it outlives the request that started it.
    pub(super) async fn join<Fetch>(
        &self,
        key: Key,
        limiter: &FetchLimiter,
        fetch: impl FnOnce(watch::Sender<Progress>) -> Fetch,
    ) -> (Instant, watch::Receiver<Progress>)
    where
        Fetch: Future<Output = ()> + Send + 'static,
    {
        let permit = limiter.0.clone().acquire_owned().await;
        let mut fetches = self.0.lock();
        if let Some(ActiveFetch {
            started_at,
            progress,
        }) = fetches.get(&key)
        {
            return (*started_at, progress.subscribe());
        }
        let started_at = Instant::now();
        let (progress, receiver) = watch::channel(Progress::default());
        fetches.insert(
            key,
            ActiveFetch {
                started_at,
                progress: progress.clone(),
            },
        );
        drop(fetches);

        let guard = FetchGuard {
            fetches: self.clone(),
            key,
        };
        let fetch = fetch(progress.clone());
        let task = async move {
            let _guards = (permit, guard);
            tokio::select! {
                () = fetch => {}
                () = wait_until_unsubscribed(&progress) => {}
            }
        };
        tokio::spawn(task.in_current_span());
        (started_at, receiver)
    }
}

/// Unregisters a fetch when its task completes, panics or is cancelled.
struct FetchGuard<Progress> {
    fetches: SingleFlight<Progress>,
    key: Key,
}

impl<Progress> Drop for FetchGuard<Progress> {
    fn drop(&mut self) {
        self.fetches.0.lock().remove(&self.key);
    }
}

async fn wait_until_unsubscribed<Progress>(progress: &watch::Sender<Progress>) {
    loop {
        progress.closed().await;
        sleep(IDLE_FETCH_TIMEOUT).await;
        if progress.is_closed() {
            return;
        }
    }
}
