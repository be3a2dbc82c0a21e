//! Finds out what a frozen process has in its memory, without reading the memory itself.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use cellblock_checkpoint::protocol::{Request, page_flags};

use crate::error::{Error, Result};
use crate::frozen::{Call, FrozenProcess, decode_words};
use crate::mapping::{
    Backing, FileVersion, MAX_MAPPINGS, Mapping, MappingFlag, PAGE, SmapsEntry, parse_smaps,
};

const MAX_SMAPS_BYTES: u64 = 1536 * MAX_MAPPINGS as u64;
/// The address space that has at least one page in use, and so must be scanned.
const MAX_SCANNED_BYTES: u64 = 4 << 40;
const SCAN_BYTES: u64 = 16 << 20;
const HASH_RECORD_BYTES: u64 = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PageHash {
    pub(crate) address: u64,
    pub(crate) hash: u128,
}

/// The part of a list, sorted by address, that lies in `range`.
pub(crate) fn slice_pages<'a, T>(
    pages: &'a [T],
    range: &Range<u64>,
    get_address: impl Fn(&T) -> u64,
) -> &'a [T] {
    let rest = &pages[pages.partition_point(|page| get_address(page) < range.start)..];
    &rest[..rest.partition_point(|page| get_address(page) < range.end)]
}

/// Each file that exists, by its path, with its inode.
pub(crate) type FileVersions = HashMap<String, (FileVersion, u64)>;

pub(crate) fn stat_files<'a>(
    process: &mut FrozenProcess,
    paths: impl IntoIterator<Item = &'a str>,
) -> Result<FileVersions> {
    let paths: BTreeSet<_> = paths
        .into_iter()
        .filter(|path| path.len() < libc::PATH_MAX as usize)
        .collect();
    let calls = paths.into_iter().map(|path| {
        (
            Call {
                payload: path.as_bytes(),
                ..Call::new(Request::StatFile, path.len() as u64, 32)
            },
            path,
        )
    });
    let mut versions = FileVersions::new();
    process.call_each(calls, |path, response| {
        if let [size, seconds, nanoseconds, inode] = decode_words(response).collect::<Vec<_>>()[..]
        {
            versions.insert(
                path.to_owned(),
                (
                    FileVersion {
                        path: path.to_owned(),
                        size,
                        modified: (seconds, nanoseconds),
                    },
                    inode,
                ),
            );
        }
        Ok(())
    })?;
    Ok(versions)
}

pub(crate) struct Layout {
    pub(crate) mappings: Vec<Mapping>,
    /// For each mapping, the [`page_flags`] with which to scan it, or None if no page has changed.
    scan_flags: Vec<Option<u64>>,
    /// The vDSO and its data, sorted.
    pub(crate) linux_ranges: Vec<Range<u64>>,
    pub(crate) vdso_address: u64,
    /// The start of each mapping that is described as anonymous because its file has been replaced.
    pub(crate) replaced_files: Vec<u64>,
}

impl Layout {
    /// A shared mapping whose range is in `reserved` is described as empty anonymous memory.
    pub(crate) fn read(process: &mut FrozenProcess, reserved: &[Range<u64>]) -> Result<Self> {
        let smaps = process.call(Call::new(Request::ListMappings, 0, MAX_SMAPS_BYTES))?;
        let smaps = String::from_utf8_lossy(&smaps);
        let entries = parse_smaps(&smaps).map_err(|error| Error::Process(error.to_string()))?;
        let files = stat_files(
            process,
            entries
                .iter()
                .filter(|entry| entry.is_file() && !entry.is_shared)
                .map(|entry| entry.name),
        )?;

        let mut layout = Self {
            mappings: Vec::new(),
            scan_flags: Vec::new(),
            linux_ranges: Vec::new(),
            vdso_address: 0,
            replaced_files: Vec::new(),
        };
        for entry in entries {
            if entry.is_provided_by_linux() {
                layout.vdso_address = if entry.name == "[vdso]" {
                    entry.range.start
                } else {
                    layout.vdso_address
                };
                layout.linux_ranges.push(entry.range);
                continue;
            }
            let is_reserved = reserved
                .binary_search_by_key(&entry.range.start, |range| range.start)
                .is_ok();
            let (backing, scan_kind) = if is_reserved {
                (Backing::Anonymous, None)
            } else {
                classify_entry(&entry, &files)
            };
            if entry.is_file() && backing == Backing::Anonymous {
                layout.replaced_files.push(entry.range.start);
            }
            let flags = if is_reserved {
                vec![MappingFlag::NoReserve]
            } else {
                entry.flags
            };
            layout
                .scan_flags
                .push(scan_kind.map(|kind| kind | u64::from(entry.protection)));
            layout.mappings.push(Mapping {
                range: entry.range,
                protection: entry.protection,
                backing,
                flags,
            });
        }
        Ok(layout)
    }

