//! Sends an image's anonymous memory to a process that loaders are then forked from.
//!
//! That process only stores the pages at their addresses, and runs none of them. Each of its forks
//! then has those pages already, and shares them with the others until it writes to them.
//!
//! The stream is a sequence of windows. Each is three little-endian words (address, length, and the
//! `MAP_*` flags to add), a word that is 1 if it uses huge pages, and then the window's content.

use std::io::{BufWriter, Write};
use std::os::unix::net::UnixStream;

use cellblock_checkpoint::protocol::PAGE_BYTES;

use crate::error::Result;
use crate::frozen::describe_io_error;
use crate::image::Image;
use crate::mapping::{Backing, MappingFlag, PAGE, intersect};

/// The receiver skips a window if any part of it is in use. This is also the size of a huge page.
const WINDOW_BYTES: u64 = 2 << 20;
/// A window is sent only if at least one of its pages in this many is selected.
const MIN_USED_FRACTION: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum StagedPages {
    All,
    /// Only those of the image's base, which hold nothing of its session's.
    Base,
}

pub fn stage_image(socket: UnixStream, image: &Image, selection: StagedPages) -> Result<()> {
    let (mut output, mut readers) = (
        BufWriter::with_capacity(128 << 10, socket),
        image.create_readers(),
    );
    let is_plain =
        |flag: &MappingFlag| matches!(flag, MappingFlag::HugePages | MappingFlag::NoReserve);
    let mappings = image.manifest.mappings.iter();
    for mapping in mappings.filter(|mapping| {
        mapping.backing == Backing::Anonymous
            && mapping.is_writable()
            && mapping.flags.iter().all(is_plain)
    }) {
        let mut pages = image.changed_pages.slice(&mapping.range).to_vec();
        pages.retain(|page| selection == StagedPages::All || image.is_in_base(*page));
        for pages in
            pages.chunk_by(|page, next| page.address / WINDOW_BYTES == next.address / WINDOW_BYTES)
        {
            let start = pages[0].address / WINDOW_BYTES * WINDOW_BYTES;
            let window = intersect(&(start..start + WINDOW_BYTES), &mapping.range)
                .expect("the window has a page of the mapping");
            // A sparse window would take more memory than it saves.
            if pages.len() as u64 * PAGE * MIN_USED_FRACTION < window.end - window.start {
                continue;
            }
            let flags = if mapping.flags.contains(&MappingFlag::NoReserve) {
                libc::MAP_NORESERVE as u64
            } else {
                0
            };
            let header = [
                window.start,
                window.end - window.start,
                flags,
                mapping.flags.contains(&MappingFlag::HugePages).into(),
            ];
            output
                .write_all(header.map(u64::to_le_bytes).as_flattened())
                .map_err(describe_io_error)?;
            let mut pages = pages.iter().peekable();
            for address in window.step_by(PAGE_BYTES) {
                let content = match pages.next_if(|page| page.address == address) {
                    Some(page) => readers[usize::from(page.layer)].read_page(page.index)?,
                    None => &[0; PAGE_BYTES],
                };
                output.write_all(content).map_err(describe_io_error)?;
            }
        }
    }
    output.flush().map_err(describe_io_error)
}
