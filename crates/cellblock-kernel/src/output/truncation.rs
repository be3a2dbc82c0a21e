//! Truncates a text to its head and tail, with a marker between them.

/// The part of a limit that is reserved for the marker, which is never longer.
pub(super) const MAX_MARKER_BYTES: usize = 48;

pub(super) fn format_marker(amount: usize, unit: &str) -> String {
    format!("\n[... {amount} {unit} left out ...]\n")
}

/// Truncates `text` to `limit` bytes, and returns the number of omitted bytes.
pub(super) fn truncate_middle(text: &mut String, limit: usize) -> usize {
    if text.len() <= limit {
        return 0;
    }
    let mut bounded = BoundedText::new(limit);
    bounded.push(text.as_bytes());
    let parts = bounded.split();
    *text = [
        parts.head,
        &format_marker(parts.omitted_bytes, "bytes"),
        parts.tail,
    ]
    .concat();
    parts.omitted_bytes
}

/// The head and tail of a UTF-8 text of any length, in O(`limit`) memory.
#[derive(Clone, Debug)]
pub(super) struct BoundedText {
    limit: usize,
    length: usize,
    /// The first half of the limit. It may end within a character.
    head: Vec<u8>,
    /// The latest bytes after the head. It is trimmed only when it reaches twice `limit / 2`.
    tail: Vec<u8>,
}

pub(super) struct HeadAndTail<'a> {
    pub(super) head: &'a str,
    pub(super) omitted_bytes: usize,
    pub(super) tail: &'a str,
}

impl BoundedText {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            length: 0,
            head: Vec::new(),
            tail: Vec::new(),
        }
    }

    /// The length of all that was pushed.
    pub(super) fn len(&self) -> usize {
        self.length
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        let (head, rest) = bytes.split_at(bytes.len().min(self.limit / 2 - self.head.len()));
        self.head.extend_from_slice(head);

        let tail_limit = self.limit.div_ceil(2);
        let rest = &rest[rest.len().saturating_sub(tail_limit)..];
        if self.tail.len() + rest.len() > self.limit {
            self.tail.drain(..self.tail.len() + rest.len() - tail_limit);
        }
        self.tail.extend_from_slice(rest);
    }

    /// Moves `other`, which has the same limit, to the end of this text.
    pub(super) fn append(&mut self, other: &mut Self) {
        let length = self.length + other.length;
        self.push(&other.head);
        // If `other` is truncated, its tail is long enough to replace this tail entirely.
        self.push(&other.tail);
        self.length = length;
        other.clear();
    }

    pub(super) fn clear(&mut self) {
        self.length = 0;
        self.head.clear();
        self.tail.clear();
    }

    /// Finishes the text. If it is within the limit, `head` is all of it.
    pub(super) fn split(&mut self) -> HeadAndTail<'_> {
        let mut tail_length = 0;
        if self.length <= self.limit {
            self.head.append(&mut self.tail);
        } else {
            tail_length = self.limit.div_ceil(2).saturating_sub(MAX_MARKER_BYTES);
        }
        let head = trim_partial_characters(&self.head);
        let tail = trim_partial_characters(&self.tail[self.tail.len() - tail_length..]);
        HeadAndTail {
            head,
            omitted_bytes: self.length - head.len() - tail.len(),
            tail,
        }
    }
}

/// Decodes a slice of UTF-8 text, without the partial characters at either end.
fn trim_partial_characters(bytes: &[u8]) -> &str {
    let mut chunks = bytes.utf8_chunks().map(|chunk| chunk.valid());
    chunks.find(|text| !text.is_empty()).unwrap_or_default()
}
