//! Tracks the processes whose exits init reports to the server.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, WaitOptions};

use crate::error::{Context, Error, Result};
use crate::exit::Exit;
use crate::procfs::ProcessTable;
use crate::sys;

#[derive(Default)]
pub(super) struct ExitTracker(Vec<TrackedProcess>);

struct TrackedProcess {
    id: u64,
    pid: u32,
    /// Signals the exit of a process that is not init's child.
    pidfd: Option<OwnedFd>,
}

impl ExitTracker {
    pub(super) fn add_child(&mut self, id: u64, pid: u32) {
        self.0.push(TrackedProcess {
            id,
            pid,
            pidfd: None,
        });
    }

    pub(super) fn watch_process(&mut self, id: u64, pid: u32, table: &ProcessTable) -> Result<()> {
        let member = table
            .find_member(pid)
            .and_then(|_| Pid::from_raw(pid.try_into().ok()?));
        let pidfd = match rustix::process::pidfd_open(
            member.ok_or(Error::NoSuchProcess(pid))?,
            PidfdFlags::empty(),
        ) {
            // The process has exited, or `pid` is a thread ID.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => {
                return Err(Error::NoSuchProcess(pid));
            }
            // gVisor has no `pidfd_open`. The exit is then detected at the watchdog's next poll.
            Err(Errno::NOSYS) => None,
            result => Some(result.context(format_args!("watch process {pid}"))?),
        };
        self.0.push(TrackedProcess { id, pid, pidfd });
        Ok(())
    }

    pub(super) fn unwatch_process(&mut self, id: u64) {
        self.0.retain(|tracked| tracked.id != id);
    }

    pub(super) fn is_tracked(&self, pid: u32) -> bool {
        self.0.iter().any(|tracked| tracked.pid == pid)
    }

    pub(super) fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0
            .iter()
            .filter_map(|tracked| tracked.pidfd.as_ref().map(AsFd::as_fd))
    }

    /// Reaps init's children, and returns the call ID and status of each tracked process that has
    /// exited.
    pub(super) fn collect_exits(&mut self, table: &ProcessTable) -> Vec<(u64, Exit)> {
        let mut exits = Vec::new();
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let reaped = self
                .0
                .extract_if(.., |tracked| tracked.pid == pid.as_raw_pid() as u32);
            exits.extend(
                reaped.map(|tracked| (tracked.id, Exit::from_wait_status(status.as_raw()))),
            );
        }
        self.0.retain(|tracked| {
            let exit = tracked.poll_exit(table);
            exits.extend(exit.map(|exit| (tracked.id, exit)));
            exit.is_none()
        });
        exits
    }
}

impl TrackedProcess {
    /// Returns the exit status if the process has exited and is not init's child.
    fn poll_exit(&self, table: &ProcessTable) -> Option<Exit> {
        if let Some(pidfd) = &self.pidfd {
            let mut poll_fds = [PollFd::new(pidfd, PollFlags::IN)];
            rustix::event::poll(&mut poll_fds, Some(&Timespec::default()))
                .ok()
                .filter(|&ready_count| ready_count > 0)?;
        }
        let status = match table.read_status(self.pid) {
            Some(child) if child.parent_pid == std::process::id() => return None,
            // Without a pidfd the kernel is gVisor, whose `/proc` has no exit status.
            Some(process) if self.pidfd.is_none() => {
                return process.wait_status.and(Some(Exit::KILLED));
            }
            status => status.and_then(|zombie| zombie.wait_status),
        };
        let status = status.or_else(|| sys::read_reaped_status(self.pidfd.as_ref()?.as_fd()));
        Some(status.map_or(Exit::KILLED, Exit::from_wait_status))
    }
}
