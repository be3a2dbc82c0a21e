//! One stream of a cell's output, with `\r` redraws folded and then truncated.

use std::collections::VecDeque;

use super::truncation::{BoundedText, format_marker};

/// The limit on how often a stream is interleaved with other output. Beyond it, a run in the middle
/// is merged into the previous one.
const MAX_RUNS: usize = 4096;

/// Text that was printed with no other output in between.
#[derive(Clone, Copy, Debug)]
struct Run {
    /// The run's index in the order of all of the cell's output.
    position: u64,
    /// Where it starts in the folded text.
    offset: usize,
}

#[derive(Clone, Debug)]
pub(super) struct StreamText {
    finished_lines: BoundedText,
    /// Stored separately, so that a redrawn line never causes finished lines to be truncated.
    line: BoundedText,
    /// The last character was `\r`, so further text replaces this line.
    is_after_carriage_return: bool,
    runs: VecDeque<Run>,
}

impl StreamText {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            finished_lines: BoundedText::new(limit),
            line: BoundedText::new(limit),
            is_after_carriage_return: false,
            runs: VecDeque::new(),
        }
    }

    pub(super) fn push(&mut self, position: u64, text: &str) {
        if self.runs.back().is_none_or(|run| run.position != position) {
            self.start_run(position, self.finished_lines.len() + self.line.len());
        }
        for (index, segment) in text.split('\r').enumerate() {
            self.is_after_carriage_return |= index > 0;
            if segment.is_empty() {
                continue;
            }
            if std::mem::take(&mut self.is_after_carriage_return) && !segment.starts_with('\n') {
                self.line.clear();
                self.start_run(position, self.finished_lines.len());
            }
            let (finished, unfinished) =
                segment.split_at(segment.rfind('\n').map_or(0, |end| end + 1));
            if !finished.is_empty() {
                self.finished_lines.append(&mut self.line);
                self.finished_lines.push(finished.as_bytes());
            }
            self.line.push(unfinished.as_bytes());
        }
    }

    /// Also removes the runs that start at or after `offset`.
    fn start_run(&mut self, position: u64, offset: usize) {
        while self.runs.pop_back_if(|run| run.offset >= offset).is_some() {}
        if self.runs.back().is_none_or(|run| run.position != position) {
            self.runs.push_back(Run { position, offset });
        }
        if self.runs.len() > MAX_RUNS {
            self.runs.remove(MAX_RUNS / 2);
        }
    }

    /// The text of each run with its position, and the number of omitted bytes.
    pub(super) fn finish(mut self) -> (Vec<(u64, String)>, usize) {
        self.finished_lines.append(&mut self.line);
        let length = self.finished_lines.len();
        let parts = self.finished_lines.split();
        let (head_end, tail_start) = (parts.head.len(), length - parts.tail.len());

        let run_ends = self
            .runs
            .iter()
            .skip(1)
            .map(|run| run.offset)
            .chain([length]);
        let runs = self.runs.iter().zip(run_ends).map(|(run, end)| {
            let start = run.offset;
            let mut text = parts.head[start.min(head_end)..end.min(head_end)].to_owned();
            if (start..end).contains(&head_end) {
                text += &format_marker(parts.omitted_bytes, "bytes");
            }
            text += &parts.tail[start.saturating_sub(tail_start)..end.saturating_sub(tail_start)];
            (run.position, text)
        });
        (
            runs.filter(|(_, text)| !text.is_empty()).collect(),
            parts.omitted_bytes,
        )
    }
}
