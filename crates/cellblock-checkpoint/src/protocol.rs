//! The protocol between the server and a frozen process, on a Unix stream socket.
//!
//! An image contains the release of this crate that wrote it, and that code serves the socket after
//! the image is resumed. **Later releases must keep speaking every [`VERSION`] that was released.**
//!
//! All integers are little-endian `u64` words. A frozen process first sends a response that holds
//! [`VERSION`] and its PID. Each request is [`REQUEST_WORDS`] words: a [`Request`] and its arguments.
//! Each response is a sequence of chunks (a length, then that many bytes) that ends with a length of
//! zero, or with a length that has [`ERROR_FLAG`] set, an errno and the name of the failed step.

pub const VERSION: u64 = 1;
pub const REQUEST_WORDS: usize = 4;
pub const ERROR_FLAG: u64 = 1 << 63;
pub const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// `(end_threads)`. Forks a process that continues from the checkpoint. Attached: its control socket, standard
    /// output and standard error. There is no response: the new process exchanges [`ThawMessage`]s
    /// on that control socket. If `end_threads` is 1, the kernel then ends its Python threads.
    Thaw = 1,
    /// `(save_dev_shm)`. Copies the state that Linux holds for the process into its memory, and
    /// enables the requests below. The response holds the address at which to resume, the range of
    /// the original vDSO, and the range of each shared mapping that the process maps again by itself.
    BeginImage,
    EndImage,
    /// The response is the content of `/proc/self/smaps`.
    ListMappings,
    /// `(address, length, flags)`. The response holds the address and the two words of the
    /// [`hash_page`] of each page that differs from its mapping's initial content.
    HashPages,
    /// `(address, length, flags)`. The response is that memory.
    ReadPages,
    /// `(length)`, followed by a path of that length. The response holds the file's size, the seconds
    /// and nanoseconds of its modification time, and its inode, or is empty if there is no such file.
    StatFile,
    /// `(address)`. Only a loader accepts it. The loader maps [`LOADER_BYTES`] at that address, sends
    /// an empty response, and from then on reads [`INSTRUCTION_WORDS`]-word instructions.
    Load,
}

impl Request {
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        use Request::*;
        let all = [
            Thaw,
            BeginImage,
            EndImage,
            ListMappings,
            HashPages,
            ReadPages,
            StatFile,
            Load,
        ];
        all.into_iter().find(|request| *request as u64 == word)
    }
}

/// The `flags` of [`Request::HashPages`] and [`Request::ReadPages`] are the mapping's `PROT_*` bits
/// and one of these.
pub mod page_flags {
    pub const PROTECTION: u64 = 0x7;
    /// Pages start as zeros.
    pub const ANONYMOUS: u64 = 0x100;
    /// Pages start with a file's content.
    pub const FILE: u64 = 0x200;
    /// Every page that is not all zeros is reported, whatever backs it.
    pub const WHOLE: u64 = 0x400;
}

/// Two words from a process that is being thawed: one of these, and a PID or thread id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThawMessage {
    /// Asks that the next task in the PID namespace get this id. The server responds with one byte,
    /// which is 1 if it can arrange that and 0 if not.
    RequestId = 1,
    /// The process has all its threads, and this PID. What follows on the socket is the kernel's.
    Done,
    /// The thaw failed with this errno.
    Failed,
}

/// The loader's code page, followed by its data: an instruction, then [`LOADER_BUFFER_OFFSET`].
pub const LOADER_BYTES: usize = 4 * PAGE_BYTES;
/// Where in the loader's mapping the server may store arguments of system calls.
pub const LOADER_BUFFER_OFFSET: usize = 2 * PAGE_BYTES;
/// A system call's number or an [`instruction`], six arguments, and 1 if a failure is to be ignored.
/// When an instruction fails, the loader exits with the errno as its code.
pub const INSTRUCTION_WORDS: usize = 8;
/// The loader's socket, which is its only open descriptor.
pub const LOADER_SOCKET: i32 = 0;

pub mod instruction {
    /// `(address, length)`, followed by that many bytes, which are stored at the address.
    pub const STORE: u64 = u64::MAX;
    /// `(resume address, loader address, vDSO address)`.
    pub const JUMP: u64 = u64::MAX - 1;
}

/// Identifies a page's content. It is not collision-resistant: never compare the hashes of pages that
/// come from different sessions.
pub fn hash_page(page: &[u8]) -> u128 {
    xxhash_rust::xxh3::xxh3_128(page)
}

pub fn is_zero_page(page: &[u8]) -> bool {
    page == [0; PAGE_BYTES]
}
