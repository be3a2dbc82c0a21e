//! Seeded fuzzing of the parsers that read an image or a frozen process. None may panic.

use std::io::Write;
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;

use cellblock_checkpoint::protocol::{PAGE_BYTES, VERSION};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

use crate::layer::{LayerWriter, parse_index};
use crate::manifest::{MANIFEST_NAME, Manifest};
use crate::mapping::parse_smaps;
use crate::{CaptureOptions, FrozenProcess, Image, Key, StagedPages, capture_image, stage_image};

const KEY: Key = Key([1; 32]);
const SMAPS: &str = "1000-3000 rw-p 00000000 00:00 0 \nAnonymous: 8 kB\nVmFlags: rd wr gd\n\
    3000-4000 r-xp 00001000 fe:00 12    /usr/lib/a b.so\nAnonymous: 0 kB\n";

/// A valid image of two pages, and its manifest as JSON. The layer's id is a string there.
fn write_sample() -> (TempDir, Value) {
    let directory = TempDir::new().unwrap();
    let mut writer = LayerWriter::create(directory.path(), false).unwrap();
    for byte in [1, 2] {
        writer.add_page(&[byte; PAGE_BYTES]).unwrap();
    }
    let layer = writer.finish(false).unwrap();
    let file = json!({"file": {"path": "/a", "size": 4096, "modified": [1, 2]}, "offset": 0});
    let manifest = json!({
        "architecture": "x86_64", "processor_features": [], "protocol_version": 1, "resume_address": 4096,
        "original_vdso": {"start": 65536, "end": 73728},
        "mappings": [
            {"range": {"start": 4096, "end": 12288}, "protection": 3, "backing": "anonymous"},
            {"range": {"start": 12288, "end": 16384}, "protection": 5, "backing": {"file": file}},
        ],
        "layers": [{"id": format!("ID{}ID", layer.id), "is_base": false}],
        "changed_pages": [[4096, 2, 0, 0]], "file_pages": [], "lasting_directory": "/", "metadata": null,
    });
    (directory, manifest)
}

fn parse_manifest(json: &Value) -> Option<Manifest> {
    serde_json::from_str(&json.to_string().replace("\"ID", "").replace("ID\"", "")).ok()
}

fn list_numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(list_numbers).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(list_numbers).collect(),
        Value::Number(_) => vec![value],
        _ => Vec::new(),
    }
}

fn generate_word() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..5u64,
        (0..20u64).prop_map(|pages| pages << 12),
        (0..64u32).prop_map(|bits| u64::MAX >> bits),
        (0..64u32).prop_map(|bits| u64::MAX << bits),
        any::<u64>()
    ]
}

fn mutate(bytes: &mut Vec<u8>, edits: &[(Index, u8)], length: Option<Index>) {
    for (index, byte) in edits {
        *index.get_mut(bytes) = *byte;
    }
    bytes.truncate(length.map_or(bytes.len(), |length| length.index(bytes.len())));
}

#[test]
fn the_samples_are_valid() {
    let (directory, manifest) = write_sample();
    std::fs::write(
        directory.path().join(MANIFEST_NAME),
        parse_manifest(&manifest).unwrap().encode(Some(&KEY)),
    )
    .unwrap();
    assert_eq!(
        Image::open(directory.path(), &KEY)
            .unwrap()
            .count_own_bytes(),
        8192
    );
    let entries = parse_smaps(SMAPS).unwrap();
    assert_eq!(
        (entries[0].has_changed_pages, entries[1].name),
        (true, "/usr/lib/a b.so")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_manifest_is_rejected(edits in vec(any::<(Index, u8)>(), 0..4), length in any::<Option<Index>>(), is_encrypted: bool) {
        let original = parse_manifest(&write_sample().1).unwrap().encode(is_encrypted.then_some(&KEY));
        let mut file = original.clone();
        mutate(&mut file, &edits, length);
        prop_assert_eq!(Manifest::decode(&file, &KEY).is_ok(), file == original);
        // With a correct checksum, the damage reaches the decompressor and the parser.
        file.truncate(file.len().saturating_sub(16));
        file.extend(xxh3_128(&file).to_le_bytes());
        if let Ok((manifest, _)) = Manifest::decode(&file, &KEY) {
            prop_assert!(manifest.mappings.is_sorted_by_key(|mapping| mapping.range.start));
        }
    }

    #[test]
    fn an_image_that_opens_has_only_pages_that_can_be_read(edits in vec((any::<Index>(), generate_word()), 1..4)) {
        let (directory, mut json) = write_sample();
        for (index, word) in edits {
            **index.get_mut(&mut list_numbers(&mut json)) = word.into();
        }
        let Some(manifest) = parse_manifest(&json) else { return Ok(()) };
        std::fs::write(directory.path().join(MANIFEST_NAME), manifest.encode(None)).unwrap();
        if let Ok(image) = Image::open(directory.path(), &KEY) {
            let (socket, _receiver) = UnixStream::pair().unwrap();
            prop_assert!(stage_image(socket, &image, StagedPages::All).is_ok());
        }
    }

    #[test]
    fn a_layer_index_lists_a_block_for_every_page(page_count in generate_word(), rest in vec(0..3u8, 0..100)) {
        if let Some((hashes, block_offsets)) = parse_index(&[&page_count.to_le_bytes()[..], &rest].concat()) {
            prop_assert_eq!(block_offsets.len(), hashes.len().div_ceil(16) + 1);
        }
    }

    #[test]
    fn parsed_mappings_are_sorted(edits in vec(any::<(Index, u8)>(), 0..4), length in any::<Option<Index>>()) {
        let mut text = SMAPS.as_bytes().to_vec();
        mutate(&mut text, &edits, length);
        if let Ok(entries) = parse_smaps(&String::from_utf8_lossy(&text)) {
            prop_assert!(entries.is_sorted_by(|entry, next| entry.range.end <= next.range.start));
        }
    }

    #[test]
    fn a_process_that_sends_nonsense_leaves_no_image(responses in vec(vec(generate_word(), 0..7), 0..5), has_mappings: bool) {
        let encode = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let mut payloads: Vec<_> = responses.iter().map(|words| encode(words)).collect();
        payloads.insert(0, encode(&[VERSION, 2]));
        if has_mappings {
            payloads.insert(payloads.len().min(2), SMAPS.into());
        }
        let (socket, mut peer) = UnixStream::pair().unwrap();
        for payload in payloads {
            peer.write_all(&[encode(&[payload.len() as u64]), payload, encode(&[0])].concat()).unwrap();
        }
        peer.shutdown(std::net::Shutdown::Write).unwrap();
        let directory = TempDir::new().unwrap();
        let options = CaptureOptions {
            parent_directory: directory.path(), base: None, previous: None, key: None, lasting_directory: "/opt",
            save_dev_shm: false, max_bytes: 1 << 20, metadata: RawValue::NULL.to_owned(),
        };
        drop(capture_image(&mut FrozenProcess::connect(socket).unwrap(), options, |_| ControlFlow::Continue(())));
        prop_assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
    }
}
