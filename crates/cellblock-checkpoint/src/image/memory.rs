//! Serves the server's reads of this process's memory.
//!
//! The memory must not change between two requests, so nothing here allocates or writes to a static.
//! Only the stack below the caller's frame changes.

use std::ffi::CStr;
use std::os::fd::OwnedFd;

use rustix::mm::{Advice, MprotectFlags, madvise, mprotect};

use crate::connection::{Connection, Received};
use crate::procfs::open_for_reading;
use crate::protocol::{PAGE_BYTES, Request, hash_page, is_zero_page, page_flags};
use crate::syscall::exit_process;

const PAGES_PER_CHUNK: usize = 512;
const PAGEMAP_PRESENT: u64 = 1 << 63;
const PAGEMAP_SWAPPED: u64 = 1 << 62;
const PAGEMAP_FILE: u64 = 1 << 61;

/// Returns at `EndImage`, with None, or at `Load`, with its address.
pub(super) fn serve_requests(connection: Connection) -> Option<usize> {
    // gVisor has none.
    let pagemap = open_for_reading(c"/proc/self/pagemap").ok();
    loop {
        let Received {
            request,
            arguments: [first, length, flags],
            ..
        } = connection.receive_request();
        let range = PageRange {
            address: first,
            length,
            flags: flags as u64,
        };
        match request {
            Request::ListMappings => send_mappings(connection),
            Request::HashPages => {
                range.while_readable(|| range.send_hashes(connection, pagemap.as_ref()))
            }
            Request::ReadPages => range.while_readable(|| range.send_content(connection)),
            Request::StatFile => send_file_status(connection, first),
            Request::EndImage => return None,
            Request::Load => return Some(first),
            Request::Thaw | Request::BeginImage => exit_process(libc::EPROTO),
        }
        connection.end_response();
    }
}

fn send_mappings(connection: Connection) {
    let Ok(smaps) = open_for_reading(c"/proc/self/smaps") else {
        exit_process(libc::ENOENT)
    };
    let mut buffer = [0; 32 << 10];
    while let Ok(length @ 1..) = rustix::io::read(&smaps, &mut buffer) {
        connection.send_chunk(&buffer[..length]);
    }
}

fn send_file_status(connection: Connection, path_length: usize) {
    let mut buffer = [0; libc::PATH_MAX as usize + 1];
    connection.read_exact(&mut buffer[..path_length]);
    if let Ok(path) = CStr::from_bytes_until_nul(&buffer)
        && let Ok(status) = rustix::fs::stat(path)
    {
        connection.send_chunk(&[
            status.st_size as u64,
            status.st_mtime as u64,
            status.st_mtime_nsec,
            status.st_ino,
        ]);
    }
}

#[derive(Clone, Copy)]
struct PageRange {
    address: usize,
    length: usize,
    flags: u64,
}

impl PageRange {
    fn while_readable(self, read: impl FnOnce()) {
        let protection =
            MprotectFlags::from_bits_retain((self.flags & page_flags::PROTECTION) as u32);
        if protection.contains(MprotectFlags::READ) {
            return read();
        }
        // SAFETY: no other thread exists, and the protection is restored before this one continues.
        let protect = |protection| unsafe { mprotect(self.address as _, self.length, protection) };
        if let Err(errno) = protect(MprotectFlags::READ) {
            exit_process(errno.raw_os_error());
        }
        read();
        let _ = protect(protection);
    }

    fn send_hashes(self, connection: Connection, pagemap: Option<&OwnedFd>) {
        let end = self.address + self.length;
        for start in (self.address..end).step_by(PAGES_PER_CHUNK * PAGE_BYTES) {
            let page_count = PAGES_PER_CHUNK.min((end - start) / PAGE_BYTES);
            let mut entries = [PAGEMAP_PRESENT.to_ne_bytes(); PAGES_PER_CHUNK];
            if let Some(pagemap) = pagemap.filter(|_| self.flags & page_flags::WHOLE == 0) {
                let buffer = entries[..page_count].as_flattened_mut();
                if rustix::io::pread(pagemap, &mut *buffer, (start / PAGE_BYTES * 8) as u64)
                    != Ok(buffer.len())
                {
                    exit_process(libc::EIO);
                }
            }
            let (mut records, mut record_count) = ([[0u64; 3]; PAGES_PER_CHUNK], 0);
            for (index, entry) in entries[..page_count]
                .iter()
                .map(|entry| u64::from_ne_bytes(*entry))
                .enumerate()
            {
                let address = start + index * PAGE_BYTES;
                if entry & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED) == 0 || entry & PAGEMAP_FILE != 0 {
                    continue;
                }
                if self.flags & page_flags::WHOLE != 0 && !is_backed(address) {
                    continue;
                }
                // SAFETY: the server listed the range as mapped, and no other thread exists.
                let page = unsafe { std::slice::from_raw_parts(address as *const u8, PAGE_BYTES) };
                if self.flags & page_flags::FILE != 0 || !is_zero_page(page) {
                    let hash = hash_page(page);
                    records[record_count] = [address as u64, hash as u64, (hash >> 64) as u64];
                    record_count += 1;
                }
            }
            if record_count == 0 && pagemap.is_none() && self.flags & page_flags::ANONYMOUS != 0 {
                // SAFETY: the pages are all zeros, and will be again. gVisor allocated them to read them.
                let _ =
                    unsafe { madvise(start as _, page_count * PAGE_BYTES, Advice::LinuxDontNeed) };
            }
            connection.send_chunk(&records[..record_count]);
        }
    }

    /// A page beyond the end of a mapped file is sent as zeros.
    fn send_content(self, connection: Connection) {
        connection.write_all(&[self.length as u64]);
        let mut sent = connection.write_memory(self.address, self.length);
        // A failed write may include readable pages, so the rest is sent one page at a time.
        while sent < self.length {
            let length = PAGE_BYTES - sent % PAGE_BYTES;
            let written = connection.write_memory(self.address + sent, length);
            connection.write_all(&[0u8; PAGE_BYTES][written..length]);
            sent += length;
        }
    }
}

/// Whether reading the page is safe. Beyond the end of a mapped file it raises SIGBUS, while a system
/// call that reads it fails with EFAULT.
fn is_backed(address: usize) -> bool {
    // SAFETY: Linux only reads the word, and the zero timeout makes the wait return at once.
    let result = unsafe {
        crate::syscall::syscall!(
            SYS_futex,
            address,
            libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
            0x5a5a_5a5a,
            [0i64; 2].as_ptr()
        )
    };
    result != Err(rustix::io::Errno::FAULT)
}
