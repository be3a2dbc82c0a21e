//! Runs one cell, from the head of the queue to its report and the next checkpoint.

use std::time::{Duration, Instant};

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::{Status, Variables};
use cellblock_wire::Message;
use cellblock_workspace::Changes;
use tokio::time::timeout;

use super::ending;
use super::handle::SupervisorHandle;
use super::job::CellJob;
use super::lifecycle::KernelState;
use super::monitor::{RequestMonitor, RequestOutcome, StopCause};
use super::recovery::RecoverableKernel;
use crate::checkpoint::Recovered;
use crate::execution::{Ending, StopRequest};
use crate::frontend::CellExchange;
use crate::host::KernelSettings;

/// A fork occupies a core for milliseconds, which the response's writer or reader may need first.
const CHECKPOINT_DELAY: Duration = Duration::from_micros(500);
/// A successful cell that is shorter than this is assumed to have hit no limit.
const SHORT_CELL_DURATION: Duration = Duration::from_millis(10);

pub(super) struct CellRun<'a> {
    pub(super) kernel: &'a mut RecoverableKernel,
    pub(super) handle: &'a SupervisorHandle,
    pub(super) job: CellJob,
}

impl CellRun<'_> {
    pub(super) async fn run(mut self) {
        let (handle, execution) = (self.handle, self.job.execution.clone());
        self.kernel.refresh_checkpoint().await;
        let start_result = self.kernel.ensure_running().await;
        if execution.is_stop_requested() {
            // The request to stop arrived while the kernel was starting.
            handle.queue.clear_running_cell();
            return self.job.cancel(handle.subscribers(), "it was cancelled");
        }
        self.kernel.release_undo_checkpoint().await;

        let options = self.job.parse_options();
        let (execution_count, next_count) = {
            let count = &mut handle.published.lock().info.execution_count;
            let next_count = *count + 1;
            *count += u32::from(options.increments_execution_count());
            (*count, next_count)
        };
        let request = self.job.build_execute_request(next_count);
        execution.start(execution_count);
        let header = request.header.clone();
        let exchange = CellExchange::begin(
            &handle.router,
            header,
            &options,
            &self.job.code,
            execution_count,
        );
        let pending = std::mem::take(&mut self.kernel.pending_notices);
        for notice in pending.notices {
            execution.add_notice(notice);
        }

        let (mut ending, reply) = match start_result {
            Ok(_) => self.execute(request).await,
            Err(error) => (
                Ending::failure(Status::Crashed, "KernelUnavailable", error.message),
                None,
            ),
        };
        let has_kept_changes = ending.variables == Variables::Kept;
        let is_server_error = ending.error.is_some();
        ending.variables = ending.variables.max(pending.variables);
        let report = execution.finish(ending);
        handle.queue.clear_running_cell();
        exchange.finish(&report, reply, is_server_error);
        if report.status != Status::Ok
            && options.stops_on_error()
            && let Some(session) = self.job.frontend_session()
        {
            // As in any Jupyter kernel, the cells that this frontend has queued do not run.
            let has_same_frontend = |job: &CellJob| job.frontend_session() == Some(session);
            handle.cancel_queued_cells("an earlier cell failed", has_same_frontend);
        }
        self.job.publish_report(report);

        if self.kernel.are_checkpoints_enabled() {
            let _ = timeout(CHECKPOINT_DELAY, handle.queue.wait_for_job()).await;
        }
        if has_kept_changes {
            self.kernel.record_completed_cell(execution.id());
        }
        self.kernel.ensure_checkpoint().await;
    }

    /// Returns how the cell ended, and the kernel's reply. Requires a running kernel.
    async fn execute(&mut self, request: Message) -> (Ending, Option<Message>) {
        let (execution, router) = (self.job.execution.clone(), &self.handle.router);
        let settings = self.kernel.host.get_kernel_settings();
        let running = self
            .kernel
            .lifecycle
            .running()
            .expect("the kernel is running");
        let (jail, process) = (
            running.connection.jail.clone(),
            running.connection.process.clone(),
        );
        let file_changes = jail.track_file_changes().await;
        let start_time = jail.mark_time();
        let monitor = RequestMonitor {
            progress: router.begin_request(&request.header, Some(&execution)),
            stop_requests: execution.subscribe_to_stop_requests(),
            timeout: self.job.timeout.unwrap_or(settings.timeout),
            expects_reply: true,
        };
        running.connection.send_shell_request(request);
        self.handle.offer_queued_comms();
        let RequestOutcome {
            stop_cause,
            is_kernel_usable,
        } = monitor.run(self.kernel).await;

        if stop_cause.is_some() || !is_kernel_usable {
            process.kill_descendants_since(start_time);
        }
        if !is_kernel_usable {
            self.kernel.terminate().await;
        }
        let reply = router.end_request().filter(|_| is_kernel_usable);
        let is_aborted = matches!(
            stop_cause,
            Some(StopCause::Requested(StopRequest::Abort(_)))
        );
        let mut ending = match (stop_cause, self.kernel.lifecycle.state()) {
            (Some(cause), _) => ending::from_stop_cause(cause, execution.get_error()),
            (None, KernelState::Terminated(terminated)) => {
                ending::from_crash(terminated, &settings)
            }
            (None, _) => ending::from_reply(reply.as_ref(), &execution),
        };
        self.report_limit_violations(&mut ending, &settings, start_time)
            .await;
        if let Some(recovered) = self.recover_variables(ending.status, is_aborted).await {
            ending.variables = recovered.variables;
            for notice in recovered.notices {
                execution.add_notice(notice);
            }
        }
        self.report_file_changes(&mut ending, file_changes.await);
        (ending, reply)
    }

    /// Returns `None` if the kernel survived and keeps the cell's changes.
    async fn recover_variables(&mut self, status: Status, is_aborted: bool) -> Option<Recovered> {
        Some(match self.kernel.lifecycle.state() {
            KernelState::Terminated(_) if is_aborted => {
                self.kernel.stop().await;
                Recovered::lost("it was shut down")
            }
            KernelState::Terminated(_) => self.kernel.recover().await,
            _ if self.job.keep.keeps_changes(status) => return None,
            _ => self.kernel.roll_back().await,
        })
    }

    /// Names each limit that the cell hit, which a kernel that survived may not have reported.
    async fn report_limit_violations(
        &mut self,
        ending: &mut Ending,
        settings: &KernelSettings,
        start_time: Instant,
    ) {
        let Some(running) = self.kernel.lifecycle.running_mut() else {
            return;
        };
        let (jail, execution) = (&running.connection.jail, &self.job.execution);
        let add_notice = |code, message| execution.add_notice(Notice::new(code, message));
        let KernelSettings {
            memory_mb,
            disk_mb,
            processes,
            ..
        } = settings;
        // A refresh is slow where limits are polled.
        if ending.status != Status::Ok || start_time.elapsed() >= SHORT_CELL_DURATION {
            jail.refresh_limit_counters().await;
        }
        if let Some(current) = jail.get_limit_counters() {
            let previous = std::mem::replace(&mut running.limit_counters, current);
            if current.oom_kills > previous.oom_kills {
                let message = format!(
                    "A process was killed for lack of memory: limits.memory_mb is {memory_mb}."
                );
                add_notice(NoticeCode::MemoryLimit, message);
            }
            if current.failed_forks > previous.failed_forks {
                let message = format!(
                    "A process or thread could not start: limits.processes is {processes}."
                );
                add_notice(NoticeCode::ProcessLimit, message);
            }
        }

        let measured_violation = jail.check_disk_quota().await;
        // A violation that was also published is marked as seen, or it would be an idle fault.
        let has_unseen_violation = running.quota_violations.has_changed().unwrap_or(false);
        let published_violation = running.quota_violations.borrow_and_update().clone();
        let has_failed_write = || {
            let message = execution.get_error().map_or_default(|error| error.value);
            // The `strerror` texts of ENOSPC and EFBIG.
            message.contains("No space left on device") || message.contains("File too large")
        };
        match measured_violation.or(has_unseen_violation.then_some(published_violation)) {
            Some(violation) if ending.status == Status::Ok => {
                *ending = ending::from_stop_cause(StopCause::QuotaViolation(violation), None);
            }
            Some(violation) => add_notice(NoticeCode::DiskLimit, violation),
            None if has_failed_write() => {
                let message =
                    format!("A write failed for lack of space: limits.disk_mb is {disk_mb}.");
                add_notice(NoticeCode::DiskLimit, message);
            }
            None => {}
        }
    }

    fn report_file_changes(&self, ending: &mut Ending, changes: Changes) {
        if changes.omitted > 0 {
            let message = format!("{} more files changed than are listed.", changes.omitted);
            self.job
                .execution
                .add_notice(Notice::new(NoticeCode::FilesTruncated, message));
        }
        ending.files = changes.files;
        if let Some(redactor) = self.handle.router.redactor.get() {
            ending.unredacted_files = Some(ending.files.clone());
            for file in &mut ending.files {
                redactor.redact_text(&mut file.path);
            }
        }
    }
}
