//! Replaces secrets with `[secret]` in text, in JSON and in streams.
//!
//! Text is searched twice: verbatim, and without its escape sequences and carriage returns. So a
//! secret that a program highlights in part is found, and the remaining text keeps its colours.

mod matcher;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_json::Value;
use serde_json::value::RawValue;

use self::matcher::{SecretMatcher, push_merged};
use crate::ansi::AnsiStripper;

const PLACEHOLDER: &str = "[secret]";
const RESET_STYLE: &str = "\x1b[0m";
/// Exceeds the longest pattern, so only an unbounded escape sequence or repetition reaches it.
const MAX_PENDING_BYTES: usize = 1 << 20;

/// A string, a number or a bracket.
static JSON_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*|[\[\]{}]"#).expect("the pattern is valid")
});

/// Clones share one automaton.
#[derive(Clone)]
pub struct Redactor(Arc<SecretMatcher>);

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self(Arc::new(SecretMatcher::new(secrets)))
    }

    pub fn redact_text(&self, text: &mut String) {
        if let Some(redacted) = self.try_redact(text) {
            *text = redacted;
        }
    }

    /// Returns `None` if `bytes` contains no secret.
    pub fn redact_bytes(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (mut redacted, mut copied) = (Vec::new(), 0);
        for range in self.0.find_matches(bytes) {
            redacted.extend_from_slice(&bytes[copied..range.start]);
            redacted.extend_from_slice(PLACEHOLDER.as_bytes());
            copied = range.end;
        }
        (copied > 0).then(|| [&redacted, &bytes[copied..]].concat())
    }

    /// Rewrites only the tokens that contain a secret, so other numbers keep their precision.
    /// Returns `None` if there is no such token.
    ///
    /// Keys that are nested at most `schema_depth` levels deep belong to a schema and are preserved,
    /// so that a secret such as `reason` cannot corrupt it. The top level has depth 1.
    pub fn redact_json(&self, json: &RawValue, schema_depth: usize) -> Option<Box<RawValue>> {
        let json = json.get();
        let (mut rewritten, mut copied) = (String::new(), 0);
        let mut depth = 0;
        for token in JSON_TOKEN.find_iter(json) {
            let is_key = || json[token.end()..].trim_start().starts_with(':');
            let text = match token.as_str() {
                "[" | "{" => {
                    depth += 1;
                    continue;
                }
                "]" | "}" => {
                    depth -= 1;
                    continue;
                }
                _ if depth <= schema_depth && is_key() => continue,
                // A string with a lone surrogate does not parse, and is searched verbatim.
                escaped if escaped.contains('\\') => {
                    serde_json::from_str(escaped).map_or(Cow::Borrowed(escaped), Cow::Owned)
                }
                plain => Cow::Borrowed(plain.trim_matches('"')),
            };
            if let Some(redacted) = self.try_redact(&text) {
                rewritten.push_str(&json[copied..token.start()]);
                rewritten.push_str(&Value::from(redacted).to_string());
                copied = token.end();
            }
        }
        (copied > 0).then(|| {
            RawValue::from_string(rewritten + &json[copied..]).expect("only tokens were replaced")
        })
    }

    fn try_redact(&self, text: &str) -> Option<String> {
        let visible = VisibleText::new(text, AnsiStripper::default());
        let ranges = self.find_matches(text, visible.as_ref());
        (!ranges.is_empty()).then(|| replace_ranges(text, &ranges))
    }

    fn find_matches(&self, text: &str, visible: Option<&VisibleText>) -> Vec<Range<usize>> {
        let mut ranges = self.0.find_matches(text.as_bytes());
        let Some(visible) = visible else {
            return ranges;
        };
        ranges.extend(
            (self.0.find_matches(visible.text.as_bytes()).into_iter()).map(|range| {
                visible.to_raw_offset(range.start)..visible.to_raw_offset(range.end - 1) + 1
            }),
        );
        ranges.sort_by_key(|range| range.end);
        let mut merged = Vec::new();
        for range in ranges {
            push_merged(&mut merged, range);
        }
        merged
    }

    /// The offset from which `text` may be the beginning of a secret, or its length.
    fn find_partial_match(&self, text: &str, visible: Option<&VisibleText>) -> usize {
        let verbatim = self.0.find_partial_match(text.as_bytes());
        let stripped = visible.and_then(|visible| {
            let offset = self.0.find_partial_match(visible.text.as_bytes());
            (offset < visible.text.len()).then(|| visible.to_raw_offset(offset))
        });
        verbatim.min(stripped.unwrap_or(verbatim))
    }
}

