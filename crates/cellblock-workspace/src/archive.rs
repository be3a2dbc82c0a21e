//! Streams a directory as a zip archive. Chunks are produced on demand, so a stalled client holds
//! no thread.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Take, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use jiff::tz::Offset;
use parking_lot::Mutex;
use rustix::fs::{FileType, Stat};
use zip::write::{SimpleFileOptions, StreamWriter};
use zip::{CompressionMethod, DateTime, ZipWriter};

use super::error::{Result, ignore_missing};
use super::handle::get_file_type;
use super::info::{get_mtime, get_size};
use super::path::{FilePath, MAX_DEPTH, MAX_PATH_BYTES, is_within_path_limits};
use super::slow_to_drop::SlowToDrop;
use super::storage::Storage;
use super::walk::{Step, Walk};
use cellblock_model::tasks::run_blocking;

const CHUNK_BYTES: u64 = 256 << 10;
/// Bounds the zip's central directory, which stays in memory until the end of the archive.
const MAX_INDEX_BYTES: usize = 128 << 20;
const INDEX_BYTES_PER_ENTRY: usize = 256;
/// Well below 4 GiB, since deflate can make a file larger.
const ZIP64_THRESHOLD_BYTES: u64 = 2 << 30;

impl Storage {
    /// Streams the directory's contents, with paths relative to it.
    ///
    /// A symlink is stored only if its target is relative and has no `..`, so that none can point
    /// outside the extraction directory. Other symlinks, FIFOs and sockets are omitted.
    pub async fn stream_archive(
        self: &Arc<Self>,
        path: &FilePath,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let archive = self.run_blocking(path, |storage, path| {
            Ok(Archive::new(Walk::new(
                storage.resolver.resolve_directory(path)?,
            )?))
        });
        Ok(stream::try_unfold(archive.await?, |mut archive| {
            run_blocking(move || Ok(archive.next_chunk()?.map(|chunk| (chunk, archive))))
        }))
    }
}

struct Archive {
    walk: Walk,
    zip: Option<ZipWriter<StreamWriter<Output>>>,
    output: Output,
    /// Limited to the file's size when it was opened, so that a growing file still ends.
    reading: Option<Take<File>>,
    index_bytes: usize,
}

#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Archive {
    /// Dropping an unfinished `ZipWriter` writes its central directory, which is slow.
    fn new(walk: Walk) -> SlowToDrop<Box<Self>> {
        let output = Output::default();
        SlowToDrop::new(Box::new(Self {
            walk,
            zip: Some(ZipWriter::new_stream(output.clone())),
            output,
            reading: None,
            index_bytes: 0,
        }))
    }

    fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        while self.output.0.lock().len() < CHUNK_BYTES as usize {
            let Some(zip) = &mut self.zip else { break };
            if let Some(file) = &mut self.reading {
                if io::copy(&mut file.take(CHUNK_BYTES), zip)? < CHUNK_BYTES {
                    self.reading = None;
                }
                continue;
            }
            match self.walk.step()? {
                Some(Step::Found(name, stat)) => _ = ignore_missing(self.add_entry(&name, &stat))?,
                Some(Step::Left(..)) => {}
                None => _ = self.zip.take().map(ZipWriter::finish).transpose()?,
            }
        }
        let chunk = std::mem::take(&mut *self.output.0.lock());
        Ok((!chunk.is_empty()).then(|| chunk.into()))
    }

    fn add_entry(&mut self, name: &OsStr, stat: &Stat) -> io::Result<()> {
        let Some(zip) = &mut self.zip else {
            return Ok(());
        };
        let path = self.walk.build_path(name);
        if !is_within_path_limits(&path) {
            return Err(io::Error::other(format!(
                "a path in the directory has over {MAX_DEPTH} components or {MAX_PATH_BYTES} bytes"
            )));
        }
        let path = encode_entry_name(&path);
        self.index_bytes += INDEX_BYTES_PER_ENTRY + path.len();
        if self.index_bytes > MAX_INDEX_BYTES {
            return Err(io::Error::other(
                "the directory has too many files for a zip",
            ));
        }
        match get_file_type(stat) {
            FileType::Directory => {
                zip.add_directory(path, build_entry_options(stat))?;
                self.walk.enter(name)?;
            }
            FileType::RegularFile => {
                if let Some((file, stat)) = self.walk.directory().read_file(name)? {
                    zip.start_file(path, build_entry_options(&stat))?;
                    self.reading = Some(file.take(get_size(&stat)));
                }
            }
            FileType::Symlink => {
                let target = self.walk.directory().open_child(name)?.read_link()?;
                if target.is_relative() && target.iter().all(|name| name != "..") {
                    zip.add_symlink(path, encode_entry_name(&target), build_entry_options(stat))?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn build_entry_options(stat: &Stat) -> SimpleFileOptions {
    let time = Offset::UTC.to_datetime(get_mtime(stat));
    let [month, day, hour, minute, second] = [
        time.month(),
        time.day(),
        time.hour(),
        time.minute(),
        time.second(),
    ]
    .map(i8::unsigned_abs);
    let year = time.year().unsigned_abs();
    let time = DateTime::from_date_and_time(year, month, day, hour, minute, second);
    SimpleFileOptions::default()
        .compression_method(CompressionMethod::Deflated)
        .compression_level(Some(1))
        .last_modified_time(time.unwrap_or_default())
        .unix_permissions(stat.st_mode & 0o777)
        .large_file(get_size(stat) >= ZIP64_THRESHOLD_BYTES)
}

/// Percent-encodes invalid UTF-8 and `\`, which is the path separator on Windows.
fn encode_entry_name(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        text.push_str(&chunk.valid().replace('\\', "%5C"));
        text.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    text
}
