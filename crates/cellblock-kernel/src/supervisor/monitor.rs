//! Waits for the kernel to finish one request, and stops it if it must end early.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::recovery::RecoverableKernel;
use crate::connection::RequestProgress;
use crate::execution::StopRequest;

/// The time between SIGINT and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// Shorter, since the cell keeps writing past its quota meanwhile.
const QUOTA_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// Why the server stopped a request.
pub(super) enum StopCause {
    Timeout(Duration),
    Requested(StopRequest),
    QuotaViolation(String),
}

pub(super) struct RequestOutcome {
    pub(super) stop_cause: Option<StopCause>,
    /// False if the kernel died, did not stop or is over its memory limit, and must be replaced.
    pub(super) is_kernel_usable: bool,
}

pub(super) struct RequestMonitor {
    pub(super) progress: watch::Receiver<RequestProgress>,
    pub(super) stop_requests: watch::Receiver<Option<StopRequest>>,
    pub(super) timeout: Duration,
    /// A cell ends with both its reply and `idle`. Other requests end with `idle`.
    pub(super) expects_reply: bool,
}

impl RequestMonitor {
    pub(super) async fn run(mut self, kernel: &mut RecoverableKernel) -> RequestOutcome {
        let start_time = Instant::now();
        let mut deadline = start_time + self.timeout;
        kernel.mark_changed();
        let mut next_poll = kernel
            .get_first_memory_poll_delay()
            .map(|delay| start_time + delay);
        let (mut stop_cause, mut is_interrupted) = (None, false);
        self.stop_requests.mark_changed();
        let is_kernel_usable = loop {
            let Some(running) = kernel.lifecycle.running_mut() else {
                break false;
            };
            let (has_started, is_finished) = {
                let progress = self.progress.borrow_and_update();
                let is_reply_pending = self.expects_reply && progress.reply.is_none();
                (progress.has_started, progress.is_idle && !is_reply_pending)
            };
            if is_finished {
                break !kernel.check_memory_limit_exceeded().await;
            }
            // A kernel ignores an interrupt that arrives before it has started the request.
            if has_started && stop_cause.is_some() && !is_interrupted {
                running.connection.interrupt();
                is_interrupted = true;
            }
            let (cause, grace_period) = tokio::select! {
                biased;
                _ = self.progress.changed() => continue,
                () = running.connection.wait_for_failure() => break false,
                () = sleep_until(deadline) => match stop_cause {
                    None => (StopCause::Timeout(self.timeout), GRACE_PERIOD),
                    Some(_) => break false,
                },
                Ok(()) = self.stop_requests.changed() => match *self.stop_requests.borrow() {
                    Some(abort @ StopRequest::Abort(_)) => {
                        stop_cause = Some(StopCause::Requested(abort));
                        break false;
                    }
                    Some(interrupt) => (StopCause::Requested(interrupt), GRACE_PERIOD),
                    None => continue,
                },
                Ok(()) = running.quota_violations.changed() => {
                    running.kill_background_processes();
                    let violation = running.quota_violations.borrow().clone();
                    (StopCause::QuotaViolation(violation), QUOTA_GRACE_PERIOD)
                }
                () = sleep_until(next_poll.unwrap_or(deadline)), if next_poll.is_some() => {
                    let poll_start = Instant::now();
                    next_poll = kernel.poll_memory().await.map(|delay| Instant::now() + delay);
                    if next_poll.is_none() {
                        // The time spent spilling a checkpoint does not count against the timeout.
                        deadline += poll_start.elapsed();
                    }
                    continue;
                }
            };
            if stop_cause.is_none() {
                (stop_cause, deadline) = (Some(cause), Instant::now() + grace_period);
            }
        };
        RequestOutcome {
            stop_cause,
            is_kernel_usable,
        }
    }
}
