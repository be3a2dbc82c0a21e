//! A process's mappings, and the parser of `/proc/PID/smaps`.

use std::ops::Range;

use cellblock_checkpoint::protocol::PAGE_BYTES;
use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure_valid};

pub(crate) const PAGE: u64 = PAGE_BYTES as u64;
/// Linux's default `vm.max_map_count` is 65,530.
pub(crate) const MAX_MAPPINGS: usize = 1 << 17;
/// The end of user space with four levels of page tables.
const MAX_ADDRESS: u64 = 1 << 48;
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize - 1;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Mapping {
    pub(crate) range: Range<u64>,
    /// `PROT_*` bits.
    pub(crate) protection: u8,
    pub(crate) backing: Backing,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) flags: Vec<MappingFlag>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Backing {
    Anonymous,
    /// `MAP_SHARED` memory that has no name.
    Shared,
    /// `MAP_PRIVATE`.
    File {
        file: FileVersion,
        offset: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct FileVersion {
    pub(crate) path: String,
    pub(crate) size: u64,
    /// Seconds and nanoseconds.
    pub(crate) modified: (u64, u64),
}

impl FileVersion {
    /// Archives and some file systems keep whole seconds only.
    pub(crate) fn matches(&self, current: &Self) -> bool {
        (self.size, self.modified.0) == (current.size, current.modified.0)
            && [0, self.modified.1].contains(&current.modified.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MappingFlag {
    GrowsDown,
    NoReserve,
    HugePages,
    NoHugePages,
    WipeOnFork,
}

impl MappingFlag {
    fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "gd" => Self::GrowsDown,
            "nr" => Self::NoReserve,
            "hg" => Self::HugePages,
            "nh" => Self::NoHugePages,
            "wf" => Self::WipeOnFork,
            _ => return None,
        })
    }
}

impl Mapping {
    pub(crate) fn is_writable(&self) -> bool {
        self.protection & libc::PROT_WRITE as u8 != 0
    }

    /// Whether a page that neither has changed is the same in both, wherever they overlap.
    pub(crate) fn has_same_backing(&self, other: &Self) -> bool {
        match (&self.backing, &other.backing) {
            (Backing::Anonymous, Backing::Anonymous) => true,
            (
                Backing::File { file, offset },
                Backing::File {
                    file: other_file,
                    offset: other_offset,
                },
            ) => {
                file == other_file
                    && offset.wrapping_sub(self.range.start)
                        == other_offset.wrapping_sub(other.range.start)
            }
            _ => false,
        }
    }
}

pub(crate) fn intersect(first: &Range<u64>, second: &Range<u64>) -> Option<Range<u64>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|range| !range.is_empty())
}

/// The mappings of a sorted list that overlap `range`.
pub(crate) fn find_overlapping<'a>(mappings: &'a [Mapping], range: &Range<u64>) -> &'a [Mapping] {
    let rest = &mappings[mappings.partition_point(|mapping| mapping.range.end <= range.start)..];
    &rest[..rest.partition_point(|mapping| mapping.range.start < range.end)]
}

/// The parts of `range` that none of `holes` covers. They must be sorted, and must not overlap.
pub(crate) fn subtract<'a>(
    range: &Range<u64>,
    holes: impl IntoIterator<Item = &'a Range<u64>>,
) -> Vec<Range<u64>> {
    let (mut parts, mut start) = (Vec::new(), range.start);
    for hole in holes.into_iter().filter_map(|hole| intersect(hole, range)) {
        parts.extend(Some(start..hole.start).filter(|part| !part.is_empty()));
        start = hole.end;
    }
    parts.extend(Some(start..range.end).filter(|part| !part.is_empty()));
    parts
}

/// Checks that ranges are aligned, in user space, sorted and disjoint.
pub(crate) fn validate_ranges<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> Result<()> {
    let mut previous_end = 0;
    for range in ranges {
        let is_aligned = range.start % PAGE == 0 && range.end % PAGE == 0;
        ensure_valid!(
            is_aligned
                && previous_end <= range.start
                && range.start < range.end
                && range.end <= MAX_ADDRESS,
            "invalid address range {range:#x?} after {previous_end:#x}"
        );
        previous_end = range.end;
    }
    Ok(())
}

