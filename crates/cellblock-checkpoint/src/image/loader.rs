//! Turns the calling process, which is already confined, into the process that an image describes.
//!
//! The server compares this process's memory with the image, and sends instructions for the
//! differences only. Pages that the two have in common stay shared with the template.

use std::os::fd::{AsFd, OwnedFd};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use super::memory;
use crate::connection::Connection;
use crate::descriptors::close_all_except;
use crate::error::{Context, Result};
use crate::protocol::{LOADER_BYTES, LOADER_SOCKET, PAGE_BYTES};
use crate::syscall::{exit_process, swap_signal_mask, syscall};
use crate::threads::Registration;

unsafe extern "C" {
    static cellblock_loader_start: u8;
    static cellblock_loader_end: u8;
}

/// The process must have one thread.
pub(crate) fn run_loader(socket: OwnedFd, main_thread: &Registration) -> ! {
    swap_signal_mask(u64::MAX);
    main_thread.unregister();
    let disabled_stack = libc::stack_t {
        ss_sp: std::ptr::null_mut(),
        ss_flags: libc::SS_DISABLE,
        ss_size: 0,
    };
    // SAFETY: the call reads one `stack_t`.
    let _ = unsafe { syscall!(SYS_sigaltstack, &raw const disabled_stack, 0) };
    let socket = close_all_except(socket, LOADER_SOCKET)
        .unwrap_or_else(|error| exit_process(error.errno.raw_os_error()));
    let connection = Connection(socket.as_fd());
    connection.send_greeting();
    let Some(address) = memory::serve_requests(connection) else {
        exit_process(0)
    };
    match map_interpreter(address) {
        Ok(interpret) => {
            connection.end_response();
            interpret()
        }
        Err(error) => {
            connection.send_error(&error);
            exit_process(1)
        }
    }
}

fn map_interpreter(address: usize) -> Result<extern "C" fn() -> !> {
    let (start, end) = (
        &raw const cellblock_loader_start,
        &raw const cellblock_loader_end,
    );
    let (protection, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::FIXED,
    );
    // SAFETY: the server chose a range that is free. The code between the two symbols is
    // position-independent, fits in a page, and never returns.
    unsafe {
        let mapping = mmap_anonymous(address as _, LOADER_BYTES, protection, flags)
            .context("map the loader")?;
        mapping
            .cast::<u8>()
            .copy_from(start, end as usize - start as usize);
        mprotect(
            mapping,
            PAGE_BYTES,
            MprotectFlags::READ | MprotectFlags::EXEC,
        )
        .context("protect the loader")?;
        Ok(std::mem::transmute::<
            *mut std::ffi::c_void,
            extern "C" fn() -> !,
        >(mapping))
    }
}
