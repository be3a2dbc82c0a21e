//! Runs work in a separate task, so that dropping the caller's future does not cancel it.

use std::panic::resume_unwind;

use tokio::task::JoinError;

/// Runs `work` to completion even if the caller is dropped, as it is when a client disconnects.
pub fn run_detached<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    join(tokio::spawn(work))
}

/// Runs `work` on a blocking thread, to completion even if the caller stops waiting.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(tokio::task::spawn_blocking(work)).await
}

/// Awaits a task's `JoinHandle`, or a reference to one, and propagates its panic.
pub async fn join<T>(task: impl Future<Output = Result<T, JoinError>>) -> T {
    match task.await {
        Ok(value) => value,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // Only a runtime that is shutting down cancels the task, and it drops the caller next.
        Err(_) => std::future::pending().await,
    }
}
