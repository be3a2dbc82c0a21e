//! Renders outputs as one compact text, for a language model.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::bundle::to_text;
use super::traceback::format_short_traceback;
use super::truncation::{MAX_MARKER_BYTES, format_marker};
use super::{Bundle, Item, Outputs};

impl Outputs {
    /// Streams and displays in order, then the error, in at most `max_characters` characters.
    /// Half of them are reserved for the error, if it needs them.
    pub fn text(&self, max_characters: usize) -> String {
        let last_error = self.iter().rposition(|item| item.as_error().is_some());
        let mut body = String::new();
        for (index, item) in self.iter().enumerate() {
            match item {
                Item::Stream { text, .. } => body += text,
                Item::Display { display, .. } => body += &describe_display(&display.data),
                Item::Error(error) if Some(index) != last_error => {
                    body += &format_short_traceback(error)
                }
                Item::Error(_) => {}
            }
            if !body.is_empty() && !body.ends_with('\n') {
                body.push('\n');
            }
        }
        let Some(error) = self.error() else {
            return truncate_characters(body.trim_end_matches('\n'), max_characters);
        };
        let unused = max_characters.saturating_sub(body.chars().count());
        let error = truncate_characters(
            &format_short_traceback(error),
            unused.max(max_characters / 2),
        );
        truncate_characters(&body, max_characters - error.chars().count()) + &error
    }
}

/// The most readable form of a display, or a placeholder for an image or other binary content.
fn describe_display(data: &Bundle) -> String {
    let text = |mime_type| data.get(mime_type).map(|value| to_text(value));
    // Python's default repr, as in `<Figure size 640x480 with 1 Axes>`, has no useful content.
    let plain = text("text/plain");
    let is_opaque =
        |text: &&String| text.starts_with('<') && text.ends_with('>') && !text.contains('\n');
    let readable = text("text/markdown")
        .or_else(|| plain.as_ref().filter(|text| !is_opaque(text)).cloned())
        .or_else(|| text("application/json"))
        .or_else(|| text("text/latex"));

    let find_type =
        |predicate: fn(&str) -> bool| data.iter().find(|(mime_type, _)| predicate(mime_type));
    let image = find_type(|mime_type| mime_type.starts_with("image/")).map(|(mime_type, value)| {
        match read_png_size(value.get().trim_start_matches('"')) {
            Some((width, height)) => format!("[{mime_type} {width}x{height}]"),
            None => format!("[{mime_type}]"),
        }
    });
    match (readable, image) {
        (Some(readable), Some(image)) => format!("{readable}\n{image}"),
        (Some(only), None) | (None, Some(only)) => only,
        (None, None) => match find_type(|mime_type| mime_type != "text/plain") {
            Some((mime_type, _)) => format!("[{mime_type}]"),
            None => plain.unwrap_or_default(),
        },
    }
}

/// A PNG has its width and height in bytes 16 to 24, within the first 32 characters of base64.
fn read_png_size(base64: &str) -> Option<(u32, u32)> {
    let start = STANDARD.decode(base64.get(..32)?).ok()?;
    let read_u32 = |offset: usize| Some(u32::from_be_bytes(*start.get(offset..)?.first_chunk()?));
    read_u32(16)
        .zip(read_u32(20))
        .filter(|_| start.starts_with(b"\x89PNG"))
}

/// The head and tail of `text`, in at most `max_characters` characters.
fn truncate_characters(text: &str, max_characters: usize) -> String {
    let length = text.chars().count();
    if length <= max_characters {
        return text.to_owned();
    }
    let Some(retained) = max_characters.checked_sub(MAX_MARKER_BYTES) else {
        return text.chars().skip(length - max_characters).collect();
    };
    let mut truncated: String = text.chars().take(retained / 2).collect();
    truncated += &format_marker(length - retained, "characters");
    truncated.extend(text.chars().skip(length - retained.div_ceil(2)));
    truncated
}
