//! The supervisor's task, and the operations that require exclusive use of the kernel.

use std::sync::Arc;
use std::time::Duration;

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Variables;
use cellblock_model::{Error, ErrorKind, Result};
use cellblock_wire::{Channel, Message};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::sleep;

use super::cell_run::CellRun;
use super::handle::SupervisorHandle;
use super::lifecycle::IdleFault;
use super::monitor::RequestMonitor;
use super::notices::PendingNotices;
use super::queue::Job;
use super::recovery::RecoverableKernel;
use super::saving::{CopyPurpose, StateSaver};
use crate::checkpoint::Recovered;
use crate::connection::{CONTROL_TIMEOUT, ControlError, ControlRequest, KernelConnection, Loss};
use crate::frontend::send_error;
use crate::host::{KernelHost, StateFiles};

/// After this long without a job, finished executions are evicted and their events cannot be replayed.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(120);

/// Exclusive use of a kernel between two jobs. The queue resumes when it is dropped.
pub type KernelGuard = OwnedMutexGuard<KernelSupervisor>;

pub struct KernelSupervisor {
    handle: Arc<SupervisorHandle>,
    kernel: RecoverableKernel,
}

impl KernelSupervisor {
    pub(super) fn spawn(
        host: Arc<dyn KernelHost>,
        handle: Arc<SupervisorHandle>,
        warm_kernel: Option<KernelConnection>,
        notices: PendingNotices,
    ) {
        let supervisor = Self {
            kernel: RecoverableKernel::new(host, handle.clone(), warm_kernel, notices),
            handle: handle.clone(),
        };
        tokio::spawn(run_jobs(Arc::new(Mutex::new(supervisor)), handle));
    }

    pub fn get_kernel_id(&self) -> String {
        self.handle.info().id
    }

    pub fn is_running(&self) -> bool {
        self.kernel.lifecycle.running().is_some()
    }

    /// What the next result will report about the variables, unless its own cell does worse.
    pub fn get_pending_variables(&self) -> Variables {
        self.kernel.pending_notices.variables
    }

    /// Starts a stopped kernel from its saved state, and returns what was not restored.
    pub async fn ensure_running(&mut self) -> Result<Vec<Loss>> {
        self.kernel.ensure_running().await
    }

    /// Discards the notices of a new session's first start, but for one that its variables were rebuilt.
    /// Fails if its snapshot did not load.
    pub fn discard_startup_notices(&mut self) -> Result<()> {
        let PendingNotices { notices, variables } = &mut self.kernel.pending_notices;
        if let Some(notice) = notices
            .iter()
            .find(|notice| notice.code == NoticeCode::VariablesLost)
        {
            return Err(ErrorKind::Conflict.with_message(&notice.message));
        }
        notices.retain(|notice| notice.code == NoticeCode::Restored);
        *variables = if notices.is_empty() {
            Variables::Kept
        } else {
            Variables::Restored
        };
        Ok(())
    }

    /// Replaces the kernel with an empty one, and deletes its snapshots.
    pub async fn restart(&mut self) -> Result<()> {
        self.kernel.stop().await;
        self.kernel.images.remove_all();
        self.kernel.snapshots.remove_all();
        self.kernel.pending_notices = PendingNotices::default();
        self.handle.published.lock().info.execution_count = 0;
        self.kernel.start_empty().await
    }

    /// Sends the host's current configuration to the kernel, if it is running.
    pub async fn reconfigure(&mut self) -> Result<()> {
        let configuration = self.kernel.host.get_kernel_configuration();
        let Some((running, configuration)) = self.kernel.lifecycle.running_mut().zip(configuration)
        else {
            return Ok(());
        };
        let response = running.connection.configure(&configuration).await;
        self.map_control_error(response).await?;
        // A rollback must not restore the previous configuration.
        self.kernel.release_undo_checkpoint().await;
        self.kernel.take_checkpoint().await;
        Ok(())
    }

    /// Restores the variables from before the last cell, and returns that cell's id.
    /// Fails if `expected_id` is given and is not the last cell's.
    pub async fn undo(&mut self, expected_id: Option<&str>) -> Result<(String, Recovered)> {
        self.kernel.undo(expected_id).await
    }

