//! Utilities for async code.

use std::pin::Pin;

/// The return type of an async method in a trait that is used as `dyn`.
pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Runs `function` on Tokio's blocking pool, and propagates its panic.
pub(crate) async fn run_blocking<T: Send + 'static>(
    function: impl FnOnce() -> T + Send + 'static,
) -> T {
    let result = tokio::task::spawn_blocking(function).await;
    match result.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Cancelled: the runtime is shutting down and is about to drop the calling task.
        Err(Err(_)) => std::future::pending().await,
    }
}
