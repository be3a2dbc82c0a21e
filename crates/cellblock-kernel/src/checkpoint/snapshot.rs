//! Pickles a kernel's variables and rebuilds them. This is the fallback where no image can be resumed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Variables;
use cellblock_model::tasks::run_blocking;
use cellblock_model::{IoContext, Result};
use jiff::Timestamp;

use super::Recovered;
use crate::connection::{
    ControlError, ControlRequest, KernelConnection, KernelJail, Loss, SnapshotWriter,
};
use crate::host::{KernelHost, SnapshotFiles};

/// A lower bound on the speed of pickling, even of small objects. It determines the timeouts.
const MIN_BYTES_PER_SECOND: f64 = 20e6;

/// A pickle that only backs up an image may delay a hibernation by this much.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(5);
/// The kernel checks its deadline between chunks. After this much longer it is taken to have hung.
const HANG_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PickleRole {
    /// There is an image too.
    Fallback,
    OnlyCopy,
}

pub(crate) struct SnapshotStore {
    host: Arc<dyn KernelHost>,
    kernel_id: String,
    /// Whether `SnapshotFiles::current` exists, and must be marked stale before a request runs.
    has_current_file: bool,
    /// What the snapshot lacks. `Some` only while the kernel has run nothing since it loaded it.
    restore_losses: Option<Vec<Loss>>,
}

impl SnapshotStore {
    pub(crate) fn new(host: Arc<dyn KernelHost>, kernel_id: String) -> Self {
        Self {
            host,
            kernel_id,
            has_current_file: false,
            restore_losses: None,
        }
    }

    pub(crate) fn get_files(&self) -> SnapshotFiles {
        self.host.get_state_files(&self.kernel_id).pickle
    }

    /// Returns what the snapshot lacks, if the kernel is unchanged since it was restored from it.
    pub(crate) fn get_restore_losses(&self) -> Option<&[Loss]> {
        self.restore_losses.as_deref()
    }

    /// Returns whether the kernel was unchanged since its restore, and no longer assumes so.
    pub(crate) fn take_is_unchanged(&mut self) -> bool {
        self.restore_losses.take().is_some()
    }

    pub(crate) fn is_current(&self) -> bool {
        self.has_current_file
    }

    /// Records that the kernel's variables have just been saved to [`Self::get_files`].
    pub(crate) fn mark_current(&mut self) {
        self.has_current_file = true;
    }

    /// Records that the kernel's variables may differ from the snapshot from now on.
    pub(crate) fn mark_stale(&mut self) {
        self.restore_losses = None;
        if std::mem::take(&mut self.has_current_file) {
            self.get_files().mark_stale();
        }
    }

    /// Returns the kernel's response, and the file that it was streamed to.
    /// With `is_isolated`, variables that crash or hang the serializer are skipped.
    pub(crate) async fn save_kernel(
        &self,
        kernel: &mut KernelConnection,
        role: PickleRole,
        is_isolated: bool,
    ) -> Result<(Result<Vec<Loss>, ControlError>, SnapshotWriter)> {
        let timeout = match role {
            PickleRole::Fallback => FALLBACK_TIMEOUT,
            PickleRole::OnlyCopy => self.get_timeout(),
        };
        let request = ControlRequest::Snapshot {
            is_isolated,
            timeout_s: timeout.as_secs_f64(),
        };
        let mut writer = self.create_writer()?;
        let response =
            kernel.send_control_request(&request, Some(&mut writer), timeout + HANG_TIMEOUT);
        Ok((response.await, writer))
    }

    /// Makes the file of `writer` the current one of `destination`.
    pub(crate) async fn install(
        writer: SnapshotWriter,
        destination: SnapshotFiles,
        should_sync: bool,
    ) -> Result<()> {
        let file = writer.finish().await?;
        let installed = run_blocking(move || destination.install(file, should_sync)).await;
        installed.context("store a snapshot")
    }

    /// Loads `file`, which must be in the session's snapshot directory, into an empty kernel.
    pub(crate) async fn restore(
        &self,
        kernel: &mut KernelConnection,
        file: &Path,
    ) -> Result<Recovered, ControlError> {
        let path = &to_jail_path(&*kernel.jail, file);
        let request = ControlRequest::Restore { path };
        let losses = kernel
            .send_control_request(&request, None, self.get_timeout())
            .await?;
        Ok(Recovered::new(Variables::Restored, losses))
    }

    /// Records that the kernel has loaded the newest snapshot, and adds the notices about that file.
    pub(crate) fn record_restore(&mut self, mut recovered: Recovered) -> Recovered {
        if recovered.losses.iter().any(Loss::is_unloadable) {
            recovered.notices.extend(self.back_up());
        }
        if let Some(time) = self.get_files().get_stale_time() {
            let message = format!(
                "Variables come from {}; later changes to them are lost. Files are as they were last written.",
                describe_snapshot_age(time)
            );
            return recovered.with_first_notice(NoticeCode::StaleSnapshot, message);
        }
        self.has_current_file = true;
        self.restore_losses = Some(recovered.losses.clone());
        recovered
    }

    /// Hard-links the newest snapshot into `destination`, and returns what it lacks.
    pub(crate) fn link_newest(&self, destination: &SnapshotFiles) -> Result<Vec<Loss>> {
        let files = self.get_files();
        if let Some(file) = files.find_newest() {
            std::fs::hard_link(file, &destination.current).context("copy a snapshot")?;
        }
        let mut losses = self.restore_losses.clone().unwrap_or_default();
        losses.extend(files.get_stale_time().map(|time| {
            let reason = format!("the variables come from {}", describe_snapshot_age(time));
            Loss::new(
                format!("later changes in kernel {}", self.kernel_id),
                reason,
            )
        }));
        Ok(losses)
    }

    /// Keeps the snapshot only as a backup, so that it is not restored after the variables were lost.
    pub(crate) fn invalidate(&mut self) -> Option<Notice> {
        let notice = self.back_up();
        self.restore_losses = None;
        self.get_files().remove_restorable();
        notice
    }

    pub(crate) fn remove_all(&mut self) {
        self.restore_losses = None;
        self.get_files().remove_all();
    }

    fn back_up(&self) -> Option<Notice> {
        let files = self.get_files();
        let path = to_jail_path(&*self.host.get_kernel_jail()?, &files.backup);
        let message = format!(
            "The last snapshot has been set aside. To load it over the present variables, run: import cellblock_kernel.snapshot as s; s.read(get_ipython(), {path:?})"
        );
        files
            .back_up_newest()
            .then(|| Notice::new(NoticeCode::SnapshotSetAside, message))
    }

    fn create_writer(&self) -> Result<SnapshotWriter> {
        let max_bytes = 2 * self.host.get_kernel_settings().memory_bytes();
        let host = self.host.clone();
        let has_disk_capacity = move |bytes| host.has_disk_capacity(bytes);
        SnapshotWriter::create(self.get_files().directory(), max_bytes, has_disk_capacity)
    }

    /// Long enough to write or read variables that fill the session's memory limit.
    fn get_timeout(&self) -> Duration {
        let bytes = self.host.get_kernel_settings().memory_bytes();
        Duration::from_secs_f64(30.0 + bytes as f64 / MIN_BYTES_PER_SECOND)
    }
}

fn to_jail_path(jail: &dyn KernelJail, file: &Path) -> PathBuf {
    jail.snapshot_directory()
        .join(file.file_name().unwrap_or_default())
}

pub(super) fn describe_snapshot_age(time: Timestamp) -> String {
    let age = Timestamp::now().duration_since(time).as_secs();
    format!("the snapshot of {time:.0}, which is {age} seconds old")
}
