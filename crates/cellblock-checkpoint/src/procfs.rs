//! Reads the calling process's entries in `/proc`.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use crate::error::{Context, Result};

pub(crate) const DELETED_SUFFIX: &[u8] = b" (deleted)";

pub(crate) fn open_for_reading(path: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

pub(crate) fn read_file(path: &str) -> Result<Vec<u8>> {
    let read = || {
        let file = open_for_reading(path)?;
        let (mut content, mut buffer) = (Vec::new(), [0; 4096]);
        while let length @ 1.. = rustix::io::read(&file, &mut buffer)? {
            content.extend(&buffer[..length]);
        }
        Ok(content)
    };
    read().context(format_args!("read {path}"))
}

/// The numeric names in a directory, and the number of the descriptor that listed them.
pub(crate) fn list_numbers(path: &str) -> Result<(Vec<u32>, RawFd)> {
    let list = || {
        let directory = open_for_reading(path)?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut entries, mut numbers) = (RawDir::new(&directory, &mut buffer), Vec::new());
        while let Some(entry) = entries.next() {
            numbers.extend(
                entry?
                    .file_name()
                    .to_str()
                    .ok()
                    .and_then(|name| name.parse::<u32>().ok()),
            );
        }
        Ok((numbers, directory.as_raw_fd()))
    };
    list().context(format_args!("list {path}"))
}

/// The path that opens a descriptor's file again, even if the file has no name.
pub(crate) fn format_descriptor_path(number: RawFd) -> String {
    format!("/proc/self/fd/{number}")
}

/// The text of `/proc/self/fdinfo/NUMBER`.
pub(crate) struct DescriptorInfo(String);

impl DescriptorInfo {
    pub(crate) fn read(number: RawFd) -> Result<Self> {
        let content = read_file(&format!("/proc/self/fdinfo/{number}"))?;
        Ok(Self(String::from_utf8_lossy(&content).into_owned()))
    }

    /// For each line that starts with `key`, the fields that follow it.
    pub(crate) fn find_lines(&self, key: &str) -> impl Iterator<Item = Vec<&str>> {
        self.0
            .lines()
            .filter_map(move |line| Some(line.strip_prefix(key)?.split_whitespace().collect()))
    }

    pub(crate) fn find_number(&self, key: &str, radix: u32) -> Option<u64> {
        u64::from_str_radix(self.find_lines(key).next()?.first()?, radix).ok()
    }
}

/// A `MAP_SHARED` mapping of a file that has a name.
pub(crate) struct SharedMapping {
    pub(crate) range: Range<usize>,
    pub(crate) protection: ProtFlags,
    pub(crate) offset: u64,
    pub(crate) path: CString,
}

impl SharedMapping {
    pub(crate) fn list() -> Result<Vec<Self>> {
        let maps = read_file("/proc/self/maps")?;
        Ok(maps
            .split(|byte| *byte == b'\n')
            .filter_map(Self::parse)
            .collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let (fields, path) = line.split_at(line.iter().position(|byte| *byte == b'/')?);
        let mut fields = str::from_utf8(fields)
            .ok()?
            .split(['-', ' '])
            .filter(|field| !field.is_empty());
        let mut parse_next = || usize::from_str_radix(fields.next()?, 16).ok();
        let range = parse_next()?..parse_next()?;
        let mut fields = line.split(|byte| *byte == b' ').skip(1);
        let (permissions, offset) = (fields.next()?, fields.next()?);
        if !permissions.ends_with(b"s") || path.ends_with(DELETED_SUFFIX) {
            return None;
        }
        let bits = [
            (b'r', ProtFlags::READ),
            (b'w', ProtFlags::WRITE),
            (b'x', ProtFlags::EXEC),
        ];
        Some(Self {
            range,
            protection: bits
                .into_iter()
                .filter(|(letter, _)| permissions.contains(letter))
                .map(|(_, bit)| bit)
                .collect(),
            offset: u64::from_str_radix(str::from_utf8(offset).ok()?, 16).ok()?,
            path: CString::new(path).ok()?,
        })
    }

    /// Replaces whatever is in the range with a new mapping of the file.
    pub(crate) fn map_again(&self) -> Result<(), Errno> {
        let access = if self.protection.contains(ProtFlags::WRITE) {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        let file = rustix::fs::open(&self.path, access | OFlags::CLOEXEC, Mode::empty())?;
        let flags = rustix::mm::MapFlags::SHARED | rustix::mm::MapFlags::FIXED;
        // SAFETY: the range held this file's mapping, so its users expect this content.
        unsafe {
            rustix::mm::mmap(
                self.range.start as _,
                self.range.len(),
                self.protection,
                flags,
                file,
                self.offset,
            )
        }
        .map(drop)
    }
}
