//! An image that has been opened and validated.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::cipher::Key;
use crate::error::{Context, Error, Result, ensure_valid};
use crate::layer::{BASE_EXTENSION, Layer, PageReader};
use crate::manifest::{MANIFEST_NAME, MAX_MANIFEST_BYTES, Manifest, Run};
use crate::mapping::PAGE;
use crate::survey::slice_pages;

/// Its files stay readable for as long as this lives, even if the directory is removed.
pub struct Image {
    pub(crate) manifest: Manifest,
    pub(crate) layers: Vec<Layer>,
    pub(crate) changed_pages: StoredPages,
    pub(crate) file_pages: StoredPages,
    is_encrypted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StoredPage {
    pub(crate) address: u64,
    pub(crate) layer: u8,
    pub(crate) index: u32,
}

/// Sorted by address.
#[derive(Default)]
pub(crate) struct StoredPages(pub(crate) Vec<StoredPage>);

impl StoredPages {
    fn from_runs(runs: &[Run], layers: &[Layer]) -> Result<Self> {
        // A writer refers to each stored page once, which bounds the memory that this takes.
        let page_count: u64 = runs.iter().map(|Run(_, count, ..)| u64::from(*count)).sum();
        let stored_count: u64 = layers.iter().map(|layer| layer.hashes.len() as u64).sum();
        ensure_valid!(
            page_count <= stored_count,
            "it lists {page_count} pages, and its layers have {stored_count}"
        );
        let mut pages = Vec::with_capacity(page_count as usize);
        for &Run(address, count, layer, index) in runs {
            let is_stored = layers
                .get(usize::from(layer))
                .is_some_and(|layer| index as usize + count as usize <= layer.hashes.len());
            ensure_valid!(
                is_stored,
                "the pages at {address:#x} are not in layer {layer}"
            );
            pages.extend((0..count).map(|offset| StoredPage {
                address: address + u64::from(offset) * PAGE,
                layer,
                index: index + offset,
            }));
        }
        Ok(Self(pages))
    }

    pub(crate) fn to_runs(&self) -> Vec<Run> {
        let is_consecutive = |page: &StoredPage, next: &StoredPage| {
            *next
                == StoredPage {
                    address: page.address + PAGE,
                    index: page.index + 1,
                    ..*page
                }
        };
        self.0
            .chunk_by(is_consecutive)
            .map(|run| Run(run[0].address, run.len() as u32, run[0].layer, run[0].index))
            .collect()
    }

    pub(crate) fn slice(&self, range: &Range<u64>) -> &[StoredPage] {
        slice_pages(&self.0, range, |page| page.address)
    }

    pub(crate) fn find(&self, address: u64) -> Option<StoredPage> {
        self.0
            .binary_search_by_key(&address, |page| page.address)
            .ok()
            .map(|index| self.0[index])
    }
}

fn read_manifest(directory: &Path, key: &Key) -> Result<(Manifest, bool)> {
    let mut file = Vec::new();
    let mut read = || {
        File::open(directory.join(MANIFEST_NAME))?
            .take(MAX_MANIFEST_BYTES as u64)
            .read_to_end(&mut file)
    };
    read().context("read the image's manifest")?;
    Manifest::decode(&file, key)
}

fn parse_metadata<T: DeserializeOwned>(manifest: &Manifest) -> Result<T> {
    serde_json::from_str(manifest.metadata.get())
        .map_err(|error| Error::Corrupt(format!("its metadata does not parse: {error}")))
}

/// Reads the metadata of the image in `directory`, without opening its layers.
pub fn read_metadata<T: DeserializeOwned>(directory: &Path, key: &Key) -> Result<T> {
    parse_metadata(&read_manifest(directory, key)?.0)
}

impl Image {
    /// `key` is used only if the image is encrypted.
    pub fn open(directory: &Path, key: &Key) -> Result<Self> {
        let (manifest, is_encrypted) = read_manifest(directory, key)?;
        let layers: Vec<_> = manifest
            .layers
            .iter()
            .map(|reference| Layer::open(directory, reference))
            .collect::<Result<_>>()?;
        Ok(Self {
            changed_pages: StoredPages::from_runs(&manifest.changed_pages, &layers)?,
            file_pages: StoredPages::from_runs(&manifest.file_pages, &layers)?,
            manifest,
            layers,
            is_encrypted,
        })
    }

    pub fn get_metadata<T: DeserializeOwned>(&self) -> Result<T> {
        parse_metadata(&self.manifest)
    }

    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// The memory of the process, without what it shared with its template.
    pub fn count_own_bytes(&self) -> u64 {
        self.changed_pages
            .0
            .iter()
            .filter(|page| !self.is_in_base(**page))
            .count() as u64
            * PAGE
    }

    /// Identifies the template whose pages the image refers to, if any.
    pub fn get_base_id(&self) -> Option<u128> {
        self.manifest
            .layers
            .iter()
            .find(|layer| layer.is_base)
            .map(|layer| layer.id)
    }

    pub(crate) fn is_in_base(&self, page: StoredPage) -> bool {
        self.manifest.layers[usize::from(page.layer)].is_base
    }

    pub(crate) fn get_hash(&self, page: StoredPage) -> u128 {
        self.layers[usize::from(page.layer)].hashes[page.index as usize]
    }

    /// One for each layer.
    pub(crate) fn create_readers(&self) -> Vec<PageReader<'_>> {
        self.layers.iter().map(PageReader::new).collect()
    }
}

/// Creates `target` as another name of the image in `source`.
pub fn link_image(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir(target)?;
    fs::read_dir(source)?.try_for_each(|entry| {
        let entry = entry?;
        link_file(&entry.path(), &target.join(entry.file_name()))
    })
}

/// The size of the image in `directory`, without the base that it shares with every other.
pub fn measure_image(directory: &Path) -> io::Result<u64> {
    let mut total_bytes = 0;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry
            .path()
            .extension()
            .is_none_or(|extension| extension != BASE_EXTENSION)
        {
            total_bytes += entry.metadata()?.len();
        }
    }
    Ok(total_bytes)
}

/// ext4 allows a file 65,000 links. Beyond that, the file is copied.
pub(crate) fn link_file(source: &Path, target: &Path) -> io::Result<()> {
    match fs::hard_link(source, target) {
        Err(error) if error.kind() == io::ErrorKind::TooManyLinks => {
            fs::copy(source, target).map(drop)
        }
        result => result,
    }
}
