//! Writes a frozen process's memory as an image.

use std::fs::{self, File};
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::time::Duration;

use cellblock_checkpoint::protocol::{PAGE_BYTES, Request, VERSION};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use serde_json::value::RawValue;
use tempfile::TempDir;

use crate::cipher::Key;
use crate::error::{Context, Error, Result};
use crate::frozen::{Call, FrozenProcess, decode_words};
use crate::image::{Image, StoredPage, StoredPages, link_file};
use crate::layer::{Layer, LayerWriter};
use crate::manifest::{MANIFEST_NAME, MAX_LAYERS, Manifest};
use crate::mapping::{Backing, MAX_MAPPINGS, Mapping, PAGE, find_overlapping};
use crate::processor;
use crate::survey::{Layout, PageHash, slice_pages};

/// Marks a base image, which has no code to resume.
const BASE_RESUME_ADDRESS: u64 = 0;
/// A process that responds more slowly than this, after a first minute, is taken to be stalling.
const MIN_BYTES_PER_SECOND: u64 = 20 << 20;
const READ_PAGES: usize = 256;
/// A layer is carried over only if at least one page in this many is still in use.
const MIN_USED_FRACTION: usize = 2;

pub struct CaptureOptions<'a> {
    /// Where to create the image's directory. It must be on the same file system as the images below.
    pub parent_directory: &'a Path,
    /// An image of the process that this one was forked from. Its pages are never written again.
    pub base: Option<&'a Image>,
    /// An earlier image of the same session.
    pub previous: Option<&'a Image>,
    /// If given, everything that is written is encrypted.
    pub key: Option<&'a Key>,
    /// Mapped files below this path of the jail are assumed to last. The image has a copy of the rest.
    pub lasting_directory: &'a str,
    pub save_dev_shm: bool,
    /// The limit on the process's changed pages, and separately on the pages of copied files.
    pub max_bytes: u64,
    pub metadata: Box<RawValue>,
}

/// A complete image in a temporary directory, which is removed when this is dropped.
pub struct PendingImage(TempDir);

impl PendingImage {
    pub fn get_path(&self) -> &Path {
        self.0.path()
    }

    /// Writes the image's files through to the disk.
    pub fn sync(&self) -> Result<()> {
        let sync = || {
            fs::read_dir(self.get_path())?
                .try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
            File::open(self.get_path())?.sync_all()
        };
        sync().context("sync an image")
    }

    /// Moves the image to `path` in one step. The result holds the image that was there, if any.
    pub fn install(self, path: &Path) -> Result<Self> {
        let installed = match renameat_with(CWD, self.get_path(), CWD, path, RenameFlags::EXCHANGE)
        {
            Err(Errno::NOENT) => {
                renameat_with(CWD, self.get_path(), CWD, path, RenameFlags::empty())
            }
            result => result,
        };
        installed.map(|()| self).context("install an image")
    }
}

/// Writes an image of `process`, which stays frozen and usable unless the error is [`Error::Process`].
///
/// `report_progress` is called every few milliseconds with the bytes written since its last call. It
/// may sleep to limit the bandwidth, or break to cancel.
pub fn capture_image(
    process: &mut FrozenProcess,
    options: CaptureOptions,
    report_progress: impl FnMut(u64) -> ControlFlow<()>,
) -> Result<PendingImage> {
    // The loader for aarch64 has never been run. It needs pages of `PAGE_BYTES`.
    if !cfg!(target_arch = "x86_64") {
        return Err(Error::Unsupported(format!(
            "images are enabled only on x86_64, and this host is {}",
            std::env::consts::ARCH
        )));
    }
    process.limit_waiting(Duration::from_secs(
        60 + options.max_bytes / MIN_BYTES_PER_SECOND,
    ));
    let max_response_bytes = 16 * (MAX_MAPPINGS as u64 + 2);
    let response = process.call(Call::new(
        Request::BeginImage,
        options.save_dev_shm.into(),
        max_response_bytes,
    ))?;
    if decode_words(&response).next() == Some(BASE_RESUME_ADDRESS) {
        return Err(Error::Process("it gave no address to resume at".into()));
    }
    let result = write_image(
        process,
        &decode_words(&response).collect::<Vec<_>>(),
        options,
        report_progress,
    );
    if !matches!(result, Err(Error::Process(_))) {
        process.call(Call::new(Request::EndImage, 0, 0))?;
    }
    result
}

/// Writes the memory of a loader that was just forked from a template, for [`CaptureOptions::base`].
/// That image cannot be resumed. No session's code may have run in the loader's jail.
pub fn capture_base_image(
    loader: &mut FrozenProcess,
    options: CaptureOptions,
) -> Result<PendingImage> {
    write_image(loader, &[BASE_RESUME_ADDRESS, 0, 0], options, |_| {
        ControlFlow::Continue(())
    })
}