    /// Returns a JSON array of `{name, type, summary, bytes}`.
    pub async fn list_variables(&mut self) -> Result<Box<RawValue>> {
        self.send_control_request(&ControlRequest::Variables).await
    }

    /// Returns the entry of the variable `name` and, for a table, its schema and a page of rows.
    pub async fn read_variable(
        &mut self,
        name: &str,
        offset: u64,
        limit: u64,
    ) -> Result<Box<RawValue>> {
        self.send_control_request(&ControlRequest::Table {
            name,
            offset,
            limit,
        })
        .await
    }

    /// Returns the imported packages of which another version has since been installed.
    pub async fn list_replaced_packages(&mut self) -> Result<Vec<String>> {
        self.send_control_request(&ControlRequest::ReplacedPackages)
            .await
    }

    /// Saves the variables durably as the kernel's own snapshot, and returns what was not saved.
    pub async fn save_for_hibernation(&mut self) -> Result<Vec<Loss>> {
        if let Some(loss) = self.describe_unsupported_save() {
            return Ok(vec![loss]);
        }
        StateSaver(&mut self.kernel).save_for_hibernation().await
    }

    /// Stops the kernel after [`Self::save_for_hibernation`], whose error is `save_error`.
    pub async fn hibernate(&mut self, save_error: Option<&Error>) {
        self.kernel.stop().await;
        let cause = save_error.map(|error| error.message.clone());
        let cause = cause.or_else(|| self.describe_unsupported_save().map(|loss| loss.reason));
        let notices = &mut self.kernel.pending_notices;
        let notice = match cause {
            None => Notice::new(
                NoticeCode::Woken,
                "The session was hibernated before this cell.",
            ),
            Some(cause)
                if self
                    .kernel
                    .host
                    .get_state_files(&self.handle.info().id)
                    .has_saved_state() =>
            {
                Notice::new(
                    NoticeCode::Woken,
                    format!("The session was hibernated without a new snapshot: {cause}."),
                )
            }
            Some(cause) => {
                notices.record_outcome(Variables::Lost);
                let message = format!(
                    "The session was hibernated, and its variables are lost: {cause}. Files and packages are kept."
                );
                Notice::new(NoticeCode::VariablesLost, message)
            }
        };
        notices.push(notice);
    }

    /// Copies the variables to `destination` without starting the kernel. Returns what was not copied.
    pub async fn copy_variables(
        &mut self,
        destination: StateFiles,
        purpose: CopyPurpose,
    ) -> Result<Vec<Loss>> {
        if let Some(loss) = self.describe_unsupported_save() {
            return Ok(vec![loss]);
        }
        StateSaver(&mut self.kernel)
            .copy_state(&destination, purpose)
            .await
    }

    /// Returns the loss of all variables, for a kernel other than the built-in one.
    fn describe_unsupported_save(&self) -> Option<Loss> {
        let info = self.handle.info();
        (!info.is_builtin_python()).then(|| {
            let reason = format!("the variables of a {} kernel cannot be saved", info.kernel);
            Loss::new(format!("kernel {}", info.id), reason)
        })
    }

    async fn send_control_request<T: DeserializeOwned>(
        &mut self,
        request: &ControlRequest<'_>,
    ) -> Result<T> {
        self.kernel.ensure_running().await?;
        let running = self
            .kernel
            .lifecycle
            .running_mut()
            .expect("the kernel is running");
        let response = running
            .connection
            .send_control_request(request, None, CONTROL_TIMEOUT)
            .await;
        self.map_control_error(response).await
    }

    /// Also replaces the kernel after [`ControlError::Broken`].
    async fn map_control_error<T>(&mut self, response: Result<T, ControlError>) -> Result<T> {
        Err(match response {
            Ok(value) => return Ok(value),
            Err(ControlError::UnknownVariable(name)) => {
                ErrorKind::NotFound.with_message(format!("there is no variable {name}"))
            }
            Err(ControlError::Unsupported(message)) => ErrorKind::Conflict.with_message(message),
            Err(error @ ControlError::Failed { .. }) => {
                ErrorKind::Conflict.with_message(format!("the kernel raised {error}"))
            }
            Err(ControlError::Broken(cause)) => {
                self.kernel.replace_between_cells(Some(&cause)).await;
                ErrorKind::Conflict.with_message(format!("the kernel had to be replaced: {cause}"))
            }
        })
    }
}

