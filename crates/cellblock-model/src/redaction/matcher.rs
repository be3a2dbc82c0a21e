//! Finds the encoded forms of secrets in bytes.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::contiguous::NFA;
use aho_corasick::{Anchored, Input};

/// Redacting a shorter value would corrupt ordinary text.
const MIN_PATTERN_BYTES: usize = 6;

pub(super) struct SecretMatcher {
    /// A DFA would take up to a kilobyte for each byte of a secret.
    automaton: NFA,
    start: StateID,
}

impl SecretMatcher {
    pub(super) fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let is_long_enough = |text: &&str| text.len() >= MIN_PATTERN_BYTES;
        let mut patterns = BTreeSet::new();
        for secret in secrets {
            // Each line is a pattern, since tracebacks, `repr` and `\r` folding change the separators.
            let lines = secret.split(['\r', '\n']).map(str::trim);
            patterns.extend(lines.filter(is_long_enough).flat_map(encode_line));
            // A key inside a JSON document has `\n` escapes as its separators.
            let segments = secret.split(r"\n").chain([secret]);
            patterns.extend(segments.filter(is_long_enough).map(str::to_owned));
        }
        let automaton = NFA::new(patterns).expect("the size of secrets is limited");
        let start = automaton.start_state(Anchored::No);
        Self {
            start: start.expect("an NFA supports unanchored searches"),
            automaton,
        }
    }

    /// The ranges that secrets cover, in order. Overlapping matches are merged.
    pub(super) fn find_matches(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        // `try_find` uses a prefilter, and most input has no match.
        if let Ok(None) = self.automaton.try_find(&Input::new(bytes)) {
            return ranges;
        }
        let mut state = self.start;
        for (end, &byte) in (1..).zip(bytes) {
            state = self.automaton.next_state(Anchored::No, state, byte);
            if self.automaton.is_match(state) {
                let longest = self.automaton.match_pattern(state, 0);
                push_merged(&mut ranges, end - self.automaton.pattern_len(longest)..end);
            }
        }
        ranges
    }

    /// The offset of the longest suffix of `bytes` that is a prefix of a pattern.
    pub(super) fn find_partial_match(&self, bytes: &[u8]) -> usize {
        let scan_suffix = |length: usize| {
            let advance = |state, &byte| self.automaton.next_state(Anchored::No, state, byte);
            bytes[bytes.len() - length..]
                .iter()
                .fold(self.start, advance)
        };
        // The final state represents that suffix, but the automaton does not expose its length.
        // It is the shortest suffix that reaches the same state: find it by exponential search.
        let max_length = bytes.len().min(self.automaton.max_pattern_len());
        let final_state = scan_suffix(max_length);
        let (mut low, mut high) = (0, max_length);
        while low < high {
            let length = (2 * low).min(low.midpoint(high));
            if scan_suffix(length) == final_state {
                high = length;
            } else {
                low = length + 1;
            }
        }
        bytes.len() - low
    }
}

/// Appends `range`, merged with those that it overlaps. Requires ranges in the order of their ends.
pub(super) fn push_merged(ranges: &mut Vec<Range<usize>>, mut range: Range<usize>) {
    while let Some(previous) = ranges.pop_if(|previous| previous.end > range.start) {
        range.start = range.start.min(previous.start);
    }
    ranges.push(range);
}

/// `line` verbatim, and as Python's `repr`, pandas' HTML and `json.dumps` encode it.
fn encode_line(line: &str) -> [String; 5] {
    let repr = line.replace('\\', r"\\").replace('\t', r"\t");
    let html = line
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;");
    let escape = |unit| match u8::try_from(unit) {
        Ok(ascii @ b' '..=b'~') => char::from(ascii).to_string(),
        _ => format!(r"\u{unit:04x}"),
    };
    let quoted = repr.replace('"', r#"\""#);
    let json = quoted.encode_utf16().map(escape).collect();
    [line.to_owned(), repr.replace('\'', r"\'"), repr, html, json]
}
