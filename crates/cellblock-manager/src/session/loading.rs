//! Loads the sessions that the previous server stored.

use std::sync::Arc;

use cellblock_kernel::execution::History;
use cellblock_kernel::host::KernelInfo;
use cellblock_kernel::supervisor::PendingNotices;
use cellblock_model::notice::{Notice, NoticeCode};
use cellblock_model::status::Variables;
use jiff::Timestamp;

use super::kernel_host::spawn_kernel;
use super::{Services, Session};
use crate::runtime::Runtime;
use crate::store::{SessionRecord, StateDirectory};

/// Registers every stored session as hibernated.
pub(crate) fn load_stored_sessions(
    services: &Arc<Services>,
    runtime: &Arc<Runtime>,
    records: Vec<SessionRecord>,
) {
    for mut record in records {
        let directory = services.store.get_session_directory(&record.id);
        let mut kernels: Vec<_> = (record.kernels.iter())
            .map(|kernel| {
                (
                    kernel.clone(),
                    build_pending_notices(&record, &directory, kernel),
                )
            })
            .collect();
        if record.hibernated_at.is_none() {
            // The previous server crashed while the session was live.
            record.hibernated_at = Some(Timestamp::now());
            directory.remove_unfinished_state();
            for (kernel, _) in &mut kernels {
                // The record's count is stale, and a running cell may have taken one more number.
                let stored = directory
                    .get_journal_files()
                    .read_last_execution_count(&kernel.id);
                kernel.execution_count = kernel.execution_count.max(stored.unwrap_or(0)) + 1;
            }
        }
        let permit = services.admission.admit_stored_session(&record.owner);
        let history = History::open(directory.get_journal_files());
        let session = Session::new(services, runtime, record, permit, history, Vec::new());
        for (info, pending) in kernels {
            spawn_kernel(&session, info, None, pending);
        }
        session.register();
    }
}

/// What the first result of `kernel` must report after the restart.
fn build_pending_notices(
    record: &SessionRecord,
    directory: &StateDirectory,
    kernel: &KernelInfo,
) -> PendingNotices {
    let mut pending = record
        .pending_notices
        .get(&kernel.id)
        .cloned()
        .unwrap_or_default();
    let has_snapshot = directory.get_state_files(&kernel.id).has_saved_state();
    match (record.hibernated_at, has_snapshot) {
        (Some(_), true) => pending.push(Notice::new(NoticeCode::Woken, "The session was hibernated before this cell.")),
        (Some(_), false) if kernel.execution_count == 0 => {}
        (None, true) => pending.push(Notice::new(
            NoticeCode::Woken,
            "The server stopped without warning, and the session was resumed from its last saved state.",
        )),
        (_, false) => {
            let message = "The server has restarted, and there was no snapshot of this kernel's variables. Files and packages are kept.";
            pending.record_outcome(Variables::Lost);
            pending.push(Notice::new(NoticeCode::VariablesLost, message));
        }
    }
    if record.had_secrets {
        let message = "Secrets are never stored, and the server has restarted: send them again in the session's settings.";
        pending.push(Notice::new(NoticeCode::SecretsLost, message));
    }
    pending
}
