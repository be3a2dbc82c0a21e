//! A session's history on disk: one line of JSON for each report, in two rotating files.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Report;

/// The paths of a journal's two segments, which the host chooses.
#[derive(Clone)]
pub struct JournalFiles {
    pub current: PathBuf,
    pub previous: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Segment {
    Current,
    Previous,
}

#[derive(Clone, Copy)]
pub(super) struct LineLocation {
    pub(super) segment: Segment,
    offset: u64,
    length: usize,
}

pub(super) struct Journal {
    files: JournalFiles,
    /// The total length of the complete lines in the current segment.
    current_bytes: u64,
}

impl JournalFiles {
    /// Returns the execution count of the last stored cell of `kernel_id`. Blocks.
    pub fn read_last_execution_count(&self, kernel_id: &str) -> Option<u32> {
        #[derive(Deserialize)]
        struct CountedCell {
            kernel_id: String,
            execution_count: u32,
        }
        [&self.current, &self.previous]
            .into_iter()
            .find_map(|path| {
                let lines = fs::read(path).ok()?;
                let last = lines
                    .rsplit(|&byte| byte == b'\n')
                    .filter_map(|line| serde_json::from_slice::<CountedCell>(line).ok())
                    .find(|cell| cell.kernel_id == kernel_id)?;
                Some(last.execution_count)
            })
    }

    fn path(&self, segment: Segment) -> &Path {
        match segment {
            Segment::Current => &self.current,
            Segment::Previous => &self.previous,
        }
    }
}

impl Journal {
    pub(super) fn empty(files: JournalFiles) -> Self {
        Self {
            files,
            current_bytes: 0,
        }
    }

    /// Calls `visit` with every complete line, oldest first. Blocks.
    pub(super) fn open(
        files: JournalFiles,
        mut visit: impl FnMut(&[u8], LineLocation),
    ) -> io::Result<Self> {
        let mut offset = 0;
        for segment in [Segment::Previous, Segment::Current] {
            offset = 0;
            let mut file = match File::open(files.path(segment)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => BufReader::new(file?),
            };
            let mut line = Vec::new();
            while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let length = line.len();
                visit(
                    &line,
                    LineLocation {
                        segment,
                        offset,
                        length,
                    },
                );
                offset += length as u64;
                line.clear();
            }
        }
        Ok(Self {
            files,
            current_bytes: offset,
        })
    }

    pub(super) fn current_bytes(&self) -> u64 {
        self.current_bytes
    }

    pub(super) fn append(&mut self, mut line: Vec<u8>) -> io::Result<LineLocation> {
        line.push(b'\n');
        let (offset, length) = (self.current_bytes, line.len());
        let file = OpenOptions::new()
            .create(true)
            .write(true)
            .truncate(false)
            .open(&self.files.current)?;
        // `pwrite` rather than `O_APPEND`, to overwrite a partial line left by ENOSPC or a crash.
        file.write_all_at(&line, offset)?;
        self.current_bytes += length as u64;
        Ok(LineLocation {
            segment: Segment::Current,
            offset,
            length,
        })
    }

    /// Replaces the previous segment with the current one.
    pub(super) fn rotate(&mut self) -> io::Result<()> {
        fs::rename(&self.files.current, &self.files.previous)?;
        self.current_bytes = 0;
        Ok(())
    }

    /// Opens the segment now, so that the returned blocking read is unaffected by a rotation.
    pub(super) fn prepare_read(
        &self,
        location: LineLocation,
    ) -> io::Result<impl FnOnce() -> io::Result<Report> + use<>> {
        let file = File::open(self.files.path(location.segment))?;
        Ok(move || {
            let mut line = vec![0; location.length];
            file.read_exact_at(&mut line, location.offset)?;
            Ok(serde_json::from_slice(&line)?)
        })
    }
}
