//! The outcome of restoring a kernel's variables, with the notices that describe it.

use std::fmt::Display;

use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Variables;
use serde::Serialize;
use utoipa::ToSchema;

use crate::connection::Loss;

const MAX_LISTED_LOSSES: usize = 50;

/// What a rollback or an undo came to.
#[derive(Serialize, ToSchema)]
pub struct Recovered {
    pub variables: Variables,
    pub notices: Vec<Notice>,
    #[serde(skip)]
    pub(crate) losses: Vec<Loss>,
}

impl Recovered {
    pub(crate) fn new(variables: Variables, losses: Vec<Loss>) -> Self {
        let (changed, missing) = losses.iter().partition(|loss| loss.is_changed());
        let notices = [
            list_losses(NoticeCode::NotRestored, "These did not come back", missing),
            list_losses(
                NoticeCode::RestoredDifferently,
                "These are back, but not as they were",
                changed,
            ),
        ];
        Self {
            variables,
            notices: notices.into_iter().flatten().collect(),
            losses,
        }
    }

    pub(crate) fn lost(cause: impl Display) -> Self {
        let message = format!(
            "The kernel is new, and its variables are lost: {cause}. Files and packages are kept."
        );
        Self::new(Variables::Lost, Vec::new()).with_first_notice(NoticeCode::VariablesLost, message)
    }

    pub(crate) fn rolled_back(losses: Vec<Loss>) -> Self {
        let message =
            "Variables are as they were when the previous cell ended. Files are not rolled back.";
        Self::new(Variables::RolledBack, losses).with_first_notice(NoticeCode::RolledBack, message)
    }

    pub(crate) fn not_rolled_back(cause: &str) -> Self {
        let message = format!("The cell's changes stay: {cause}.");
        Self::new(Variables::Kept, Vec::new()).with_first_notice(NoticeCode::NotRolledBack, message)
    }

    pub(crate) fn with_first_notice(
        mut self,
        code: NoticeCode,
        message: impl Into<String>,
    ) -> Self {
        self.notices.insert(0, Notice::new(code, message));
        self
    }
}

fn list_losses(code: NoticeCode, heading: &str, losses: Vec<&Loss>) -> Option<Notice> {
    let describe = |loss: &&Loss| format!("{:.100} ({:.300})", loss.name, loss.reason);
    let mut entries: Vec<_> = losses
        .iter()
        .take(MAX_LISTED_LOSSES)
        .map(describe)
        .collect();
    if losses.len() > MAX_LISTED_LOSSES {
        entries.push(format!("and {} more", losses.len() - MAX_LISTED_LOSSES));
    }
    (!entries.is_empty()).then(|| Notice::new(code, format!("{heading}: {}.", entries.join("; "))))
}
