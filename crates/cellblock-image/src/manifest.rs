//! An image's manifest, version 1. Every later release reads this version.
//!
//! | part | content |
//! |---|---|
//! | header | the 16 bytes `CELLBLOCK-IMAGE\n`, the version in 4 bytes, then 1 byte: 1 if encrypted, else 0 |
//! | nonce | 12 bytes, only if encrypted |
//! | body | [`Manifest`] as JSON, in an LZ4 block that follows its length in 4 bytes |
//! | footer | the XXH3-128 hash of all the bytes before it |
//!
//! Integers are little-endian. Readers ignore JSON keys that they do not know.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_128;

use crate::cipher::{Key, NonceBytes, generate_random};
use crate::error::{Error, Result, ensure_valid};
use crate::layer::LayerReference;
use crate::mapping::{Mapping, PAGE, validate_mappings, validate_ranges};

pub(crate) const MANIFEST_NAME: &str = "manifest";
pub(crate) const MAX_MANIFEST_BYTES: usize = 256 << 20;
pub(crate) const MAX_LAYERS: usize = 16;
const MAGIC: &[u8; 16] = b"CELLBLOCK-IMAGE\n";
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub(crate) architecture: String,
    pub(crate) processor_features: Vec<String>,
    /// The version of the frozen process's protocol that the code in the image speaks.
    pub(crate) protocol_version: u64,
    pub(crate) resume_address: u64,
    /// The loader leaves this range free, and the resumed process fills it.
    pub(crate) original_vdso: Range<u64>,
    pub(crate) mappings: Vec<Mapping>,
    pub(crate) layers: Vec<LayerReference>,
    /// The pages that differ from their mapping's initial content, sorted by address.
    pub(crate) changed_pages: Vec<Run>,
    /// The other pages of mapped files that may not last as long as the image, sorted by address.
    pub(crate) file_pages: Vec<Run>,
    /// Mapped files below this path have no [`Self::file_pages`].
    pub(crate) lasting_directory: String,
    /// The caller's own.
    pub(crate) metadata: Box<RawValue>,
}

/// Consecutive pages: the first one's address, their count, their layer, and the first one's index in it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Run(
    pub(crate) u64,
    pub(crate) u32,
    pub(crate) u8,
    pub(crate) u32,
);

impl Manifest {
    pub(crate) fn encode(&self, key: Option<&Key>) -> Vec<u8> {
        let mut body = lz4_flex::block::compress_prepend_size(
            &serde_json::to_vec(self).expect("a manifest is JSON"),
        );
        let mut file = [&MAGIC[..], &VERSION.to_le_bytes(), &[key.is_some().into()]].concat();
        if let Some(key) = key {
            let nonce: NonceBytes = generate_random();
            key.create_cipher().encrypt(nonce, &mut body);
            file.extend(nonce);
        }
        file.extend(body);
        file.extend(xxh3_128(&file).to_le_bytes());
        file
    }

    /// Also returns whether the manifest is encrypted.
    pub(crate) fn decode(file: &[u8], key: &Key) -> Result<(Self, bool)> {
        let truncated = || Error::Corrupt(format!("its manifest has only {} bytes", file.len()));
        let (content, checksum) = file.split_last_chunk().ok_or_else(truncated)?;
        let rest = content
            .strip_prefix(MAGIC)
            .ok_or_else(|| Error::Corrupt("its manifest has no header".into()))?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(truncated)?;
        ensure_valid!(
            xxh3_128(content) == u128::from_le_bytes(*checksum),
            "its manifest fails its checksum"
        );
        if let version @ (0 | 2..) = u32::from_le_bytes(*version) {
            return Err(Error::Unsupported(format!(
                "the image has version {version}, and this release reads version {VERSION}"
            )));
        }
        let (is_encrypted, rest) = rest
            .split_first()
            .map(|(flag, rest)| (*flag != 0, rest))
            .ok_or_else(truncated)?;
        let mut body = rest.to_vec();
        if is_encrypted {
            let (nonce, ciphertext) = rest.split_first_chunk().ok_or_else(truncated)?;
            body = ciphertext.to_vec();
            if !key.create_cipher().decrypt(*nonce, &mut body) {
                return Err(Error::Unsupported(
                    "the image is encrypted under another key than the one in image_key_file"
                        .into(),
                ));
            }
        }
        let (json_bytes, compressed) = body.split_first_chunk().ok_or_else(truncated)?;
        // LZ4 expands by at most 255 times.
        let (json_bytes, max_bytes) = (
            u32::from_le_bytes(*json_bytes) as usize,
            MAX_MANIFEST_BYTES.min(compressed.len() * 255),
        );
        ensure_valid!(
            json_bytes <= max_bytes,
            "its manifest declares {json_bytes} bytes, and the limit is {max_bytes}"
        );
        let mut json = vec![0; json_bytes];
        ensure_valid!(
            lz4_flex::block::decompress_into(compressed, &mut json).is_ok(),
            "its manifest does not decompress"
        );
        let manifest: Self = serde_json::from_slice(&json)
            .map_err(|error| Error::Corrupt(format!("its manifest does not parse: {error}")))?;
        manifest.validate()?;
        Ok((manifest, is_encrypted))
    }

    fn validate(&self) -> Result<()> {
        validate_mappings(&self.mappings)?;
        validate_ranges(Some(&self.original_vdso).filter(|range| **range != (0..0)))?;
        ensure_valid!(
            self.layers.len() <= MAX_LAYERS,
            "{} layers exceed the limit of {MAX_LAYERS}",
            self.layers.len()
        );
        for runs in [&self.changed_pages, &self.file_pages] {
            let ranges: Vec<_> = runs
                .iter()
                .map(|Run(address, count, ..)| {
                    *address..address.saturating_add(u64::from(*count) * PAGE)
                })
                .collect();
            validate_ranges(&ranges)?;
        }
        Ok(())
    }
}
