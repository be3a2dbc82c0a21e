//! Images on disk: their size, their secrecy, and what happens when they are damaged.

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cellblock_image::{CaptureOptions, Error, Image, Key, capture_image};

use crate::fixture::{Fixture, KEY, thaw};

fn list_files(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn count_unshared_bytes(directory: &Path) -> u64 {
    let files = list_files(directory)
        .into_iter()
        .map(|path| path.metadata().unwrap());
    files
        .filter(|file| file.nlink() == 1)
        .map(|file| file.len())
        .sum()
}

#[test]
fn a_later_image_stores_only_what_changed_and_stays_bounded() {
    let mut fixture = Fixture::new();
    let mut subject = fixture.start_subject();
    subject.run("fixed = os.urandom(20 << 20); parts = [b''] * 4");
    let mut image = fixture.write_image("0", &mut subject.take_checkpoint(), fixture.get_options());
    for round in 1..=24 {
        subject.run(&format!("parts[{round} % 4] = os.urandom(1 << 20)"));
        let options = CaptureOptions {
            previous: Some(&image),
            ..fixture.get_options()
        };
        image = fixture.write_image(&round.to_string(), &mut subject.take_checkpoint(), options);
        let written = count_unshared_bytes(&fixture.get_path(&round.to_string()));
        assert!(written < 6 << 20, "round {round} wrote {written} bytes");
        fs::remove_dir_all(fixture.get_path(&(round - 1).to_string())).unwrap();
    }
    assert!(
        count_unshared_bytes(&fixture.get_path("24")) < 2 * image.count_own_bytes() + (30 << 20)
    );
    let checksum = "import zlib\nzlib.crc32(b''.join([fixed, *parts]))";
    assert_eq!(
        thaw(&fixture.load(&image).unwrap()).0.evaluate(checksum),
        subject.evaluate(checksum)
    );
}

#[test]
fn an_encrypted_image_reveals_nothing_without_its_key() {
    let mut fixture = Fixture::new();
    let mut subject = fixture.start_subject();
    // The noise keeps compression from hiding it.
    subject.run("secret = os.urandom(1 << 17) + b'Zq8-' + b'open-sesame' + os.urandom(1 << 17)");
    let mut checkpoint = subject.take_checkpoint();
    fixture.write_image("plain", &mut checkpoint, fixture.get_options());
    let image = fixture.write_image(
        "encrypted",
        &mut checkpoint,
        CaptureOptions {
            key: Some(&KEY),
            ..fixture.get_options()
        },
    );
    let has_secret = |name| {
        list_files(&fixture.get_path(name)).iter().any(|path| {
            String::from_utf8_lossy(&fs::read(path).unwrap()).contains("Zq8-open-sesame")
        })
    };
    assert_eq!(
        (has_secret("plain"), has_secret("encrypted")),
        (true, false)
    );

    let error = Image::open(&fixture.get_path("encrypted"), &Key::generate())
        .err()
        .unwrap();
    assert!(error.to_string().contains("another key"), "{error}");
    assert_eq!(
        thaw(&fixture.load(&image).unwrap())
            .0
            .evaluate("b'open-sesame' in secret"),
        "True"
    );
}

#[test]
fn a_truncated_or_changed_file_is_an_error_before_any_code_runs() {
    let mut fixture = Fixture::new();
    let mut checkpoint = fixture.start_subject().take_checkpoint();
    // With no copies of files, a load needs every block.
    fixture.write_image(
        "image",
        &mut checkpoint,
        CaptureOptions {
            lasting_directory: "/",
            ..fixture.get_options()
        },
    );
    for path in list_files(&fixture.get_path("image")) {
        let original = fs::read(&path).unwrap();
        let overwrite =
            |offset: usize| [&original[..offset], &[0xa5; 8], &original[offset + 8..]].concat();
        let length = original.len();
        for damaged in [
            Vec::new(),
            original[..length / 2].to_vec(),
            original[..length - 1].to_vec(),
            overwrite(length / 2),
            overwrite(length - 8),
        ] {
            fs::write(&path, damaged).unwrap();
            let result = Image::open(&fixture.get_path("image"), &KEY)
                .and_then(|image| fixture.load(&image));
            assert!(
                matches!(result, Err(Error::Corrupt(_))),
                "{path:?}: {:?}",
                result.err()
            );
        }
        fs::write(&path, original).unwrap();
    }
    let image = Image::open(&fixture.get_path("image"), &KEY).unwrap();
    assert_eq!(
        thaw(&fixture.load(&image).unwrap()).0.evaluate("1 + 1"),
        "2"
    );
}

#[test]
fn an_image_that_needs_a_missing_processor_feature_is_refused() {
    let mut fixture = Fixture::new();
    let mut checkpoint = fixture.start_subject().take_checkpoint();
    fixture.write_image("image", &mut checkpoint, fixture.get_options());
    // The manifest's header, its compressed JSON, and its checksum.
    let path = fixture.get_path("image/manifest");
    let file = fs::read(&path).unwrap();
    let (header, body) = file[..file.len() - 16].split_at(21);
    let json =
        String::from_utf8(lz4_flex::block::decompress_size_prepended(body).unwrap()).unwrap();
    let json = json.replace(
        r#""processor_features":["#,
        r#""processor_features":["avx4096","#,
    );
    let mut file = [
        header,
        &lz4_flex::block::compress_prepend_size(json.as_bytes()),
    ]
    .concat();
    file.extend(xxhash_rust::xxh3::xxh3_128(&file).to_le_bytes());
    fs::write(path, file).unwrap();

    let error = fixture
        .load(&Image::open(&fixture.get_path("image"), &KEY).unwrap())
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("processor feature avx4096"),
        "{error}"
    );
}

#[test]
fn a_cancelled_capture_leaves_nothing_and_the_checkpoint_usable() {
    let mut fixture = Fixture::new();
    let mut subject = fixture.start_subject();
    subject.run("data = os.urandom(40 << 20)");
    let (mut checkpoint, files_before, mut written) = (
        subject.take_checkpoint(),
        list_files(&fixture.get_path("")).len(),
        0,
    );
    let cancel_midway = |bytes| {
        written += bytes;
        if written > 5 << 20 {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    assert!(matches!(
        capture_image(&mut checkpoint, fixture.get_options(), cancel_midway),
        Err(Error::Cancelled)
    ));
    assert_eq!(list_files(&fixture.get_path("")).len(), files_before);
    assert_eq!(thaw(&checkpoint).0.evaluate("len(data) >> 20"), "40");
}
