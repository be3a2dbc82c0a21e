//! What the C library has registered with Linux for one thread.

use std::ffi::CStr;
use std::sync::LazyLock;

use crate::arch;
use crate::syscall::{get_thread_id, syscall};

const RSEQ_MINIMUM_BYTES: usize = 32;
const RSEQ_FLAG_UNREGISTER: usize = 1;

/// Offsets from the thread pointer, which are the same in every thread.
pub(crate) struct ThreadLayout {
    thread_id_offset: isize,
    /// The offset and size of the `struct rseq`, if the C library registers one.
    rseq: Option<(isize, usize)>,
}

/// Evaluating it calls `dlsym`, so it must be forced before any thread is stopped.
pub(crate) static THREAD_LAYOUT: LazyLock<Option<ThreadLayout>> =
    LazyLock::new(ThreadLayout::detect);

/// # Safety
///
/// The symbol, if it exists, must hold a `T`.
unsafe fn read_symbol<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())
            .cast::<T>()
            .as_ref()
            .copied()
    }
}

impl ThreadLayout {
    fn detect() -> Option<Self> {
        let mut address = 0usize;
        // SAFETY: Linux stores one pointer. glibc describes the field for debuggers as (bits, count,
        // offset), and declares the two rseq symbols with these types.
        unsafe {
            // gVisor, and Linux without CONFIG_CHECKPOINT_RESTORE, lack this call.
            if syscall!(SYS_prctl, libc::PR_GET_TID_ADDRESS, &raw mut address).is_err() {
                let [_, _, offset] = read_symbol::<[u32; 3]>(c"_thread_db_pthread_tid")?;
                address = libc::pthread_self() as usize + offset as usize;
            }
            let rseq_bytes = read_symbol::<u32>(c"__rseq_size").filter(|size| *size > 0);
            Some(Self {
                thread_id_offset: address.wrapping_sub(arch::get_thread_pointer()) as isize,
                rseq: read_symbol(c"__rseq_offset")
                    .zip(rseq_bytes.map(|size| RSEQ_MINIMUM_BYTES.max(size as usize))),
            })
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) thread_id: u32,
    pub(crate) thread_pointer: usize,
    /// The C library's copy of the id, which Linux clears when the thread exits.
    pub(crate) thread_id_address: usize,
    /// The address and size of each of these.
    robust_list: (usize, usize),
    rseq: Option<(usize, usize)>,
    name: [u8; 16],
}

impl Registration {
    /// Describes the calling thread. It is safe in a signal handler.
    pub(crate) fn capture(layout: &ThreadLayout) -> Self {
        let thread_pointer = arch::get_thread_pointer();
        let (mut robust_list, mut name) = ((0, 0), [0; 16]);
        // SAFETY: Linux stores two words, and a name of up to 16 bytes.
        unsafe {
            let _ = syscall!(
                SYS_get_robust_list,
                0,
                &raw mut robust_list.0,
                &raw mut robust_list.1
            );
            let _ = syscall!(SYS_prctl, libc::PR_GET_NAME, &raw mut name);
        }
        Self {
            thread_id: get_thread_id(),
            thread_pointer,
            thread_id_address: thread_pointer.wrapping_add_signed(layout.thread_id_offset),
            robust_list,
            rseq: layout
                .rseq
                .map(|(offset, size)| (thread_pointer.wrapping_add_signed(offset), size)),
            name,
        }
    }

    /// Registers the calling task, which takes the captured thread's place. Each call may fail
    /// harmlessly: a fork inherits its rseq area, and gVisor has none.
    pub(crate) fn restore(&self) {
        // SAFETY: the addresses are in the thread control block that the task now owns.
        unsafe {
            let _ = syscall!(SYS_set_robust_list, self.robust_list.0, self.robust_list.1);
            let _ = syscall!(SYS_prctl, libc::PR_SET_NAME, self.name.as_ptr());
        }
        self.call_rseq(0);
    }

    /// Stops Linux from writing to the calling thread's control block, which is about to be replaced.
    pub(crate) fn unregister(&self) {
        // SAFETY: null addresses only clear the registrations.
        unsafe {
            let _ = syscall!(SYS_set_tid_address, 0);
            let _ = syscall!(SYS_set_robust_list, 0, self.robust_list.1);
        }
        self.call_rseq(RSEQ_FLAG_UNREGISTER);
    }

    fn call_rseq(&self, flags: usize) {
        if let Some((address, size)) = self.rseq {
            // SAFETY: this is the area that the C library reserves in each thread.
            let _ = unsafe { syscall!(SYS_rseq, address, size, flags, arch::RSEQ_SIGNATURE) };
        }
    }
}
