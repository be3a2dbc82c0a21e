//! Converts a pipe's bytes to text.

use encoding_rs::{Decoder, UTF_8};

/// A streaming UTF-8 decoder that allocates its output. Invalid bytes become U+FFFD.
pub struct Utf8Decoder(Decoder);

impl Default for Utf8Decoder {
    fn default() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }
}

impl Utf8Decoder {
    pub fn decode(&mut self, chunk: &[u8]) -> String {
        self.decode_chunk(chunk, false)
    }

    /// Returns U+FFFD if the last character is incomplete, and resets the decoder.
    pub fn finish(&mut self) -> String {
        std::mem::take(self).decode_chunk(&[], true)
    }

    fn decode_chunk(&mut self, chunk: &[u8], is_last: bool) -> String {
        let capacity = self.0.max_utf8_buffer_length(chunk.len());
        let mut text = String::with_capacity(capacity.expect("a chunk fits in memory"));
        let _ = self.0.decode_to_string(chunk, &mut text, is_last);
        // The worst-case capacity is three times the length, and event logs retain the text.
        text.shrink_to_fit();
        text
    }
}
