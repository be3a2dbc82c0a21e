//! Freezes a copy of the calling process, with its threads, and thaws that copy on request.
//!
//! A kernel loads this crate as a shared library and calls [`take_checkpoint`] between cells:
//!
//! 1. [`threads`] stops every other thread in a signal handler, which leaves its registers on its stack.
//! 2. [`descriptors`] records the open descriptors.
//! 3. A raw `clone` copies the process. No at-fork handler runs, so the copy's memory is unchanged.
//! 4. The copy closes its descriptors and serves the server's requests ([`protocol`]) in [`frozen`].
//!    It can fork a process that recreates the descriptors and threads, or expose its memory as an
//!    [`image`].
//!
//! A stopped thread may hold any lock of the C library, including `malloc`'s. Between steps 1 and the
//! end of a thaw, this crate therefore makes raw system calls only, and allocates from its own arena.

#![expect(
    unsafe_code,
    reason = "this crate manipulates threads, stacks and mappings"
)]

mod arch;
#[cfg(feature = "shared-library")]
mod arena;
mod connection;
mod descriptors;
mod error;
mod exports;
mod frozen;
mod ids;
mod image;
mod procfs;
pub mod protocol;
mod report;
mod syscall;
mod threads;
mod timers;
mod vdso;

pub use exports::{Arguments, Output, load_image, take_checkpoint};

/// This crate, built as the shared library.
#[cfg(not(feature = "shared-library"))]
pub const SHARED_LIBRARY: &[u8] = include_bytes!(env!("SHARED_LIBRARY_PATH"));
