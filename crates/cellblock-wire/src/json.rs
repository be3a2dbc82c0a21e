//! Normalizes a kernel's bytes into JSON that is safe to store, parse and forward.
//!
//! The text is never parsed into a tree, so numbers keep all their digits.

use encoding_rs::UTF_8;
use memchr::memchr2;
use serde_json::value::RawValue;

use crate::Violation;

/// Below serde_json's recursion limit of 128, so that a kernel's JSON can be nested in other
/// values.
const MAX_DEPTH: usize = 100;
/// Further truncated values become `null`, so that placeholders cannot inflate a small message.
const MAX_PLACEHOLDERS: usize = 1000;

/// What Python writes for floats that JSON cannot express.
const NON_FINITE_LITERALS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// The length of `\uXXXX`.
const ESCAPE_BYTES: usize = 6;

/// Invalid UTF-8 and lone surrogates become U+FFFD. `NaN` and `Infinity` become `null`. An array or
/// object deeper than `MAX_DEPTH` becomes a placeholder string. Line breaks between tokens become
/// spaces, so the JSON fits in one line of an event stream. An optional `\uXXXX` escape becomes its
/// character, which is smaller and faster to parse.
pub(crate) fn validate(bytes: &[u8]) -> Result<Box<RawValue>, Violation> {
    let (text, _) = UTF_8.decode_without_bom_handling(bytes);
    let scanner = Scanner {
        text: &text,
        position: 0,
        repaired: String::with_capacity(text.len()),
        copied: 0,
        truncation_count: 0,
    };
    Ok(RawValue::from_string(scanner.repair())?)
}

/// Tracks only strings and brackets. serde_json validates the rest of the grammar.
struct Scanner<'a> {
    text: &'a str,
    position: usize,
    repaired: String,
    /// The offset in `text` up to which `repaired` is complete.
    copied: usize,
    truncation_count: usize,
}

