//! Notices about events between cells, which the next result reports.

use cellblock_model::notice::Notice;
use cellblock_model::status::Variables;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Recovered;
use crate::connection::Loss;

const MAX_NOTICES: usize = 16;

/// Stored in a hibernated session's record, so the field names are part of the on-disk format.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct PendingNotices {
    pub(super) notices: Vec<Notice>,
    /// The worst outcome for the variables since the last cell.
    pub(super) variables: Variables,
}

impl PendingNotices {
    /// Ignores a duplicate, and any notice beyond `MAX_NOTICES`.
    pub fn push(&mut self, notice: Notice) {
        if self.notices.len() < MAX_NOTICES && !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }

    pub fn record_outcome(&mut self, variables: Variables) {
        // A rollback between cells discards nothing that a cell did.
        if variables != Variables::RolledBack {
            self.variables = self.variables.max(variables);
        }
    }

    /// Records the outcome and the notices, and returns the losses.
    pub(super) fn record_recovery(&mut self, recovered: Recovered) -> Vec<Loss> {
        self.record_outcome(recovered.variables);
        for notice in recovered.notices {
            self.push(notice);
        }
        recovered.losses
    }
}
