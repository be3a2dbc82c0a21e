//! Gives a thawed process and its threads their original ids.
//!
//! Mutexes record their owner's thread id, and libraries compare a cached PID to detect a fork. Only
//! the jail's init may choose the next id of the PID namespace, so each request goes through the server.

use rustix::process::{Pid, test_kill_process_group};
use rustix::time::Timespec;

use crate::connection::Connection;
use crate::protocol::ThawMessage;

const GROUP_POLL_INTERVAL: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 500_000,
};
const MAX_GROUP_POLLS: u32 = 200;

pub(crate) struct IdRequester<'a> {
    connection: Connection<'a>,
    last_id: u32,
    is_supported: bool,
}

impl<'a> IdRequester<'a> {
    pub(crate) fn new(connection: Connection<'a>) -> Self {
        Self {
            connection,
            last_id: 0,
            is_supported: true,
        }
    }

    /// The next task gets `id`, unless that is in use or the jail cannot arrange it.
    pub(crate) fn request_id(&mut self, id: u32) {
        if self.is_supported && id != self.last_id + 1 {
            self.send(ThawMessage::RequestId, id);
            let mut response = [0];
            self.connection.read_exact(&mut response);
            self.is_supported = response == [1];
        }
    }

    /// As [`Self::request_id`], but also waits for the dead kernel's process group to be reaped,
    /// because a group keeps its leader's PID in use.
    pub(crate) fn request_pid(&mut self, pid: u32) {
        self.request_id(pid);
        let Some(group) = Pid::from_raw(pid as i32).filter(|_| self.is_supported) else {
            return;
        };
        for _ in 0..MAX_GROUP_POLLS {
            if test_kill_process_group(group).is_err() {
                return;
            }
            let _ = rustix::thread::nanosleep(&GROUP_POLL_INTERVAL);
        }
    }

    pub(crate) fn record_id(&mut self, id: u32) {
        self.last_id = id;
    }

    pub(crate) fn send(&self, message: ThawMessage, value: u32) {
        self.connection.write_all(&[message as u64, value.into()]);
    }
}
