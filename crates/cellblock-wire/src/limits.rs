//! Size limits for a kernel's messages.

/// The maximum size of a message's header, and of its parent header.
pub const MAX_HEADER_BYTES: usize = 64 * 1024;

/// The maximum size and part count of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub message_bytes: usize,
    pub message_parts: usize,
}

impl Limits {
    pub(crate) const UNLIMITED: Self = Self {
        message_bytes: usize::MAX,
        message_parts: usize::MAX,
    };
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_bytes: 64 * 1024 * 1024,
            message_parts: 1024,
        }
    }
}
