//! Flushes the data directory's file system once an idle kernel's image has been written.
//!
//! An image is of use after a power cut only with the session's record, history and files. One
//! `syncfs` covers those of every session, and runs on a thread of its own so that nothing waits for it.

use std::fs::File;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

const MIN_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct DiskSyncer(SyncSender<()>);

impl DiskSyncer {
    /// The thread ends when this is dropped.
    pub(super) fn start(data_directory: File) -> Self {
        let (sender, requests) = sync_channel(1);
        std::thread::spawn(move || {
            for () in requests {
                if let Err(error) = rustix::fs::syncfs(&data_directory) {
                    tracing::warn!(%error, "cannot sync the data directory");
                }
                std::thread::sleep(MIN_INTERVAL);
            }
        });
        Self(sender)
    }

    /// A request that is already waiting covers this one.
    pub(crate) fn request_sync(&self) {
        let _ = self.0.try_send(());
    }
}
