//! The interval timers of `alarm` and `setitimer`, which a fork does not inherit.

use crate::procfs;
use crate::report::{Difference, Report};
use crate::syscall::syscall;

const KINDS: [i32; 3] = [libc::ITIMER_REAL, libc::ITIMER_VIRTUAL, libc::ITIMER_PROF];

pub(crate) struct Timers {
    /// A `struct itimerval` for each of [`KINDS`].
    intervals: [[i64; 4]; 3],
    has_posix_timers: bool,
}

impl Timers {
    pub(crate) fn capture() -> Self {
        let get_interval = |kind| {
            let mut interval = [0; 4];
            // SAFETY: the array has the size of a `struct itimerval`.
            let _ = unsafe { syscall!(SYS_getitimer, kind, &raw mut interval) };
            interval
        };
        Self {
            intervals: KINDS.map(get_interval),
            has_posix_timers: procfs::read_file("/proc/self/timers")
                .is_ok_and(|timers| !timers.is_empty()),
        }
    }

    /// Each timer continues with the time that it had left.
    pub(crate) fn restore(&self, report: &mut Report) {
        for (kind, interval) in KINDS.iter().zip(&self.intervals) {
            // SAFETY: the array has the size of a `struct itimerval`.
            let _ = unsafe { syscall!(SYS_setitimer, *kind, interval.as_ptr()) };
        }
        if self.has_posix_timers {
            report.add(Difference::PosixTimers, -1, b"");
        }
    }
}