impl<'a> Scanner<'a> {
    fn repair(mut self) -> String {
        let mut depth = 0_usize;
        while let rest @ [byte, ..] = self.rest() {
            if matches!(byte, b'N' | b'I' | b'-')
                && let Some(word) = NON_FINITE_LITERALS
                    .iter()
                    .find(|word| rest.starts_with(word.as_bytes()))
            {
                self.replace(word.len(), "null");
                continue;
            }
            if matches!(byte, b'\n' | b'\r') {
                self.replace(1, " ");
                continue;
            }
            self.position += 1;
            match byte {
                b'"' => self.finish_string(),
                b'[' | b'{' if depth == MAX_DEPTH => self.truncate_value(),
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        self.repaired.push_str(&self.text[self.copied..]);
        self.repaired
    }

    /// Replaces the array or object whose opening bracket was just consumed.
    fn truncate_value(&mut self) {
        self.position -= 1;
        self.truncation_count += 1;
        let placeholder = match self.truncation_count {
            ..=MAX_PLACEHOLDERS => {
                &format!("\"[... nested more than {MAX_DEPTH} levels deep, and left out ...]\"")
            }
            _ => "null",
        };
        self.replace(measure_nested_value(self.rest()), placeholder);
    }

    fn finish_string(&mut self) {
        while let Some(offset) = memchr2(b'"', b'\\', self.rest()) {
            self.position += offset;
            match self.rest() {
                [b'"', ..] => return self.position += 1,
                [_, b'u', ..] => self.decode_escape(),
                _ => self.position += 2,
            }
        }
        self.position = self.text.len();
    }

    /// Replaces the `\uXXXX` escape or surrogate pair at the current position with its character.
    fn decode_escape(&mut self) {
        let units = (0..2).map_while(|index| self.parse_escaped_unit(index * ESCAPE_BYTES));
        let Some(decoded) = char::decode_utf16(units).next() else {
            // The escape is malformed, which serde_json will report.
            return self.position += 2;
        };
        let character = decoded.unwrap_or(char::REPLACEMENT_CHARACTER);
        let length = character.len_utf16() * ESCAPE_BYTES;
        match character {
            ..' ' | '"' | '\\' => self.position += length,
            _ => self.replace(length, character.encode_utf8(&mut [0; 4])),
        }
    }

    /// Returns the UTF-16 code unit of the `\uXXXX` escape at `offset` from the current position.
    fn parse_escaped_unit(&self, offset: usize) -> Option<u16> {
        let escape = self.rest().get(offset..offset + ESCAPE_BYTES)?;
        let mut unit = [0; 2];
        hex::decode_to_slice(escape.strip_prefix(b"\\u")?, &mut unit).ok()?;
        Some(u16::from_be_bytes(unit))
    }

    fn replace(&mut self, length: usize, replacement: &str) {
        self.repaired
            .push_str(&self.text[self.copied..self.position]);
        self.repaired.push_str(replacement);
        self.position += length;
        self.copied = self.position;
    }

    fn rest(&self) -> &'a [u8] {
        self.text
            .as_bytes()
            .get(self.position..)
            .unwrap_or_default()
    }
}

/// Returns the length of the array or object at the start of `json`, or `json.len()` if it is not
/// closed.
fn measure_nested_value(json: &[u8]) -> usize {
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = json.iter().enumerate();
    while let Some((position, byte)) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) if depth == 1 => return position + 1,
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
    }
    json.len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn repair_json(json: impl AsRef<[u8]>) -> String {
        validate(json.as_ref()).unwrap().get().to_owned()
    }

    #[test]
    fn repairs_what_stock_kernels_emit() {
        assert_eq!(repair_json("[1,\r\n2]"), "[1,  2]");
        assert_eq!(repair_json(r#""\u00E9\ud83d\ude00""#), "\"é😀\"");
        assert_eq!(repair_json(b"\"a\x89b\""), "\"a\u{FFFD}b\"");
        assert_eq!(repair_json(r#""\ud83d!\uDE00""#), "\"\u{FFFD}!\u{FFFD}\"");
        assert_eq!(
            repair_json("[NaN,-Infinity,Infinity,-1,1180591620717411303424]"),
            "[null,null,null,-1,1180591620717411303424]"
        );
    }

    #[test]
    fn preserves_valid_json() {
        let json = format!(r#"["NaN \"{}", "\\ud83d", "\\/\u001b"]"#, "[".repeat(500));
        assert_eq!(repair_json(&json), json);
    }

    fn nest_json(depth: usize, inner: &str) -> String {
        "[".repeat(depth) + inner + &"]".repeat(depth)
    }

    #[test]
    fn truncates_values_below_max_depth() {
        assert_eq!(
            repair_json(nest_json(MAX_DEPTH, "1")),
            nest_json(MAX_DEPTH, "1")
        );
        let deeper = format!(r#"{{"]\"}}\\":{}}},2"#, nest_json(40_000, "NaN"));
        let cut = r#""[... nested more than 100 levels deep, and left out ...]",2"#;
        assert_eq!(
            repair_json(nest_json(MAX_DEPTH, &deeper)),
            nest_json(MAX_DEPTH, cut)
        );
        assert!(validate("[".repeat(40_000).as_bytes()).is_err());
    }

    #[test]
    fn many_truncations_do_not_inflate_a_message() {
        let json = nest_json(MAX_DEPTH, &["[]"; 100_000].join(","));
        assert!(repair_json(&json).len() < 2 * json.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn escapes_read_as_lossy_utf16(
            units in prop::collection::vec(prop_oneof![0xD7F0..0xE010_u16, 0..0x80_u16], 0..12),
        ) {
            let escapes: String = units.iter().map(|unit| format!("\\u{unit:04x}")).collect();
            let text: String = serde_json::from_str(&repair_json(format!("\"{escapes}\"")))?;
            prop_assert_eq!(text, String::from_utf16_lossy(&units));
        }

        #[test]
        fn accepted_json_parses(
            json in r#"\["(\\|\\ud83d|\\ude00|\\u|é|",|"|NaN|-|\[|\]){0,6}"?\]"#,
        ) {
            if let Ok(raw) = validate(json.as_bytes()) {
                serde_json::from_str::<Value>(raw.get())?;
            }
        }
    }
}
