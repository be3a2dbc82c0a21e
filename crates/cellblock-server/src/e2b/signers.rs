//! The sandboxes whose tokens are tested against a signed URL.
//!
//! The SDK hashes a URL with the sandbox's token and omits the id, so an unauthenticated request
//! makes the server test tokens one by one. This set bounds that work, regardless of the number of
//! stored sessions.

use std::cmp::Reverse;
use std::collections::HashMap;

use cellblock_manager::{Caller, Manager, Metadata};
use jiff::Timestamp;
use parking_lot::RwLock;

use super::sandbox::Sandbox;

/// The limit for paused sandboxes with `auto_resume`. Running sandboxes are always included.
const MAX_PAUSED_CANDIDATES: usize = 4096;
/// The number of insertions after which stale entries are removed.
const PRUNE_INTERVAL: usize = 1024;

pub(super) struct Signers {
    manager: Manager,
    candidates: RwLock<Candidates>,
}

struct Candidates {
    /// Tokens by sandbox id.
    tokens: HashMap<String, String>,
    added_count: usize,
}

impl Signers {
    pub(super) fn new(manager: &Manager) -> Self {
        let stored = Sandbox::list(manager, &Caller::operator(), &Metadata::new());
        Self {
            manager: manager.clone(),
            candidates: RwLock::new(Candidates::from_sandboxes(stored)),
        }
    }

    /// Adds the running sandbox `id`.
    pub(super) fn add(&self, id: &str) {
        if self.candidates.read().tokens.contains_key(id) {
            return;
        }
        let open_sandbox = |id: &str| {
            Sandbox::from_session(self.manager.get_session(&Caller::operator(), id).ok()?)
        };
        let mut candidates = self.candidates.write();
        if candidates.added_count == PRUNE_INTERVAL {
            *candidates = Candidates::from_sandboxes(
                candidates.tokens.keys().filter_map(|id| open_sandbox(id)),
            );
        }
        candidates
            .tokens
            .extend(open_sandbox(id).and_then(build_entry));
        candidates.added_count += 1;
    }

    /// Returns the id and token of the first sandbox whose token satisfies `has_signed`.
    pub(super) fn find(&self, has_signed: impl Fn(&str) -> bool) -> Option<(String, String)> {
        let candidates = self.candidates.read();
        let (id, token) = candidates
            .tokens
            .iter()
            .find(|(_, token)| has_signed(token))?;
        Some((id.clone(), token.clone()))
    }
}

impl Candidates {
    fn from_sandboxes(sandboxes: impl Iterator<Item = Sandbox>) -> Self {
        let reachable = sandboxes.filter_map(|sandbox| match sandbox.is_paused() {
            false => Some((None, sandbox)),
            true if sandbox.options.auto_resume => {
                Some((Some(sandbox.session.get_info().last_active_at), sandbox))
            }
            true => None,
        });
        Self {
            tokens: select_candidates(reachable)
                .filter_map(build_entry)
                .collect(),
            added_count: 0,
        }
    }
}

fn build_entry(sandbox: Sandbox) -> Option<(String, String)> {
    Some((sandbox.session.id().to_owned(), sandbox.issue_token().ok()?))
}

/// Each item is paired with its last use if it is paused, and with `None` if it is running.
fn select_candidates<T>(
    sandboxes: impl Iterator<Item = (Option<Timestamp>, T)>,
) -> impl Iterator<Item = T> {
    let (mut paused, running): (Vec<_>, Vec<_>) =
        sandboxes.partition(|(last_used, _)| last_used.is_some());
    paused.sort_by_key(|(last_used, _)| Reverse(*last_used));
    paused.truncate(MAX_PAUSED_CANDIDATES);
    running
        .into_iter()
        .chain(paused)
        .map(|(_, sandbox)| sandbox)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_are_all_running_and_the_most_recent_paused_sandboxes() {
        let paused = (0..100_000).map(|second| (Timestamp::from_second(second).ok(), second));
        let running = (-5000..0).map(|number| (None, number));
        let mut selected: Vec<_> = select_candidates(paused.chain(running)).collect();
        selected.sort();
        let latest = 100_000 - MAX_PAUSED_CANDIDATES as i64..100_000;
        assert_eq!(selected, Vec::from_iter((-5000..0).chain(latest)));
    }
}
