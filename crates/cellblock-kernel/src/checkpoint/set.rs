//! The checkpoints of one kernel: one for a rollback and one for an undo.

use std::time::Duration;

use cellblock_image::PendingImage;
use cellblock_model::{ErrorKind, Result};
use futures_util::FutureExt;
use tokio::time::sleep;

use super::FrozenCheckpoint;

/// A checkpoint's exit occupies a core for milliseconds, so a short cell is allowed to run first.
const RELEASE_DELAY: Duration = Duration::from_millis(10);

/// A kernel's variables at one moment.
pub(crate) enum Checkpoint {
    /// No cell has run, so a new kernel is equivalent.
    Empty,
    Frozen(FrozenCheckpoint),
    /// A frozen checkpoint that was written to disk to free its memory.
    Spilled(PendingImage),
}

impl Checkpoint {
    pub(crate) fn has_exited(&self) -> bool {
        matches!(self, Self::Frozen(frozen) if frozen.has_exited())
    }

    fn as_frozen(&self) -> Option<&FrozenCheckpoint> {
        match self {
            Self::Frozen(frozen) => Some(frozen),
            _ => None,
        }
    }

    async fn kill(self) {
        if let Self::Frozen(frozen) = self {
            frozen.kill().await;
        }
    }
}

struct UndoCheckpoint {
    /// The cell that ran after the checkpoint was taken.
    execution_id: String,
    checkpoint: Checkpoint,
}

#[derive(Default)]
pub(crate) struct CheckpointSet {
    /// The variables after the last cell.
    pub(crate) latest: Option<Checkpoint>,
    /// The variables before the last cell.
    undo: Option<UndoCheckpoint>,
}

impl CheckpointSet {
    /// Makes the latest checkpoint the one that undoes the cell `execution_id`.
    pub(crate) fn move_latest_to_undo(&mut self, execution_id: &str) {
        self.undo = self.latest.take().map(|checkpoint| UndoCheckpoint {
            execution_id: execution_id.into(),
            checkpoint,
        });
    }

    pub(crate) fn move_undo_to_latest(&mut self) {
        self.latest = self.undo.take().map(|undo| undo.checkpoint);
    }

    /// Removes the undo checkpoint, and returns it with the id of the cell that it undoes.
    /// Fails if `expected_id` is given and is that of another cell.
    pub(crate) fn take_undo(
        &mut self,
        expected_id: Option<&str>,
    ) -> Result<Option<(String, Checkpoint)>> {
        self.undo.take_if(|undo| undo.checkpoint.has_exited());
        if let Some(UndoCheckpoint { execution_id, .. }) = &self.undo
            && expected_id.is_some_and(|id| id != execution_id)
        {
            let message = format!("only the last cell can be undone, and that is {execution_id}");
            return Err(ErrorKind::Conflict.with_message(message));
        }
        Ok(self
            .undo
            .take()
            .map(|undo| (undo.execution_id, undo.checkpoint)))
    }

    /// Drops the undo checkpoint after `RELEASE_DELAY`, without waiting for it.
    pub(crate) fn release_undo(&mut self) {
        if let Some(undo) = self.undo.take() {
            tokio::spawn(sleep(RELEASE_DELAY).map(|()| drop(undo)));
        }
    }

    /// Returns whether the undo checkpoint was frozen, once its memory has been freed.
    pub(crate) async fn kill_frozen_undo(&mut self) -> bool {
        let Some(undo) = self
            .undo
            .take_if(|undo| undo.checkpoint.as_frozen().is_some())
        else {
            return false;
        };
        undo.checkpoint.kill().await;
        true
    }

    pub(crate) async fn kill_all(&mut self) {
        let undo = self.undo.take().map(|undo| undo.checkpoint);
        for checkpoint in undo.into_iter().chain(self.latest.take()) {
            checkpoint.kill().await;
        }
    }

    pub(crate) fn get_frozen_latest(&self) -> Option<&FrozenCheckpoint> {
        self.latest.as_ref()?.as_frozen()
    }

    pub(super) fn has_frozen(&self) -> bool {
        let undo = self.undo.iter().map(|undo| &undo.checkpoint);
        undo.chain(&self.latest)
            .any(|checkpoint| checkpoint.as_frozen().is_some())
    }
}