pub(crate) fn validate_mappings(mappings: &[Mapping]) -> Result<()> {
    ensure_valid!(
        mappings.len() <= MAX_MAPPINGS,
        "{} mappings exceed the limit of {MAX_MAPPINGS}",
        mappings.len()
    );
    for mapping in mappings {
        if let Backing::File { file, offset } = &mapping.backing {
            ensure_valid!(
                file.path.len() <= MAX_PATH_BYTES && *offset < 1 << 62,
                "invalid file mapping at {:#x}",
                mapping.range.start
            );
        }
    }
    validate_ranges(mappings.iter().map(|mapping| &mapping.range))
}

/// One entry of `smaps`.
#[derive(Debug, PartialEq)]
pub(crate) struct SmapsEntry<'a> {
    pub(crate) range: Range<u64>,
    pub(crate) protection: u8,
    pub(crate) is_shared: bool,
    pub(crate) offset: u64,
    pub(crate) inode: u64,
    /// A path, a name in brackets, or empty.
    pub(crate) name: &'a str,
    /// Whether it has private pages, in memory or swapped.
    pub(crate) has_changed_pages: bool,
    pub(crate) flags: Vec<MappingFlag>,
}

impl<'a> SmapsEntry<'a> {
    /// Parses `start-end permissions offset device inode name`.
    fn parse_header(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let parse_hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        let (range, permissions) = (parse_hex(start)?..parse_hex(end)?, fields.next()?);
        let bits = [
            ('r', libc::PROT_READ),
            ('w', libc::PROT_WRITE),
            ('x', libc::PROT_EXEC),
        ];
        Some(Self {
            range,
            protection: bits
                .iter()
                .filter(|(letter, _)| permissions.contains(*letter))
                .map(|(_, bit)| *bit as u8)
                .sum(),
            is_shared: permissions.ends_with('s'),
            offset: parse_hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_start(),
            has_changed_pages: false,
            flags: Vec::new(),
        })
    }

    /// Whether it is the vDSO or its data, which Linux provides and no process can create.
    pub(crate) fn is_provided_by_linux(&self) -> bool {
        self.name.starts_with("[vdso") || self.name.starts_with("[vvar")
    }

    pub(crate) fn is_file(&self) -> bool {
        self.name.starts_with('/')
    }
}

pub(crate) fn parse_smaps(text: &str) -> Result<Vec<SmapsEntry<'_>>> {
    let mut entries: Vec<SmapsEntry> = Vec::new();
    for line in text.lines() {
        // Each field's name starts with a capital letter, and no address does.
        if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            let entry = SmapsEntry::parse_header(line);
            ensure_valid!(
                entry.is_some() && entries.len() < MAX_MAPPINGS,
                "invalid mapping {line:.200}"
            );
            entries.extend(entry);
        } else if let Some(entry) = entries.last_mut() {
            if let Some(size) = line
                .strip_prefix("Anonymous:")
                .or_else(|| line.strip_prefix("Swap:"))
            {
                entry.has_changed_pages |= size.trim() != "0 kB";
            } else if let Some(names) = line.strip_prefix("VmFlags:") {
                entry.flags = names
                    .split_whitespace()
                    .filter_map(MappingFlag::parse)
                    .collect();
            }
        }
    }
    entries.retain(|entry| entry.name != "[vsyscall]");
    // gVisor leaves the vDSO unnamed. It directly follows its data.
    if entries.iter().all(|entry| entry.name != "[vdso]")
        && let Some(index) = entries.iter().position(|entry| entry.name == "[vvar]")
        && let [data, code, ..] = &mut entries[index..]
        && code.range.start == data.range.end
    {
        code.name = "[vdso]";
    }
    validate_ranges(entries.iter().map(|entry| &entry.range))?;
    Ok(entries)
}
