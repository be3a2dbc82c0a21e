//! Turns a loader into the process that an image describes, by sending it the differences.

mod instructions;
mod staging;

use std::ops::Range;

use cellblock_checkpoint::protocol::{LOADER_BYTES, Request, VERSION};

use self::instructions::Instructions;
pub use self::staging::{StagedPages, stage_image};
use crate::capture::needs_copy;
use crate::error::{Error, Result};
use crate::frozen::{Call, FrozenProcess};
use crate::image::{Image, StoredPage};
use crate::manifest::Manifest;
use crate::mapping::{Backing, Mapping, MappingFlag, PAGE, find_overlapping, intersect, subtract};
use crate::processor;
use crate::survey::{Layout, PageHash, slice_pages, stat_files};

/// A mapping as the loader must create it.
struct Target {
    mapping: Mapping,
    /// Sorted.
    pages: Vec<StoredPage>,
    /// The parts that the loader already has, each with its present protection.
    kept: Vec<(Range<u64>, u8)>,
}

/// Loads `image` into `loader`, which is then a checkpoint of the image's process.
///
/// After an error the loader is of no further use. It has run no code of the image's unless the error
/// came from that code.
pub fn load_image(loader: &mut FrozenProcess, image: &Image) -> Result<()> {
    let manifest = &image.manifest;
    check_host(manifest)?;
    let layout = Layout::read(loader, &[])?;
    check_linux_ranges(&layout, manifest)?;
    let targets = resolve_targets(loader, image, &layout)?;
    let mut kept: Vec<_> = targets
        .iter()
        .flat_map(|target| &target.kept)
        .map(|(range, _)| range.clone())
        .collect();
    let is_kept = |mapping: &Mapping| {
        let next = kept.partition_point(|range| range.end <= mapping.range.start);
        kept.get(next)
            .is_some_and(|range| range.start < mapping.range.end)
    };
    // A loader has about as much memory as a template, and as the image if that was staged.
    let max_page_count = 2 * image.changed_pages.0.len() + (1 << 20);
    let present_pages = layout.hash_pages(loader, is_kept, max_page_count, || Ok(()))?;

    let loader_range = choose_loader_range(&layout, manifest);
    loader.call(Call::new(Request::Load, loader_range.start, 0))?;
    let mut instructions = Instructions::new(loader.get_socket(), image, loader_range.start);
    kept.extend(layout.linux_ranges.iter().cloned().chain([loader_range]));
    kept.sort_by_key(|range| range.start);
    let end = layout
        .mappings
        .last()
        .map_or(0, |mapping| mapping.range.end);
    subtract(&(0..end), &kept)
        .iter()
        .try_for_each(|range| instructions.unmap(range))?;
    for target in &targets {
        target.send(image, &present_pages, &mut instructions)?;
    }
    instructions.jump(manifest.resume_address, layout.vdso_address)?;
    loader.read_greeting()
}

fn check_host(manifest: &Manifest) -> Result<()> {
    let unsupported = |message| Err(Error::Unsupported(message));
    if manifest.architecture != std::env::consts::ARCH {
        return unsupported(format!(
            "the image is for {:.32}, and this host is {}",
            manifest.architecture,
            std::env::consts::ARCH
        ));
    }
    if manifest.protocol_version != VERSION {
        return unsupported(format!(
            "the image speaks protocol version {}, and this release speaks {VERSION}",
            manifest.protocol_version
        ));
    }
    let features = processor::list_features();
    match manifest
        .processor_features
        .iter()
        .find(|feature| !features.contains(feature))
    {
        Some(feature) => unsupported(format!(
            "the image needs the processor feature {feature:.32}, which this host lacks"
        )),
        None => Ok(()),
    }
}

/// The loader's vDSO stays where it is, so the image must not need that range.
fn check_linux_ranges(layout: &Layout, manifest: &Manifest) -> Result<()> {
    let conflicts = |range: &&Range<u64>| {
        let is_original_vdso =
            **range == manifest.original_vdso && range.start == layout.vdso_address;
        !find_overlapping(&manifest.mappings, range).is_empty()
            || (!is_original_vdso && intersect(range, &manifest.original_vdso).is_some())
    };
    layout
        .linux_ranges
        .iter()
        .find(conflicts)
        .map_or(Ok(()), |range| Err(Error::AddressConflict(range.start)))
}

