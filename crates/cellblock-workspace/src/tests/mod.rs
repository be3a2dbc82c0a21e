//! The tests use real temporary directories, and run as root or as an unprivileged user.

mod changes;
mod disk;
mod events;
mod files;
mod paths;
mod trees;

use std::fs::{self, File, Permissions};
use std::io::{Cursor, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use proptest::test_runner::{Config, RngSeed};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::*;

const MIB: u64 = 1 << 20;
const SECRET: &str = "not the session's";

/// A session's storage, and a sibling directory that no operation may reach.
struct Fixture {
    root: PathBuf,
    storage: Arc<Storage>,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap().keep();
        for directory in ["session", "outside"] {
            fs::create_dir(root.join(directory)).unwrap();
        }
        fs::write(root.join("outside/secret"), SECRET).unwrap();
        let storage =
            Storage::open(open_descriptor(&root.join("session")).into(), get_owner()).unwrap();
        Self { root, storage }
    }

    fn home(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join("session/home").join(path)
    }

    fn outside(&self) -> PathBuf {
        self.root.join("outside")
    }

    /// Writes as a cell would.
    fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.home(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.home(path)).unwrap();
    }

    fn fifo(&self, path: &str) {
        rustix::fs::mknodat(CWD, self.home(path), FileType::Fifo, Mode::RWXU, 0).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.home(from), self.home(to)).unwrap();
    }

    fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.home(path), Permissions::from_mode(mode)).unwrap();
    }

    /// Makes `deep/deep/...` with a file of 1 MiB at the bottom.
    fn create_nested_directories(&self, depth: usize) {
        let mut directory = open_descriptor(&self.home(""));
        for _ in 0..depth {
            rustix::fs::mkdirat(&directory, "deep", Mode::RWXU).unwrap();
            directory =
                rustix::fs::openat(&directory, "deep", OFlags::CLOEXEC, Mode::empty()).unwrap();
        }
        let bottom = format!("{}/bottom", handle::format_fd_path(&directory));
        fs::write(bottom, generate_random_bytes(MIB)).unwrap();
    }

    async fn upload(&self, text: &str, contents: impl AsRef<[u8]>) -> Result<FileInfo> {
        let mut upload = self.storage.start_upload(&path(text), None).await?;
        let bytes = Bytes::copy_from_slice(contents.as_ref());
        upload.write(bytes).await?;
        upload.commit().await
    }

    async fn download(&self, text: &str) -> Result<String> {
        match self.storage.open_file(&path(text)).await? {
            Opened::File { file, .. } => Ok(std::io::read_to_string(file)?),
            Opened::Directory => Err(Error::NotAFile(text.into())),
        }
    }

    async fn list_paths(&self) -> Vec<String> {
        let page = self.storage.list_files(None, None, 1000).await.unwrap();
        page.files.into_iter().map(|file| file.path).collect()
    }

    /// Returns the names and contents of the entries in a directory's archive.
    async fn read_archive(&self, text: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let stream = self.storage.stream_archive(&path(text)).await?;
        let chunks: Vec<Bytes> = stream.try_collect().await?;
        let mut zip = zip::ZipArchive::new(Cursor::new(chunks.concat())).unwrap();
        let count = zip.len();
        let read = |index| {
            let (mut entry, mut contents) = (zip.by_index(index).unwrap(), Vec::new());
            entry.read_to_end(&mut contents).unwrap();
            let name = String::from_utf8(entry.name_raw().to_vec()).unwrap();
            (name, contents)
        };
        Ok((0..count).map(read).collect())
    }

    fn assert_outside_untouched(&self) {
        assert_eq!(fs::read_dir(self.outside()).unwrap().count(), 1);
        let secret = fs::read_to_string(self.outside().join("secret"));
        assert_eq!(secret.unwrap(), SECRET);
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        remove_tree(&self.root).unwrap();
    }
}

/// Removes `path` whatever its depth and modes. A path that does not exist is not an error.
fn remove_tree(path: &Path) -> std::io::Result<()> {
    let remove = || {
        let parent = handle::Handle::duplicate(File::open(path.parent().unwrap())?)?;
        remove::remove_entry(&parent, path.file_name().unwrap())
    };
    error::ignore_missing(remove()).map(drop)
}

fn get_owner() -> Option<(u32, u32)> {
    rustix::process::geteuid()
        .is_root()
        .then_some((65534, 65534))
}

fn open_descriptor(path: &Path) -> OwnedFd {
    File::open(path).unwrap().into()
}

fn path(text: &str) -> FilePath {
    FilePath::parse_jail_path(text).unwrap()
}

/// Returns incompressible bytes.
fn generate_random_bytes(length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    let mut random = File::open("/dev/urandom").unwrap();
    random.read_exact(&mut bytes).unwrap();
    bytes
}

fn build_proptest_config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap().block_on(future)
}

macro_rules! assert_fails {
    ($result:expr, $variant:ident) => {
        match $result {
            Err(Error::$variant { .. }) => {}
            other => panic!("expected {}: {:?}", stringify!($variant), other.map(|_| ())),
        }
    };
}
use assert_fails;
