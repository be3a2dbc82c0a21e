//! Sends instructions to a loader's interpreter.

use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use cellblock_checkpoint::protocol::{
    INSTRUCTION_WORDS, LOADER_BUFFER_OFFSET, LOADER_SOCKET, instruction,
};

use crate::error::Result;
use crate::frozen::describe_io_error;
use crate::image::{Image, StoredPage};
use crate::layer::PageReader;
use crate::mapping::{Backing, Mapping, MappingFlag, PAGE};

const BUFFER_BYTES: usize = 128 << 10;
/// Faulting in this many pages at once is faster than one at a time, and they stay in the cache.
const POPULATE_PAGES: Range<usize> = 16..512;
/// The loader has no other descriptor than its socket, so an opened file gets the next number.
const FILE_DESCRIPTOR: u64 = LOADER_SOCKET as u64 + 1;

pub(super) struct Instructions<'a> {
    output: BufWriter<&'a UnixStream>,
    readers: Vec<PageReader<'a>>,
    loader_address: u64,
    open_path: Option<String>,
}

impl<'a> Instructions<'a> {
    pub(super) fn new(socket: &'a UnixStream, image: &'a Image, loader_address: u64) -> Self {
        Self {
            output: BufWriter::with_capacity(BUFFER_BYTES, socket),
            readers: image.create_readers(),
            loader_address,
            open_path: None,
        }
    }

    fn send(&mut self, number: u64, arguments: &[u64], may_fail: bool) -> Result<()> {
        let mut words = [0; INSTRUCTION_WORDS];
        (words[0], words[INSTRUCTION_WORDS - 1]) = (number, may_fail.into());
        words[1..=arguments.len()].copy_from_slice(arguments);
        self.output
            .write_all(words.map(u64::to_le_bytes).as_flattened())
            .map_err(describe_io_error)
    }

    fn call(&mut self, number: libc::c_long, arguments: &[u64]) -> Result<()> {
        self.send(number as u64, arguments, false)
    }

    fn advise(&mut self, range: &Range<u64>, advice: i32, may_fail: bool) -> Result<()> {
        self.send(
            libc::SYS_madvise as u64,
            &[range.start, range.end - range.start, advice as u64],
            may_fail,
        )
    }

    pub(super) fn unmap(&mut self, range: &Range<u64>) -> Result<()> {
        self.call(libc::SYS_munmap, &[range.start, range.end - range.start])
    }

    pub(super) fn protect(&mut self, range: &Range<u64>, protection: u8) -> Result<()> {
        self.call(
            libc::SYS_mprotect,
            &[range.start, range.end - range.start, protection.into()],
        )
    }

    /// Returns pages to their mapping's initial content.
    pub(super) fn discard(&mut self, range: &Range<u64>) -> Result<()> {
        self.advise(range, libc::MADV_DONTNEED, false)
    }

    /// Maps `range`, which is a part of `mapping`.
    pub(super) fn map(
        &mut self,
        mapping: &Mapping,
        range: &Range<u64>,
        protection: u8,
    ) -> Result<()> {
        let (mut flags, descriptor, offset) = match &mapping.backing {
            Backing::Anonymous => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, u64::MAX, 0),
            Backing::Shared => (libc::MAP_SHARED | libc::MAP_ANONYMOUS, u64::MAX, 0),
            Backing::File { file, offset } => {
                self.open_file(&file.path)?;
                (
                    libc::MAP_PRIVATE,
                    FILE_DESCRIPTOR,
                    offset + (range.start - mapping.range.start),
                )
            }
        };
        let mut advice = Vec::new();
        for flag in &mapping.flags {
            match flag {
                MappingFlag::GrowsDown => flags |= libc::MAP_GROWSDOWN,
                MappingFlag::NoReserve => flags |= libc::MAP_NORESERVE,
                MappingFlag::HugePages => advice.push((libc::MADV_HUGEPAGE, true)),
                MappingFlag::NoHugePages => advice.push((libc::MADV_NOHUGEPAGE, true)),
                MappingFlag::WipeOnFork => advice.push((libc::MADV_WIPEONFORK, false)),
            }
        }
        let flags = (flags | libc::MAP_FIXED) as u64;
        self.call(
            libc::SYS_mmap,
            &[
                range.start,
                range.end - range.start,
                protection.into(),
                flags,
                descriptor,
                offset,
            ],
        )?;
        advice
            .into_iter()
            .try_for_each(|(advice, may_fail)| self.advise(range, advice, may_fail))
    }

    fn open_file(&mut self, path: &str) -> Result<()> {
        if self.open_path.as_deref() == Some(path) {
            return Ok(());
        }
        self.close_file()?;
        let buffer = self.loader_address + LOADER_BUFFER_OFFSET as u64;
        self.send(instruction::STORE, &[buffer, path.len() as u64 + 1], false)?;
        self.output
            .write_all(&[path.as_bytes(), &[0]].concat())
            .map_err(describe_io_error)?;
        self.open_path = Some(path.to_owned());
        self.call(
            libc::SYS_openat,
            &[
                libc::AT_FDCWD as u64,
                buffer,
                (libc::O_RDONLY | libc::O_NONBLOCK) as u64,
            ],
        )
    }

    fn close_file(&mut self) -> Result<()> {
        self.open_path
            .take()
            .map_or(Ok(()), |_| self.call(libc::SYS_close, &[FILE_DESCRIPTOR]))
    }

    /// Writes pages of the image, which are sorted, to writable memory.
    pub(super) fn store(&mut self, pages: &[StoredPage]) -> Result<()> {
        let runs = pages.chunk_by(|page, next| page.address + PAGE == next.address);
        for run in runs.flat_map(|run| run.chunks(POPULATE_PAGES.end)) {
            let range = run[0].address..run[0].address + run.len() as u64 * PAGE;
            if run.len() >= POPULATE_PAGES.start {
                self.advise(&range, libc::MADV_POPULATE_WRITE, true)?;
            }
            self.send(
                instruction::STORE,
                &[range.start, range.end - range.start],
                false,
            )?;
            for page in run {
                let content = self.readers[usize::from(page.layer)].read_page(page.index)?;
                self.output.write_all(content).map_err(describe_io_error)?;
            }
        }
        Ok(())
    }

    /// Starts the image's own code. Every page that was sent has passed its checksum by then.
    pub(super) fn jump(mut self, resume_address: u64, vdso_address: u64) -> Result<()> {
        self.close_file()?;
        self.send(
            instruction::JUMP,
            &[resume_address, self.loader_address, vdso_address],
            false,
        )?;
        self.output.flush().map_err(describe_io_error)
    }
}
