//! The C interface, which `cellblock_kernel/checkpoint/native.py` calls.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{LazyLock, Mutex, PoisonError};

use rustix::io::Errno;

use crate::descriptors::{HAS_DETAILED_FDINFO, Roles};
use crate::error::{Context, Result};
use crate::syscall::exit_process;
use crate::threads::{Registration, THREAD_LAYOUT};
use crate::{frozen, image, vdso};

#[repr(C)]
pub struct Arguments {
    /// The frozen copy's socket to the server. The call closes it.
    socket: RawFd,
    /// A socket that pauses the process for as long as its other end is open, or -1.
    pause: RawFd,
    server_streams: [RawFd; 3],
    /// Consecutive lists of descriptors: the omitted, the appendable and the held ones.
    descriptors: *const RawFd,
    list_lengths: [usize; 3],
}

#[repr(C)]
pub struct Output {
    /// 0 in the calling process, 1 in a thawed process, or a negated errno.
    status: i32,
    /// The thaw's report, or the step that failed. Valid until the next call.
    text: *const u8,
    text_length: usize,
}

static OUTPUT_TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Makes the calls into the C library, which are safe only while every thread runs.
fn capture_main_thread() -> Result<Registration> {
    LazyLock::force(&vdso::ORIGINAL);
    LazyLock::force(&HAS_DETAILED_FDINFO);
    let layout = THREAD_LAYOUT
        .as_ref()
        .ok_or(Errno::NOTSUP)
        .context("find the C library's thread id field")?;
    Ok(Registration::capture(layout))
}

/// Takes a checkpoint. See the crate's documentation.
///
/// # Safety
///
/// The caller must be the process's main thread, must own `socket`, and must pass an array of the given
/// length. A thawed process does not have the omitted descriptors.
#[cfg_attr(feature = "shared-library", unsafe(no_mangle))]
pub unsafe extern "C" fn take_checkpoint(arguments: &Arguments) -> Output {
    let mut text = OUTPUT_TEXT.lock().unwrap_or_else(PoisonError::into_inner);
    // With nothing allocated, the arena starts again.
    *text = Vec::new();
    // SAFETY: guaranteed by the caller.
    let (socket, pause, descriptors) = unsafe {
        (
            OwnedFd::from_raw_fd(arguments.socket),
            (arguments.pause >= 0).then(|| BorrowedFd::borrow_raw(arguments.pause)),
            std::slice::from_raw_parts(arguments.descriptors, arguments.list_lengths.iter().sum()),
        )
    };
    let (omitted, rest) = descriptors.split_at(arguments.list_lengths[0]);
    let (appendable, held) = rest.split_at(arguments.list_lengths[1]);
    let roles = Roles {
        server_streams: arguments.server_streams,
        omitted: &[omitted, &[arguments.socket]].concat(),
        appendable,
        held,
    };
    let status;
    (status, *text) = match capture_main_thread()
        .and_then(|main_thread| frozen::take_checkpoint(socket, pause, &roles, main_thread))
    {
        Ok(None) => (0, Vec::new()),
        Ok(Some(report)) => (1, report.0),
        Err(error) => (-error.errno.raw_os_error(), error.step.into_bytes()),
    };
    Output {
        status,
        text: text.as_ptr(),
        text_length: text.len(),
    }
}

/// Replaces the process with the image that the server sends on `socket`.
///
/// # Safety
///
/// The process must have one thread, and must own `socket`.
#[cfg_attr(feature = "shared-library", unsafe(no_mangle))]
pub unsafe extern "C" fn load_image(socket: RawFd) -> ! {
    let main_thread =
        capture_main_thread().unwrap_or_else(|error| exit_process(error.errno.raw_os_error()));
    // SAFETY: guaranteed by the caller.
    image::run_loader(unsafe { OwnedFd::from_raw_fd(socket) }, &main_thread)
}