fn write_image(
    process: &mut FrozenProcess,
    description: &[u64],
    options: CaptureOptions,
    mut report_progress: impl FnMut(u64) -> ControlFlow<()>,
) -> Result<PendingImage> {
    let mut report_progress = |bytes| {
        report_progress(bytes)
            .continue_value()
            .ok_or(Error::Cancelled)
    };
    let [resume_address, vdso_start, vdso_end, ref shared_ranges @ ..] = *description else {
        return Err(Error::Process(format!(
            "its description has only {} words",
            description.len()
        )));
    };
    let original_vdso = vdso_start..vdso_end;
    let shared_ranges: Vec<_> = shared_ranges
        .as_chunks()
        .0
        .iter()
        .map(|[start, end]| *start..*end)
        .collect();
    let layout = Layout::read(process, &shared_ranges)?;
    let is_saved = |mapping: &Mapping| mapping.range != original_vdso;
    let max_page_count = (options.max_bytes / PAGE) as usize;
    let hashes = layout.hash_pages(process, is_saved, max_page_count, || report_progress(0))?;
    let mappings: Vec<_> = layout.mappings.into_iter().filter(is_saved).collect();

    let sources = Sources::new(&options);
    let mut changed_pages: Vec<_> = hashes
        .iter()
        .map(|page| (page.address, sources.find_changed_page(page)))
        .collect();
    let mut file_pages = Vec::new();
    for mapping in mappings
        .iter()
        .filter(|mapping| needs_copy(mapping, options.lasting_directory))
    {
        let (changed, range) = (
            slice_pages(&hashes, &mapping.range, |page| page.address),
            clip_to_file(mapping),
        );
        if file_pages.len() + ((range.end - range.start) / PAGE) as usize > max_page_count {
            return Err(Error::Unsupported(format!(
                "the process maps more than {} MiB of files privately",
                options.max_bytes >> 20
            )));
        }
        let unchanged = range.step_by(PAGE_BYTES).filter(|address| {
            changed
                .binary_search_by_key(address, |page| page.address)
                .is_err()
        });
        file_pages
            .extend(unchanged.map(|address| (address, sources.find_file_page(mapping, address))));
    }

    let directory =
        TempDir::new_in(options.parent_directory).context("create an image's directory")?;
    let kept_layers = sources.choose_layers(
        changed_pages
            .iter()
            .chain(&file_pages)
            .filter_map(|(_, source)| *source),
    );
    let mut writer = LayerWriter::create(directory.path(), options.key.is_some())?;
    let mut store = |pages: &mut [(u64, Option<Source>)]| {
        // The new layer is first, so a kept one's number is its position plus one.
        let find_number =
            |source: Source| kept_layers.iter().position(|layer| *layer == source.layer);
        let mut stored: Vec<_> = pages
            .iter()
            .filter_map(|&(address, source)| {
                Some(StoredPage {
                    address,
                    layer: find_number(source?)? as u8 + 1,
                    index: source?.index,
                })
            })
            .collect();
        let missing: Vec<_> = pages
            .iter()
            .filter(|(_, source)| source.and_then(find_number).is_none())
            .map(|(address, _)| *address)
            .collect();
        let first_index = writer.get_page_count();
        copy_pages(
            process,
            &mappings,
            &missing,
            &mut writer,
            &mut report_progress,
        )?;
        stored.extend(
            missing
                .into_iter()
                .zip(first_index..)
                .map(|(address, index)| StoredPage {
                    address,
                    layer: 0,
                    index,
                }),
        );
        stored.sort_by_key(|page| page.address);
        Ok::<_, Error>(StoredPages(stored).to_runs())
    };
    let (changed_pages, file_pages) = (store(&mut changed_pages)?, store(&mut file_pages)?);

    let mut layers = vec![writer.finish(resume_address == BASE_RESUME_ADDRESS)?];
    for layer in kept_layers.iter().map(|number| sources.layers[*number]) {
        let target = layer.reference.get_path(directory.path());
        if !target.exists() {
            link_file(&layer.path, &target).context("link a layer")?;
        }
        layers.push(layer.reference.clone());
    }
    let manifest = Manifest {
        architecture: std::env::consts::ARCH.into(),
        processor_features: processor::list_features(),
        protocol_version: VERSION,
        lasting_directory: options.lasting_directory.into(),
        metadata: options.metadata.clone(),
        resume_address,
        original_vdso,
        mappings,
        layers,
        changed_pages,
        file_pages,
    };
    fs::write(
        directory.path().join(MANIFEST_NAME),
        manifest.encode(options.key),
    )
    .context("write an image's manifest")?;
    Ok(PendingImage(directory))
}

