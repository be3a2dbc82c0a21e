//! One displayed object, in each of its MIME types.

use memchr::memmem;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::bundle::{estimate_entry_bytes, for_each_text};
use super::truncation::truncate_middle;
use super::{Bundle, SharedJson};
use cellblock_model::ansi::strip_ansi;

/// A larger display loses the MIME types that do not fit.
pub const MAX_DISPLAY_BYTES: usize = 32 * 1024 * 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Display {
    pub data: Bundle,
    pub metadata: Bundle,
    /// The name by which the kernel can update it.
    pub display_id: Option<String>,
    /// Set when this is the value of the cell's last expression.
    pub execution_count: Option<u64>,
}

impl Display {
    pub fn bytes(&self) -> usize {
        self.data.bytes() + self.metadata.bytes() + self.display_id.as_ref().map_or(0, String::len)
    }

    /// Converts each value of a non-JSON type to a string. `text/plain` is stripped of ANSI sequences
    /// and truncated to `max_text_bytes`. Returns the number of omitted bytes.
    pub(super) fn normalize(&mut self, max_text_bytes: usize) -> usize {
        let mut omitted_bytes = 0;
        self.data = self.data.filter_map(|mime_type, value| {
            if is_json(mime_type) || is_normalized(mime_type, value) {
                return Some(value.clone());
            }
            let mut text = join_lines(value)?;
            if mime_type == "text/plain" {
                text = strip_ansi(text);
                omitted_bytes += truncate_middle(&mut text, max_text_bytes);
            } else if is_base64(mime_type) && text.contains('\n') {
                text.retain(|character| !character.is_ascii_whitespace());
            }
            to_raw_value(&text).ok().map(SharedJson::new)
        });

        if self.bytes() > MAX_DISPLAY_BYTES {
            let mut remaining_bytes = MAX_DISPLAY_BYTES;
            let mut keep_if_within_limit = |key: &str, value: &SharedJson| {
                let Some(rest) = remaining_bytes.checked_sub(estimate_entry_bytes(key, value))
                else {
                    omitted_bytes += value.get().len();
                    return None;
                };
                remaining_bytes = rest;
                Some(value.clone())
            };
            self.data = self.data.filter_map(&mut keep_if_within_limit);
            self.metadata = self.metadata.filter_map(&mut keep_if_within_limit);
        }
        omitted_bytes
    }
}

/// Kernels may send a text as the list of its lines.
fn join_lines(value: &RawValue) -> Option<String> {
    (value.get() != "null").then(|| {
        let mut text = String::new();
        for_each_text(value, |line| text += &line);
        text
    })
}

/// Whether `value` is a string that needs no change. This avoids parsing it.
fn is_normalized(mime_type: &str, value: &RawValue) -> bool {
    let json = value.get();
    let is_wrapped = || is_base64(mime_type) && memmem::find(json.as_bytes(), b"\\n").is_some();
    json.starts_with('"') && mime_type != "text/plain" && !is_wrapped()
}

fn is_json(mime_type: &str) -> bool {
    mime_type
        .strip_prefix("application/")
        .is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
}

fn is_base64(mime_type: &str) -> bool {
    match mime_type.split_once('/') {
        Some(("image", subtype)) => subtype != "svg+xml",
        Some(("audio" | "video", _) | ("application", "pdf" | "octet-stream")) => true,
        _ => false,
    }
}
