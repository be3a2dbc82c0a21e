//! Saves files with untrusted names and contents. It never overwrites a file (`O_EXCL`) or follows
//! a symlink (`O_NOFOLLOW`).

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use cellblock_workspace::{FilePath, MAX_NAME_BYTES};
use rustix::fs::{Access, AtFlags, Mode, OFlags, access, mkdirat, openat, unlinkat};
use rustix::io::Errno;

/// Each file counts as at least this size, so the quota also bounds the file count.
const MIN_FILE_CHARGE_BYTES: u64 = 4096;
const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);
const NEW_FILE_FLAGS: OFlags = OFlags::WRONLY
    .union(OFlags::CREATE)
    .union(OFlags::EXCL)
    .union(OFlags::CLOEXEC);

/// The directory is created when the first file is saved.
pub(super) struct OutputDirectory {
    path: PathBuf,
    /// The unused quota. Copies of sparse files and hard links can far exceed the workspace's size.
    remaining_bytes: u64,
}

impl OutputDirectory {
    /// Fails if `path` is not writable, so that the error is reported before the code runs.
    pub(super) fn new(path: PathBuf) -> anyhow::Result<Self> {
        let check = || {
            let absolute = std::path::absolute(&path)?;
            let existing = absolute.ancestors().find(|path| path.exists());
            let existing = existing.unwrap_or(Path::new("/"));
            ensure!(
                existing.is_dir(),
                "{} is not a directory",
                existing.display()
            );
            Ok(access(existing, Access::WRITE_OK)?)
        };
        check().with_context(|| format!("cannot save output in {}", path.display()))?;
        Ok(Self {
            path,
            remaining_bytes: 0,
        })
    }

    pub(super) fn set_quota(&mut self, bytes: u64) {
        self.remaining_bytes = bytes;
    }

    /// Returns the host path of the saved file: `report.csv` becomes `report-1.csv` if it exists.
    pub(super) fn save(&mut self, path: &str, content: impl Read) -> anyhow::Result<PathBuf> {
        let path = FilePath::parse(path)?.to_string();
        let (directories, name) = path.rsplit_once('/').unwrap_or(("", &path));
        fs::create_dir_all(&self.path)?;
        let (mut directory, mut host_path) =
            (OwnedFd::from(File::open(&self.path)?), self.path.clone());
        for name in directories.split_terminator('/') {
            let (subdirectory, name) = open_first_available(name, |name| {
                match mkdirat(&directory, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => {
                        openat(&directory, name, DIRECTORY_FLAGS, Mode::empty())
                    }
                    Err(error) => Err(error),
                }
            })?;
            directory = subdirectory;
            host_path.push(name);
        }
        let create =
            |name: &str| openat(&directory, name, NEW_FILE_FLAGS, Mode::from_raw_mode(0o666));
        let (file, name) = open_first_available(name, create)?;
        self.write_within_quota(file.into(), content)
            .inspect_err(|_| {
                let _ = unlinkat(&directory, &name, AtFlags::empty());
            })?;
        Ok(host_path.join(name))
    }

    fn write_within_quota(&mut self, mut file: File, content: impl Read) -> anyhow::Result<()> {
        let copied = io::copy(&mut content.take(self.remaining_bytes + 1), &mut file)?
            .max(MIN_FILE_CHARGE_BYTES);
        let fits = copied <= self.remaining_bytes;
        self.remaining_bytes = self.remaining_bytes.saturating_sub(copied);
        if !fits {
            bail!("the saved files exceed limits.disk_mb");
        }
        Ok(())
    }
}

/// Calls `open` on `name`, then on `name` with the suffixes `-1`, `-2` and so on, until a name does
/// not conflict with an existing entry.
fn open_first_available(
    name: &str,
    open: impl Fn(&str) -> Result<OwnedFd, Errno>,
) -> io::Result<(OwnedFd, String)> {
    let dot = name
        .char_indices()
        .skip(1)
        .find(|(_, character)| *character == '.');
    let (stem, extensions) = name.split_at(dot.map_or(name.len(), |(index, _)| index));
    let mut candidate = name.to_owned();
    for number in 1.. {
        match open(&candidate) {
            Err(Errno::EXIST | Errno::NOTDIR | Errno::LOOP) => {}
            opened => return Ok((opened?, candidate)),
        }
        let suffix = format!("-{number}{extensions}");
        let stem_length = stem.floor_char_boundary(MAX_NAME_BYTES.saturating_sub(suffix.len()));
        candidate = format!("{}{suffix}", &stem[..stem_length]);
    }
    unreachable!("an unbounded range contains an unused suffix")
}
