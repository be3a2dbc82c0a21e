//! Tracks the calls that are in progress on a session.

use cellblock_model::Result;
use jiff::Timestamp;

use super::jail::acquire_live_permit;
use super::{Session, SessionState};

/// One call in progress. The session's idle timeout starts when the last guard is dropped.
pub(crate) struct ActivityGuard(SessionState);

impl ActivityGuard {
    /// Begins a call that needs no process.
    pub(crate) fn begin(session: &Session) -> Result<Self> {
        let mut state = session.state.lock();
        session.state.check_exists()?;
        state.active_call_count += 1;
        Ok(Self(session.state.clone()))
    }

    /// Begins a call that will wake the session if it is hibernated.
    pub(crate) fn begin_waking(session: &Session) -> Result<Self> {
        session.services.admission.check_open()?;
        let guard = Self::begin(session)?;
        acquire_live_permit(session)?;
        Ok(guard)
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.active_call_count -= 1;
        state.last_active = Timestamp::now();
        if state.active_call_count == 0 && state.live_jail.is_none() {
            state.live_permit = None;
            self.0.notify_schedule_changed();
        }
    }
}
