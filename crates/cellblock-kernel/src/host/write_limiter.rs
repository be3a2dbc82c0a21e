//! Bounds the disk bandwidth and the CPU that a server spends on images of idle kernels.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More than one, so that a large image does not hold up all the small ones.
const MAX_CONCURRENT_WRITES: usize = 2;

pub struct WriteLimiter {
    bytes_per_second: f64,
    /// When the bytes that have been reserved so far will have been paid for.
    next_free_time: Mutex<Instant>,
    writers: Arc<Semaphore>,
}

impl WriteLimiter {
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second: bytes_per_second.max(1) as f64,
            next_free_time: Mutex::new(Instant::now()),
            writers: Arc::new(Semaphore::new(MAX_CONCURRENT_WRITES)),
        }
    }

    pub(crate) async fn acquire(&self) -> OwnedSemaphorePermit {
        self.writers
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed")
    }

    /// Returns how long to wait after writing `bytes`.
    pub(crate) fn reserve(&self, bytes: u64) -> Duration {
        let (now, mut next_free_time) = (Instant::now(), self.next_free_time.lock());
        *next_free_time = now.max(*next_free_time)
            + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *next_free_time - now
    }
}