/// The middle of the largest gap that both address spaces have.
fn choose_loader_range(layout: &Layout, manifest: &Manifest) -> Range<u64> {
    let mappings = layout
        .mappings
        .iter()
        .chain(&manifest.mappings)
        .map(|mapping| &mapping.range);
    let mut used: Vec<_> = mappings
        .chain(&layout.linux_ranges)
        .chain([&manifest.original_vdso])
        .collect();
    used.sort_by_key(|range| range.start);
    let (mut largest_gap, mut end) = (0..0, 0);
    for range in used {
        if range.start.saturating_sub(end) > largest_gap.end - largest_gap.start {
            largest_gap = end..range.start;
        }
        end = end.max(range.end);
    }
    let start = largest_gap.start.midpoint(largest_gap.end) / PAGE * PAGE;
    start..start + LOADER_BYTES as u64
}

/// A mapped file that has changed is replaced by the image's copy of it.
fn resolve_targets(
    loader: &mut FrozenProcess,
    image: &Image,
    layout: &Layout,
) -> Result<Vec<Target>> {
    let Manifest {
        mappings,
        lasting_directory,
        ..
    } = &image.manifest;
    let paths = mappings
        .iter()
        .filter_map(|mapping| match &mapping.backing {
            Backing::File { file, .. } => Some(file.path.as_str()),
            _ => None,
        });
    let files = stat_files(loader, paths)?;
    let resolve = |original: &Mapping| {
        let (mut mapping, mut pages) = (
            original.clone(),
            image.changed_pages.slice(&original.range).to_vec(),
        );
        if let Backing::File { file, .. } = &mut mapping.backing {
            match files
                .get(&file.path)
                .filter(|(current, _)| file.matches(current))
            {
                Some((current, _)) => file.clone_from(current),
                None if original.protection == 0 || needs_copy(original, lasting_directory) => {
                    mapping.backing = Backing::Anonymous;
                    pages.extend(image.file_pages.slice(&original.range));
                    pages.sort_by_key(|page| page.address);
                }
                None => {
                    return Err(Error::Unsupported(format!(
                        "the mapped file {} has changed or is missing",
                        file.path
                    )));
                }
            }
        }
        // The loader's stack changes while it runs, and a discarded page of a replaced file is not zeros.
        let is_reusable = |present: &&Mapping| {
            present.has_same_backing(&mapping)
                && present.flags == mapping.flags
                && !present.flags.contains(&MappingFlag::GrowsDown)
                && layout
                    .replaced_files
                    .binary_search(&present.range.start)
                    .is_err()
        };
        let reusable = find_overlapping(&layout.mappings, &mapping.range)
            .iter()
            .filter(is_reusable);
        let kept = reusable
            .filter_map(|present| {
                Some((
                    intersect(&present.range, &mapping.range)?,
                    present.protection,
                ))
            })
            .collect();
        Ok(Target {
            mapping,
            pages,
            kept,
        })
    };
    mappings.iter().map(resolve).collect()
}

impl Target {
    fn send(
        &self,
        image: &Image,
        present_pages: &[PageHash],
        instructions: &mut Instructions,
    ) -> Result<()> {
        let Self {
            mapping,
            pages,
            kept,
        } = self;
        let mut differing = Vec::new();
        for (range, _) in kept {
            let (expected, present) = (
                slice_pages(pages, range, |page| page.address),
                slice_pages(present_pages, range, |page| page.address),
            );
            let is_present = |page: &&StoredPage| {
                present
                    .binary_search_by_key(&page.address, |page| page.address)
                    .is_ok_and(|index| present[index].hash == image.get_hash(**page))
            };
            differing.extend(expected.iter().filter(|page| !is_present(page)));
            let unexpected: Vec<_> = present
                .iter()
                .map(|page| page.address)
                .filter(|address| {
                    expected
                        .binary_search_by_key(address, |page| page.address)
                        .is_err()
                })
                .collect();
            for run in unexpected.chunk_by(|address, next| address + PAGE == *next) {
                instructions.discard(&(run[0]..run[0] + run.len() as u64 * PAGE))?;
            }
        }
        let missing = subtract(&mapping.range, kept.iter().map(|(range, _)| range));
        differing.extend(
            missing
                .iter()
                .flat_map(|range| slice_pages(pages, range, |page| page.address)),
        );
        differing.sort_by_key(|page: &StoredPage| page.address);

        let protection = if differing.is_empty() || mapping.is_writable() {
            mapping.protection
        } else {
            (libc::PROT_READ | libc::PROT_WRITE) as u8
        };
        missing
            .iter()
            .try_for_each(|range| instructions.map(mapping, range, protection))?;
        if kept.iter().any(|(_, present)| *present != protection) {
            instructions.protect(&mapping.range, protection)?;
        }
        instructions.store(&differing)?;
        if protection != mapping.protection {
            instructions.protect(&mapping.range, mapping.protection)?;
        }
        Ok(())
    }
}