/// Whether an image holds the unchanged pages of this mapping too.
pub(crate) fn needs_copy(mapping: &Mapping, lasting_directory: &str) -> bool {
    // The gaps between a library's segments have no protection, and are never read.
    matches!(&mapping.backing, Backing::File { file, .. } if mapping.protection != 0 && !Path::new(&file.path).starts_with(lasting_directory))
}

/// The part of a file mapping that lies within the file.
fn clip_to_file(mapping: &Mapping) -> Range<u64> {
    let Range { start, end } = mapping.range;
    let Backing::File { file, offset } = &mapping.backing else {
        return start..end;
    };
    start
        ..start
            + file
                .size
                .saturating_sub(*offset)
                .min(end - start)
                .next_multiple_of(PAGE)
}

/// Appends the pages at `addresses`, which are sorted and mapped, to the layer.
fn copy_pages(
    process: &mut FrozenProcess,
    mappings: &[Mapping],
    addresses: &[u64],
    writer: &mut LayerWriter,
    report_progress: &mut impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let calls = mappings.iter().flat_map(|mapping| {
        let runs = slice_pages(addresses, &mapping.range, |address| *address)
            .chunk_by(|address, next| address + PAGE == *next);
        runs.flat_map(|run| run.chunks(READ_PAGES)).map(|run| {
            let length = run.len() as u64 * PAGE;
            (
                Call {
                    arguments: [run[0], length, mapping.protection.into()],
                    cost: length,
                    ..Call::new(Request::ReadPages, 0, length)
                },
                length,
            )
        })
    });
    process.call_each(calls, |length, content| {
        if content.len() as u64 != length {
            return Err(Error::Process(format!(
                "it sent {} bytes for a read of {length}",
                content.len()
            )));
        }
        let written: Result<usize> = content
            .chunks(PAGE_BYTES)
            .map(|page| writer.add_page(page))
            .sum();
        report_progress(written? as u64)
    })
}

/// A page that an existing layer holds.
#[derive(Clone, Copy)]
struct Source {
    /// An index into [`Sources::layers`].
    layer: usize,
    index: u32,
}

/// The images whose pages need not be written again.
struct Sources<'a> {
    /// Each image, with the index in `layers` of each of its own.
    images: Vec<(&'a Image, Vec<usize>)>,
    /// Without duplicates.
    layers: Vec<&'a Layer>,
}

impl<'a> Sources<'a> {
    fn new(options: &CaptureOptions<'a>) -> Self {
        let mut sources = Self {
            images: Vec::new(),
            layers: Vec::new(),
        };
        // A plain manifest would reveal the keys of encrypted layers.
        let previous = options
            .previous
            .filter(|previous| options.key.is_some() || !previous.is_encrypted());
        for image in options.base.into_iter().chain(previous) {
            let mut add_layer = |layer: &'a Layer| {
                sources
                    .layers
                    .iter()
                    .position(|known| known.reference.id == layer.reference.id)
                    .unwrap_or_else(|| {
                        sources.layers.push(layer);
                        sources.layers.len() - 1
                    })
            };
            let numbers = image.layers.iter().map(&mut add_layer).collect();
            sources.images.push((image, numbers));
        }
        sources
    }

    fn find(&self, find_in_image: impl Fn(&Image) -> Option<StoredPage>) -> Option<Source> {
        self.images.iter().find_map(|(image, numbers)| {
            find_in_image(image).map(|page| Source {
                layer: numbers[usize::from(page.layer)],
                index: page.index,
            })
        })
    }

    fn find_changed_page(&self, page: &PageHash) -> Option<Source> {
        self.find(|image| {
            image
                .changed_pages
                .find(page.address)
                .filter(|stored| image.get_hash(*stored) == page.hash)
        })
    }

    fn find_file_page(&self, mapping: &Mapping, address: u64) -> Option<Source> {
        self.find(|image| {
            let earlier =
                find_overlapping(&image.manifest.mappings, &(address..address + PAGE)).first()?;
            image
                .file_pages
                .find(address)
                .filter(|_| earlier.has_same_backing(mapping))
        })
    }

    /// The layers to carry over. The pages in use from the others are written again, which bounds an
    /// image's size at [`MIN_USED_FRACTION`] times its pages, plus the base.
    fn choose_layers(&self, used_pages: impl Iterator<Item = Source>) -> Vec<usize> {
        let mut used_counts = vec![0; self.layers.len()];
        used_pages.for_each(|source| used_counts[source.layer] += 1);
        let is_worth_keeping = |number: &usize| {
            let used_count = used_counts[*number];
            used_count > 0
                && (self.layers[*number].reference.is_base
                    || used_count * MIN_USED_FRACTION >= self.layers[*number].hashes.len())
        };
        let mut numbers: Vec<_> = (0..self.layers.len()).filter(is_worth_keeping).collect();
        numbers.sort_by_key(|number| std::cmp::Reverse(used_counts[*number]));
        numbers.truncate(MAX_LAYERS - 1);
        numbers
    }
}
