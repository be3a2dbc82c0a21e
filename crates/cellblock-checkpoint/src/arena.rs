//! The shared library's allocator: a bump allocator that takes no lock and never calls `malloc`.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Address space only. It holds the descriptor table, including the unread content of pipes.
const CAPACITY: usize = 64 << 20;

struct Arena {
    base: AtomicUsize,
    used_bytes: AtomicUsize,
    allocation_count: AtomicUsize,
}

#[global_allocator]
static ARENA: Arena = Arena {
    base: AtomicUsize::new(0),
    used_bytes: AtomicUsize::new(0),
    allocation_count: AtomicUsize::new(0),
};

// SAFETY: only the kernel's main thread allocates in this library, and an address is reused only
// when no allocation is live.
unsafe impl GlobalAlloc for Arena {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if self.base.load(Relaxed) == 0 {
            let (protection, flags) = (
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::NORESERVE,
            );
            // SAFETY: Linux chooses the address, so no mapping is replaced.
            match unsafe { mmap_anonymous(null_mut(), CAPACITY, protection, flags) } {
                Ok(base) => self.base.store(base as usize, Relaxed),
                Err(_) => return null_mut(),
            }
        }
        let offset = self
            .used_bytes
            .load(Relaxed)
            .next_multiple_of(layout.align());
        if layout.size() > CAPACITY.saturating_sub(offset) {
            return null_mut();
        }
        self.used_bytes.store(offset + layout.size(), Relaxed);
        self.allocation_count.fetch_add(1, Relaxed);
        (self.base.load(Relaxed) + offset) as *mut u8
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let offset = pointer as usize - self.base.load(Relaxed);
        if self.allocation_count.fetch_sub(1, Relaxed) == 1 {
            self.used_bytes.store(0, Relaxed);
        } else if offset + layout.size() == self.used_bytes.load(Relaxed) {
            self.used_bytes.store(offset, Relaxed);
        }
    }
}
