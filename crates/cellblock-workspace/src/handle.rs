//! File descriptors for session-controlled files. Every operation takes a single path component.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

use super::error::build_busy_error;

/// The jails' UID and GID on the host, if they differ from the server's.
pub(super) type Owner = Option<(u32, u32)>;

/// The maximum number of retries when the session keeps revoking permissions.
const MAX_ACCESS_ATTEMPTS: usize = 16;

/// A descriptor for a file or directory, which is unaffected by later renames.
///
/// An unprivileged server is subject to the modes that a cell sets, but owns the files. After
/// `EACCES`, a handle therefore adds the owner's permissions, and restores the mode when it is
/// dropped.
pub(super) struct Handle {
    descriptor: OwnedFd,
    mode_change: Cell<Option<ModeChange>>,
}

#[derive(Clone, Copy)]
struct ModeChange {
    original_mode: Mode,
    granted_mode: Mode,
}

impl From<OwnedFd> for Handle {
    fn from(descriptor: OwnedFd) -> Self {
        Self {
            descriptor,
            mode_change: Cell::new(None),
        }
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Handle {
    pub(super) fn duplicate(descriptor: impl AsFd) -> io::Result<Self> {
        Ok(descriptor.as_fd().try_clone_to_owned()?.into())
    }

    /// Runs a system call that needs permission on this file, and retries it after `EACCES`.
    pub(super) fn run_with_access<T>(
        &self,
        mut call: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        for _ in 0..MAX_ACCESS_ATTEMPTS {
            match call(self.as_fd()) {
                Err(Errno::ACCESS) => self.grant_owner_access()?,
                other => return Ok(other?),
            }
        }
        Err(build_busy_error("its permissions keep being revoked"))
    }

    pub(super) fn grant_owner_access(&self) -> io::Result<()> {
        let stat = self.stat()?;
        let original_mode = Mode::from_raw_mode(stat.st_mode);
        let granted_mode = match get_file_type(&stat) {
            FileType::Directory => original_mode | Mode::RWXU,
            _ => original_mode | Mode::RUSR,
        };
        if original_mode != granted_mode {
            fs::chmod(format_fd_path(self), granted_mode)?;
            self.mode_change.set(Some(ModeChange {
                original_mode,
                granted_mode,
            }));
        }
        Ok(())
    }

    pub(super) fn stat(&self) -> io::Result<Stat> {
        Ok(fs::fstat(self)?)
    }

    pub(super) fn stat_child(&self, name: &OsStr) -> io::Result<Stat> {
        self.run_with_access(|directory| fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW))
    }

    /// With `O_PATH`, a symlink is opened without being followed, and a FIFO is not opened for I/O.
    fn open(&self, name: &OsStr, flags: OFlags) -> io::Result<Self> {
        let flags = flags | OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        self.run_with_access(|directory| {
            fs::openat2(directory, name, flags, Mode::empty(), resolve)
        })
        .map(Self::from)
    }

    pub(super) fn open_child(&self, name: &OsStr) -> io::Result<Self> {
        self.open(name, OFlags::empty())
    }

    pub(super) fn open_directory(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        self.open(name.as_ref(), OFlags::DIRECTORY)
    }

    /// Opens each of `names` in turn as a directory. Symlinks are not followed.
    pub(super) fn descend(
        self,
        names: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> io::Result<Self> {
        names
            .into_iter()
            .try_fold(self, |directory, name| directory.open_directory(name))
    }

    /// Opens `..`, and fails unless its device and inode match `expected`.
    pub(super) fn open_parent(&self, expected: &Stat) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent =
            Self::from(self.run_with_access(|at| fs::openat(at, "..", flags, Mode::empty()))?);
        let actual = parent.stat()?;
        if (actual.st_dev, actual.st_ino) != (expected.st_dev, expected.st_ino) {
            return Err(build_busy_error(
                "a directory was moved while it was being read",
            ));
        }
        Ok(parent)
    }

    /// Reopens this file or directory for reading. `O_NONBLOCK` prevents blocking on a file lease.
    pub(super) fn reopen_for_reading(&self) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        self.run_with_access(|file| fs::open(format_fd_path(file), flags, Mode::empty()))
            .map(File::from)
    }

    /// Opens `name` for reading, if it is a regular file.
    pub(super) fn read_file(&self, name: &OsStr) -> io::Result<Option<(File, Stat)>> {
        let child = self.open_child(name)?;
        let stat = child.stat()?;
        if get_file_type(&stat) != FileType::RegularFile {
            return Ok(None);
        }
        Ok(Some((child.reopen_for_reading()?, stat)))
    }

    pub(super) fn list_names(&self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in Dir::new(self.reopen_for_reading()?)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => names.push(OsStr::from_bytes(name).to_owned()),
            }
        }
        Ok(names)
    }

    /// Returns the target of this symlink. Fails with `ENOENT` if this is not a symlink.
    pub(super) fn read_link(&self) -> io::Result<PathBuf> {
        let target = fs::readlinkat(self, "", Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    pub(super) fn create_directory(&self, name: &OsStr, owner: Owner) -> io::Result<Self> {
        let mode = Mode::from_raw_mode(0o755);
        self.run_with_access(|directory| fs::mkdirat(directory, name, mode))?;
        let created = self.open_directory(name)?;
        set_owner(&created, owner)?;
        Ok(created)
    }

    pub(super) fn ensure_directory(&self, name: &OsStr, owner: Owner) -> io::Result<Self> {
        match self.create_directory(name, owner) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self.open_directory(name),
            other => other,
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // Do not overwrite a mode that the session has set in the meantime.
        if let Some(ModeChange {
            original_mode,
            granted_mode,
        }) = self.mode_change.get()
            && let Ok(stat) = self.stat()
            && Mode::from_raw_mode(stat.st_mode) == granted_mode
        {
            let _ = fs::chmod(format_fd_path(&*self), original_mode);
        }
    }
}

pub(super) fn get_file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Returns a path for system calls that do not accept a file descriptor.
pub(super) fn format_fd_path(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Changes the owner of `file` to `owner`, if that is set.
pub(super) fn set_owner(file: impl AsFd, owner: Owner) -> io::Result<()> {
    if let Some((user, group)) = owner {
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
        fs::chownat(file, "", Some(user), Some(group), AtFlags::EMPTY_PATH)?;
    }
    Ok(())
}
