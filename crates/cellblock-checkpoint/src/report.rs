//! What a thaw could not bring back as it was. The kernel's Python code names the variables concerned.

use std::os::fd::RawFd;

#[derive(Clone, Copy)]
pub(crate) enum Difference {
    /// The file has changed. Its descriptor fails every read and write.
    FileChanged,
    /// As [`Self::FileChanged`], and the process held a lock on it.
    LockedFileChanged,
    /// The file is gone, or cannot be opened. Its descriptor fails every read and write.
    FileMissing,
    /// The file has been deleted or replaced, and the descriptor reads its old content.
    FileUnlinked,
    /// The file has grown, and the descriptor is at its new end.
    FileAppended,
    LockTaken,
    /// The other end was outside the process. The descriptor now reads end-of-file.
    Disconnected,
    /// A mapped file or the working directory is gone.
    PathMissing,
    /// `timer_create`'s timers are not recreated.
    PosixTimers,
    /// The copy has shared its `MAP_SHARED` memory with a kernel, which may have written to it.
    SharedMemory,
    /// The server asks the kernel to end its Python threads, because they made an earlier thaw fail.
    EndThreads,
}

/// For each difference, three fields that each end with a NUL: its name, a descriptor or -1, and a path.
#[derive(Clone, Default)]
pub(crate) struct Report(pub(crate) Vec<u8>);

impl Report {
    pub(crate) fn add(&mut self, difference: Difference, number: RawFd, path: &[u8]) {
        let name = match difference {
            Difference::FileChanged => "file_changed",
            Difference::LockedFileChanged => "locked_file_changed",
            Difference::FileMissing => "file_missing",
            Difference::FileUnlinked => "file_unlinked",
            Difference::FileAppended => "file_appended",
            Difference::LockTaken => "lock_taken",
            Difference::Disconnected => "disconnected",
            Difference::PathMissing => "path_missing",
            Difference::PosixTimers => "posix_timers",
            Difference::SharedMemory => "shared_memory",
            Difference::EndThreads => "end_threads",
        };
        self.0.extend(
            format!("{name}\0{number}\0")
                .bytes()
                .chain(path.iter().copied())
                .chain([0]),
        );
    }
}
