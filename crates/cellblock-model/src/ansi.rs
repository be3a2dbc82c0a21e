//! Removes terminal escape sequences (ECMA-48), including those split across chunks.
//!
//! anstream's `StripStr` cannot be used: it discards its state for a sequence that ends a chunk.

pub(crate) const ESCAPE: char = '\x1b';

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AnsiStripper {
    #[default]
    Text,
    AfterEscape,
    /// In a sequence such as `ESC ( B`.
    Intermediate,
    /// After `ESC [` (CSI): a colour or a cursor movement.
    Control,
    /// After `ESC ]` (OSC) or another control string: a window title or a hyperlink's URL.
    Command,
}

impl AnsiStripper {
    pub fn strip(&mut self, chunk: String) -> String {
        if self.is_plain_text(&chunk) {
            return chunk;
        }
        let mut text = String::with_capacity(chunk.len());
        text.extend(chunk.chars().filter(|&character| self.advance(character)));
        text
    }

    /// Whether no character of `chunk` belongs to an escape sequence.
    pub(crate) fn is_plain_text(self, chunk: &str) -> bool {
        self == Self::Text && !chunk.contains(ESCAPE)
    }

    /// Consumes `character`, and returns whether it is text rather than part of a sequence.
    ///
    /// A newline, or any character that is invalid in the current sequence, terminates it and is
    /// text. So a stray `ESC` in binary data removes at most the rest of its line.
    pub(crate) fn advance(&mut self, character: char) -> bool {
        *self = match (*self, character) {
            (_, ESCAPE) => Self::AfterEscape,
            (Self::AfterEscape, '[') | (Self::Control, ' '..='?') => Self::Control,
            (Self::AfterEscape, ']' | 'P' | 'X' | '^' | '_') => Self::Command,
            (Self::AfterEscape | Self::Intermediate, ' '..='/') => Self::Intermediate,
            (Self::AfterEscape | Self::Intermediate | Self::Control, '0'..='~')
            | (Self::Command, '\x07') => Self::Text,
            (Self::Command, _) if character != '\n' => Self::Command,
            _ => {
                *self = Self::Text;
                return true;
            }
        };
        false
    }
}

pub fn strip_ansi(text: String) -> String {
    AnsiStripper::default().strip(text)
}
