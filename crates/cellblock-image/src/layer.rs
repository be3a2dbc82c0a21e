//! A layer: an immutable file of pages.
//!
//! | part | content |
//! |---|---|
//! | blocks | [`BLOCK_PAGES`] pages each (the last may have fewer), as an LZ4 block if that is smaller |
//! | index | the page count in 8 bytes, each page's hash in 16, each block's stored length in 4 |
//! | footer | the index's stored length in 8 bytes |
//!
//! Integers are little-endian. In an encrypted layer, each block and the index are encrypted on their
//! own. The file's name is the hash of the stored index, so the name authenticates every page.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cellblock_checkpoint::protocol::{PAGE_BYTES, hash_page};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::cipher::{Cipher, Key, NonceBytes, TAG_BYTES};
use crate::error::{Context, Result, ensure_valid};

/// LZ4 finds no match further back than this.
const BLOCK_PAGES: usize = 16;
const BLOCK_BYTES: usize = BLOCK_PAGES * PAGE_BYTES;
/// 1 TiB of pages.
const MAX_PAGE_COUNT: u64 = 1 << 28;
pub(crate) const BASE_EXTENSION: &str = "base";
const INDEX_NONCE: u64 = u64::MAX;
const WRITE_BUFFER_BYTES: usize = 1 << 20;

/// How a manifest refers to a layer.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct LayerReference {
    pub(crate) id: u128,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) key: Option<Key>,
    /// Whether it holds a template's pages, which every session of that template shares.
    pub(crate) is_base: bool,
}

impl LayerReference {
    pub(crate) fn get_path(&self, directory: &Path) -> PathBuf {
        let extension = if self.is_base {
            BASE_EXTENSION
        } else {
            "pages"
        };
        directory.join(format!("{:032x}.{extension}", self.id))
    }
}

fn create_nonce(number: u64) -> NonceBytes {
    let mut nonce = NonceBytes::default();
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    nonce
}

pub(crate) struct LayerWriter {
    file: BufWriter<File>,
    directory: PathBuf,
    key: Option<(Key, Cipher)>,
    block: Vec<u8>,
    stored_block: Vec<u8>,
    hashes: Vec<u128>,
    block_lengths: Vec<u32>,
}

impl LayerWriter {
    const UNFINISHED_NAME: &str = "unfinished";

    pub(crate) fn create(directory: &Path, is_encrypted: bool) -> Result<Self> {
        let file =
            File::create_new(directory.join(Self::UNFINISHED_NAME)).context("create a layer")?;
        Ok(Self {
            file: BufWriter::with_capacity(WRITE_BUFFER_BYTES, file),
            directory: directory.to_owned(),
            key: is_encrypted
                .then(Key::generate)
                .map(|key| (key.clone(), key.create_cipher())),
            block: Vec::with_capacity(BLOCK_BYTES),
            stored_block: Vec::new(),
            hashes: Vec::new(),
            block_lengths: Vec::new(),
        })
    }

    /// The index that the next page will have.
    pub(crate) fn get_page_count(&self) -> u32 {
        self.hashes.len() as u32
    }

    /// Returns how many bytes this added to the file.
    pub(crate) fn add_page(&mut self, page: &[u8]) -> Result<usize> {
        self.hashes.push(hash_page(page));
        self.block.extend(page);
        if self.block.len() < BLOCK_BYTES {
            Ok(0)
        } else {
            self.write_block()
        }
    }

    fn write_block(&mut self) -> Result<usize> {
        let stored = &mut self.stored_block;
        stored.resize(
            lz4_flex::block::get_maximum_output_size(self.block.len()),
            0,
        );
        match lz4_flex::block::compress_into(&self.block, stored) {
            Ok(length) if length < self.block.len() => stored.truncate(length),
            _ => stored.clone_from(&self.block),
        }
        if let Some((_, cipher)) = &self.key {
            cipher.encrypt(create_nonce(self.block_lengths.len() as u64), stored);
        }
        self.block.clear();
        self.block_lengths.push(stored.len() as u32);
        self.file.write_all(stored).context("write a layer")?;
        Ok(stored.len())
    }

    pub(crate) fn finish(mut self, is_base: bool) -> Result<LayerReference> {
        if !self.block.is_empty() {
            self.write_block()?;
        }
        let mut index = (self.hashes.len() as u64).to_le_bytes().to_vec();
        index.extend(self.hashes.iter().flat_map(|hash| hash.to_le_bytes()));
        index.extend(
            self.block_lengths
                .iter()
                .flat_map(|length| length.to_le_bytes()),
        );
        if let Some((_, cipher)) = &self.key {
            cipher.encrypt(create_nonce(INDEX_NONCE), &mut index);
        }
        let reference = LayerReference {
            id: xxh3_128(&index),
            key: self.key.map(|(key, _)| key),
            is_base,
        };
        let mut write = || {
            self.file.write_all(&index)?;
            self.file.write_all(&(index.len() as u64).to_le_bytes())?;
            self.file.flush()?;
            fs::rename(
                self.directory.join(Self::UNFINISHED_NAME),
                reference.get_path(&self.directory),
            )
        };
        write().context("write a layer")?;
        Ok(reference)
    }
}

pub(crate) struct Layer {
    pub(crate) reference: LayerReference,
    pub(crate) path: PathBuf,
    pub(crate) hashes: Vec<u128>,
    file: File,
    cipher: Option<Cipher>,
    /// The offset of each block, then the end of the last.
    block_offsets: Vec<u64>,
}

