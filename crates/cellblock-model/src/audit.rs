//! The kinds of entry in the audit log.

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuditEvent {
    Created,
    Changed,
    Hibernated,
    Woken,
    Deleted,
    Expired,
    SnapshotTaken,
    SnapshotDeleted,
    ExecutionQueued,
    ExecutionRefused,
    ExecutionFinished,
    Cancelled,
    Interrupted,
    Restarted,
    Undone,
    KernelAdded,
    KernelRemoved,
    KernelReplaced,
    PackagesInstalled,
    CommandStarted,
    CommandRefused,
    CommandInput,
    CommandSignalled,
    CommandEnded,
    FileUploaded,
    FileDownloaded,
    FileRemoved,
    FileRenamed,
    DirectoryCreated,
}

impl AuditEvent {
    /// The stable name that appears in the audit log, in metrics and in session event streams.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Changed => "changed",
            Self::Hibernated => "hibernated",
            Self::Woken => "woken",
            Self::Deleted => "deleted",
            Self::Expired => "expired",
            Self::SnapshotTaken => "snapshot_taken",
            Self::SnapshotDeleted => "snapshot_deleted",
            Self::ExecutionQueued => "execution_queued",
            Self::ExecutionRefused => "execution_refused",
            Self::ExecutionFinished => "execution_finished",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
            Self::Restarted => "restarted",
            Self::Undone => "undone",
            Self::KernelAdded => "kernel_added",
            Self::KernelRemoved => "kernel_removed",
            Self::KernelReplaced => "kernel_replaced",
            Self::PackagesInstalled => "packages_installed",
            Self::CommandStarted => "command_started",
            Self::CommandRefused => "command_refused",
            Self::CommandInput => "command_input",
            Self::CommandSignalled => "command_signalled",
            Self::CommandEnded => "command_ended",
            Self::FileUploaded => "file_uploaded",
            Self::FileDownloaded => "file_downloaded",
            Self::FileRemoved => "file_removed",
            Self::FileRenamed => "file_renamed",
            Self::DirectoryCreated => "folder_made",
        }
    }
}

impl Serialize for AuditEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}
