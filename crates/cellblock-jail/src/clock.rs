//! Time namespaces, which keep `CLOCK_MONOTONIC` from decreasing for a process that is resumed
//! after a reboot of the host.

use std::time::Duration;
use std::{fs, io};

use rustix::thread::UnshareFlags;
use rustix::time::{ClockId, clock_gettime};

use crate::sys::SingleThreaded;

const OFFSETS_PATH: &str = "/proc/self/timens_offsets";

/// Returns the offset, in whole seconds, that raises this process's `CLOCK_MONOTONIC` to at least
/// `minimum`, or `None` if it needs none.
pub(crate) fn compute_offset_seconds(minimum: Duration) -> Option<u64> {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    (now < minimum).then(|| (minimum - now).as_secs().saturating_add(1))
}

/// Creates a time namespace for the caller's future children, in which `CLOCK_MONOTONIC` and
/// `CLOCK_BOOTTIME` are `offset_seconds` ahead of the caller's.
///
/// The caller's own clocks do not change. Linux applies the reader's offset to the start times in
/// `/proc/PID/stat`, so the caller can still compare them with the server's `CLOCK_BOOTTIME`.
///
/// The caller must be dumpable, and have `CAP_SYS_ADMIN` and `CAP_SYS_TIME`.
pub(crate) fn unshare_time_namespace(
    single_threaded: SingleThreaded,
    offset_seconds: u64,
) -> io::Result<()> {
    // The offsets are relative to the initial time namespace, which the server may not be in.
    let offsets: Option<String> = fs::read_to_string(OFFSETS_PATH)?
        .lines()
        .map(|line| add_offset(line, offset_seconds))
        .collect();
    let offsets = offsets.ok_or(rustix::io::Errno::RANGE)?;
    single_threaded.unshare(UnshareFlags::NEWTIME)?;
    fs::write(OFFSETS_PATH, offsets)
}

/// Adds `offset_seconds` to a `CLOCK SECONDS NANOSECONDS` line. Returns `None` on overflow.
fn add_offset(line: &str, offset_seconds: u64) -> Option<String> {
    let mut fields = line.split_ascii_whitespace();
    let (clock, seconds, nanoseconds) = (fields.next()?, fields.next()?, fields.next()?);
    let seconds = seconds
        .parse::<i64>()
        .ok()?
        .checked_add_unsigned(offset_seconds)?;
    Some(format!("{clock} {seconds} {nanoseconds}\n"))
}