impl Layer {
    pub(crate) fn open(directory: &Path, reference: &LayerReference) -> Result<Self> {
        let path = reference.get_path(directory);
        let name = format!("layer {:032x}", reference.id);
        let step = format!("read {name}");
        let file = File::open(&path).context(&step)?;
        let file_bytes = file.metadata().context(&step)?.len();
        let mut footer = [0; 8];
        ensure_valid!(file_bytes >= 8, "{name} has only {file_bytes} bytes");
        file.read_exact_at(&mut footer, file_bytes - 8)
            .context(&step)?;
        let index_bytes = u64::from_le_bytes(footer);
        ensure_valid!(
            index_bytes <= (file_bytes - 8).min(20 * MAX_PAGE_COUNT),
            "{name} is truncated"
        );
        let (mut index, index_offset) =
            (vec![0; index_bytes as usize], file_bytes - 8 - index_bytes);
        file.read_exact_at(&mut index, index_offset)
            .context(&step)?;

        let cipher = reference.key.as_ref().map(Key::create_cipher);
        ensure_valid!(
            xxh3_128(&index) == reference.id,
            "the index of {name} fails its checksum"
        );
        ensure_valid!(
            cipher
                .as_ref()
                .is_none_or(|cipher| cipher.decrypt(create_nonce(INDEX_NONCE), &mut index)),
            "{name} does not decrypt"
        );
        let parsed = parse_index(&index)
            .filter(|(_, block_offsets)| block_offsets.last() == Some(&index_offset));
        let Some((hashes, block_offsets)) = parsed else {
            return Err(crate::Error::Corrupt(format!(
                "the index of {name} does not match its blocks"
            )));
        };
        Ok(Self {
            reference: reference.clone(),
            path,
            hashes,
            file,
            cipher,
            block_offsets,
        })
    }

    fn read_block(&self, number: usize, stored: &mut Vec<u8>, block: &mut Vec<u8>) -> Result<()> {
        let (id, offset) = (self.reference.id, self.block_offsets[number]);
        stored.resize((self.block_offsets[number + 1] - offset) as usize, 0);
        self.file
            .read_exact_at(stored, offset)
            .context(format_args!("read layer {id:032x}"))?;
        let is_authentic = self
            .cipher
            .as_ref()
            .is_none_or(|cipher| cipher.decrypt(create_nonce(number as u64), stored));
        ensure_valid!(
            is_authentic,
            "block {number} of layer {id:032x} does not decrypt"
        );
        let block_bytes = BLOCK_PAGES.min(self.hashes.len() - number * BLOCK_PAGES) * PAGE_BYTES;
        if stored.len() == block_bytes {
            std::mem::swap(stored, block);
        } else {
            block.resize(block_bytes, 0);
            let is_whole = lz4_flex::block::decompress_into(stored, block)
                .is_ok_and(|length| length == block_bytes);
            ensure_valid!(
                is_whole,
                "block {number} of layer {id:032x} does not decompress"
            );
        }
        Ok(())
    }
}

/// The page hashes and the block offsets.
pub(crate) fn parse_index(index: &[u8]) -> Option<(Vec<u128>, Vec<u64>)> {
    let (page_count, rest) = index.split_first_chunk()?;
    let page_count =
        Some(u64::from_le_bytes(*page_count)).filter(|count| *count <= MAX_PAGE_COUNT)? as usize;
    let (hashes, lengths) = rest
        .split_at_checked(page_count * 16)
        .filter(|(_, lengths)| lengths.len() == page_count.div_ceil(BLOCK_PAGES) * 4)?;
    let mut block_offsets = vec![0];
    for length in lengths
        .as_chunks()
        .0
        .iter()
        .map(|length| u32::from_le_bytes(*length))
    {
        let length = Some(length).filter(|length| *length as usize <= BLOCK_BYTES + TAG_BYTES)?;
        block_offsets.push(block_offsets.last()? + u64::from(length));
    }
    Some((
        hashes
            .as_chunks()
            .0
            .iter()
            .map(|hash| u128::from_le_bytes(*hash))
            .collect(),
        block_offsets,
    ))
}

/// Reads one layer's pages, and keeps the latest block.
pub(crate) struct PageReader<'a> {
    layer: &'a Layer,
    block_number: Option<usize>,
    block: Vec<u8>,
    stored_block: Vec<u8>,
}

impl<'a> PageReader<'a> {
    pub(crate) fn new(layer: &'a Layer) -> Self {
        Self {
            layer,
            block_number: None,
            block: Vec::new(),
            stored_block: Vec::new(),
        }
    }

    /// Returns a page that matches its hash. `index` must be below the layer's page count.
    pub(crate) fn read_page(&mut self, index: u32) -> Result<&[u8]> {
        let (index, number) = (index as usize, index as usize / BLOCK_PAGES);
        if self.block_number.take() != Some(number) {
            self.layer
                .read_block(number, &mut self.stored_block, &mut self.block)?;
        }
        self.block_number = Some(number);
        let page = &self.block[index % BLOCK_PAGES * PAGE_BYTES..][..PAGE_BYTES];
        ensure_valid!(
            hash_page(page) == self.layer.hashes[index],
            "page {index} of layer {:032x} fails its checksum",
            self.layer.reference.id
        );
        Ok(page)
    }
}