/// Redacts one stream across chunk boundaries. It buffers only what may be the start of a secret.
///
/// Each call takes the session's current [`Redactor`], which is `None` while it has no secrets.
#[derive(Default)]
pub struct StreamRedactor {
    pending: String,
    /// The escape-sequence state at the start of `pending`.
    stripper: AnsiStripper,
}

impl StreamRedactor {
    /// Returns the redacted text that later chunks can no longer affect.
    pub fn push(&mut self, redactor: Option<&Redactor>, chunk: String) -> String {
        match redactor {
            Some(redactor) => {
                self.pending += &chunk;
                self.drain(redactor, false)
            }
            None => chunk,
        }
    }

    /// Returns the buffered text, redacted. The stream can continue afterwards.
    pub fn flush(&mut self, redactor: Option<&Redactor>) -> String {
        redactor.map_or_default(|redactor| self.drain(redactor, true))
    }

    fn drain(&mut self, redactor: &Redactor, is_final: bool) -> String {
        let text = std::mem::take(&mut self.pending);
        let visible = VisibleText::new(&text, self.stripper);
        let mut ranges = redactor.find_matches(&text, visible.as_ref());
        let mut end = text.len();
        if !is_final {
            let partial = redactor.find_partial_match(&text, visible.as_ref());
            // A match that extends past that offset may still grow, so it is buffered whole.
            let open_match = ranges.iter().find(|range| range.end > partial);
            let pending_start = open_match.map_or(partial, |range| range.start.min(partial));
            if text.len() - pending_start <= MAX_PENDING_BYTES {
                end = pending_start;
            }
        }
        ranges.retain(|range| range.end <= end);
        let (complete, pending) = text.split_at(end);
        if visible.is_some() {
            complete
                .chars()
                .for_each(|character| _ = self.stripper.advance(character));
        }
        self.pending = pending.to_owned();
        replace_ranges(complete, &ranges)
    }
}

/// A text without its escape sequences and carriage returns.
struct VisibleText {
    text: String,
    /// For each contiguous run of characters, its offsets in `text` and in the raw text.
    runs: Vec<(usize, usize)>,
}

impl VisibleText {
    /// Returns `None` if it would equal `raw`.
    fn new(raw: &str, mut stripper: AnsiStripper) -> Option<Self> {
        if stripper.is_plain_text(raw) && !raw.contains('\r') {
            return None;
        }
        let (mut text, mut runs, mut was_visible) = (String::new(), Vec::new(), false);
        for (offset, character) in raw.char_indices() {
            let is_visible = stripper.advance(character) && character != '\r';
            if is_visible && !was_visible {
                runs.push((text.len(), offset));
            }
            text.extend(is_visible.then_some(character));
            was_visible = is_visible;
        }
        Some(Self { text, runs })
    }

    /// Requires `offset < self.text.len()`.
    fn to_raw_offset(&self, offset: usize) -> usize {
        let index = self.runs.partition_point(|&(start, _)| start <= offset) - 1;
        let (start, raw_start) = self.runs[index];
        raw_start + offset - start
    }
}

fn replace_ranges(text: &str, ranges: &[Range<usize>]) -> String {
    let (mut redacted, mut copied) = (String::with_capacity(text.len()), 0);
    for range in ranges {
        redacted.extend([&text[copied..range.start], PLACEHOLDER]);
        // The sequence that ends a highlight may be among those removed.
        if text[range.clone()].contains("\x1b[") {
            redacted += RESET_STYLE;
        }
        copied = range.end;
    }
    redacted + &text[copied..]
}