    /// Hashes each changed page of the mappings that `is_selected` accepts. The result is sorted.
    pub(crate) fn hash_pages(
        &self,
        process: &mut FrozenProcess,
        is_selected: impl Fn(&Mapping) -> bool,
        max_page_count: usize,
        mut check_cancelled: impl FnMut() -> Result<()>,
    ) -> Result<Vec<PageHash>> {
        let scans = self
            .mappings
            .iter()
            .zip(&self.scan_flags)
            .filter(|(mapping, _)| is_selected(mapping));
        let scans: Vec<_> = scans
            .filter_map(|(mapping, flags)| Some((mapping.range.clone(), (*flags)?)))
            .collect();
        let scanned_bytes: u64 = scans.iter().map(|(range, _)| range.end - range.start).sum();
        if scanned_bytes > MAX_SCANNED_BYTES {
            return Err(Error::Unsupported(format!(
                "the process uses {scanned_bytes} bytes of address space, and the limit is {MAX_SCANNED_BYTES}"
            )));
        }
        let calls = scans.iter().flat_map(|(range, flags)| {
            range
                .clone()
                .step_by(SCAN_BYTES as usize)
                .map(move |start| {
                    let length = SCAN_BYTES.min(range.end - start);
                    let call = Call::new(Request::HashPages, 0, length / PAGE * HASH_RECORD_BYTES);
                    (
                        Call {
                            arguments: [start, length, *flags],
                            cost: length,
                            ..call
                        },
                        start..start + length,
                    )
                })
        });
        let mut pages: Vec<PageHash> = Vec::new();
        process.call_each(calls, |range, response| {
            for [address, low, high] in decode_words(response).collect::<Vec<_>>().as_chunks().0 {
                if address % PAGE != 0
                    || !range.contains(address)
                    || pages.last().is_some_and(|last| last.address >= *address)
                {
                    return Err(Error::Process(format!(
                        "it reported the page {address:#x} for the range {range:#x?}"
                    )));
                }
                pages.push(PageHash {
                    address: *address,
                    hash: u128::from(*high) << 64 | u128::from(*low),
                });
            }
            if pages.len() > max_page_count {
                return Err(Error::Unsupported(format!(
                    "the process has more than {} MiB of memory",
                    (max_page_count as u64 * PAGE) >> 20
                )));
            }
            check_cancelled()
        })?;
        Ok(pages)
    }
}

/// A mapping's backing, and how to scan it.
fn classify_entry(entry: &SmapsEntry, files: &FileVersions) -> (Backing, Option<u64>) {
    if entry.is_shared {
        return (Backing::Shared, Some(page_flags::WHOLE));
    }
    if !entry.is_file() {
        return (
            Backing::Anonymous,
            entry.has_changed_pages.then_some(page_flags::ANONYMOUS),
        );
    }
    // An overlay may put its layer's number in the inode's high bits.
    match files
        .get(entry.name)
        .filter(|(_, inode)| *inode as u32 == entry.inode as u32)
    {
        Some((file, _)) => (
            Backing::File {
                file: file.clone(),
                offset: entry.offset,
            },
            entry.has_changed_pages.then_some(page_flags::FILE),
        ),
        // The path now names another file, or none, so only the mapping has the content.
        None => (
            Backing::Anonymous,
            (entry.protection != 0).then_some(page_flags::WHOLE),
        ),
    }
}