/// Runs the queued jobs in order until the queue is closed.
async fn run_jobs(supervisor: Arc<Mutex<KernelSupervisor>>, handle: Arc<SupervisorHandle>) {
    let _exit_guard = handle.task_exited.drop_guard_ref();
    loop {
        let mut guard = supervisor.clone().lock_owned().await;
        let is_running = guard.is_running();
        let kernel = &mut guard.kernel;
        kernel.lifecycle.unpause();
        // Each job's future is boxed, so that the task of a hibernated session stays small.
        let job = tokio::select! {
            biased;
            fault = kernel.lifecycle.wait_for_idle_fault() => {
                Box::pin(handle_idle_fault(kernel, fault)).await;
                continue;
            }
            job = handle.queue.pop() => job,
            event = kernel.images.wait_for_event() => {
                Box::pin(StateSaver(kernel).handle_image_event(event)).await;
                continue;
            }
            () = sleep(REPLAY_TIMEOUT), if is_running => {
                kernel.host.evict_cached_executions();
                continue;
            }
        };
        match job {
            Some(Job::Cell(job)) => {
                Box::pin(
                    CellRun {
                        kernel,
                        handle: &handle,
                        job: *job,
                    }
                    .run(),
                )
                .await;
            }
            Some(Job::FrontendRequest(request, _activity)) => {
                Box::pin(run_frontend_request(kernel, &handle, *request)).await;
            }
            Some(Job::Acquire(sender)) => drop(sender.send(guard)),
            None => {
                Box::pin(kernel.stop()).await;
                return handle.subscribers().close();
            }
        }
    }
}

async fn handle_idle_fault(kernel: &mut RecoverableKernel, fault: IdleFault) {
    let IdleFault::QuotaViolation(violation) = fault else {
        return kernel.replace_between_cells(None).await;
    };
    if let Some(running) = kernel.lifecycle.running() {
        running.kill_background_processes();
    }
    let cause = format!("something went on writing, and {violation}");
    kernel.replace_without_threads(&cause).await;
    // The writer's last bytes are measured now, so that they are not attributed to the next cell.
    if let Some(running) = kernel.lifecycle.running_mut() {
        running.connection.jail.check_disk_quota().await;
        running.quota_violations.mark_unchanged();
    }
}

/// The request may run a widget's callback, so it has a cell's timeout.
async fn run_frontend_request(
    kernel: &mut RecoverableKernel,
    handle: &SupervisorHandle,
    request: Message,
) {
    let (header, subscribers) = (request.header.clone(), handle.subscribers());
    if handle.router.remove_accepted_comm(&header) {
        return;
    }
    if let Err(error) = kernel.ensure_running().await {
        return send_error(subscribers, Channel::Shell, &header, &error);
    }
    let monitor = RequestMonitor {
        progress: handle.router.begin_request(&header, None),
        stop_requests: handle.queue.subscribe_to_frontend_stop(),
        timeout: kernel.host.get_kernel_settings().timeout,
        expects_reply: false,
    };
    let running = kernel.lifecycle.running().expect("the kernel is running");
    running.connection.send_shell_request(request);
    kernel.has_served_frontend = true;
    let outcome = monitor.run(kernel).await;
    handle.router.end_request();
    if !outcome.is_kernel_usable {
        let cause = format!("it did not finish a frontend's {:.40}.", header.msg_type);
        let error = ErrorKind::Internal.with_message(format!("the kernel was replaced: {cause}"));
        send_error(subscribers, Channel::Shell, &header, &error);
        kernel.replace_between_cells(Some(&cause)).await;
    } else if !header.msg_type.ends_with("_request") {
        subscribers.unregister_request(&header);
    }
}
