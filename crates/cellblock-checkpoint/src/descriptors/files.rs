//! Files, directories and stateless devices.
//!
//! A thaw does not revert a file's content, so each file is compared with its state at the checkpoint.
//! No writer is put where it would overwrite bytes, and no reader continues in different content.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, FlockOperation, Mode, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

use super::{Descriptor, Kind, open_placeholder};
use crate::error::Result;
use crate::procfs::{self, DescriptorInfo};
use crate::report::{Difference, Report};
use crate::syscall::syscall;

/// The major number of `/dev/null`, `/dev/zero` and `/dev/urandom`.
const MEMORY_DEVICE_MAJOR: u32 = 1;

pub(crate) struct OpenFile {
    offset: u64,
    locks: Vec<Lock>,
    is_appendable: bool,
}

struct Lock {
    /// The `fcntl` command that takes it, or None for `flock`.
    command: Option<i32>,
    is_exclusive: bool,
    start: i64,
    /// Zero reaches to the end of the file.
    length: i64,
}

impl Lock {
    /// Parses the fields of a `lock:` line: `1: POSIX ADVISORY WRITE 7 fe:00:12 0 EOF`.
    fn parse(fields: Vec<&str>) -> Option<Self> {
        let [_, kind, _, access, .., first, last] = fields[..] else {
            return None;
        };
        let start = first.parse().ok()?;
        Some(Self {
            command: match kind {
                "FLOCK" => None,
                "POSIX" => Some(libc::F_SETLK),
                "OFDLCK" => Some(libc::F_OFD_SETLK),
                _ => return None,
            },
            is_exclusive: access == "WRITE",
            start,
            length: last.parse::<i64>().map_or(0, |last| last - start + 1),
        })
    }

    fn acquire(&self, descriptor: &Descriptor) -> Result<(), Errno> {
        let Some(command) = self.command else {
            let operation = if self.is_exclusive {
                FlockOperation::NonBlockingLockExclusive
            } else {
                FlockOperation::NonBlockingLockShared
            };
            return rustix::fs::flock(descriptor, operation);
        };
        let record = libc::flock {
            l_type: if self.is_exclusive {
                libc::F_WRLCK
            } else {
                libc::F_RDLCK
            } as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: self.start,
            l_len: self.length,
            l_pid: 0,
        };
        // SAFETY: both commands read one `struct flock`.
        unsafe { syscall!(SYS_fcntl, descriptor.number, command, &raw const record) }.map(drop)
    }
}

pub(super) fn classify(descriptor: &Descriptor, is_appendable: bool) -> Result<Kind> {
    let mut file = OpenFile {
        offset: 0,
        locks: Vec::new(),
        is_appendable,
    };
    match descriptor.get_file_type() {
        FileType::RegularFile | FileType::Directory => {
            // Some files in `/proc`, and `O_PATH` descriptors, have no offset.
            file.offset = rustix::fs::tell(descriptor).unwrap_or(0);
            file.locks = DescriptorInfo::read(descriptor.number)?
                .find_lines("lock:")
                .filter_map(Lock::parse)
                .collect();
        }
        FileType::CharacterDevice
            if rustix::fs::major(descriptor.status.st_rdev) == MEMORY_DEVICE_MAJOR => {}
        _ => return Ok(Kind::External),
    }
    Ok(Kind::File(file))
}

/// A descriptor of the table that refers to a file.
#[derive(Clone, Copy)]
pub(crate) struct FileDescriptor<'a> {
    descriptor: &'a Descriptor,
    file: &'a OpenFile,
}

impl<'a> FileDescriptor<'a> {
    pub(super) fn new(descriptor: &'a Descriptor, file: &'a OpenFile) -> Self {
        Self { descriptor, file }
    }

    pub(crate) fn get_number(self) -> i32 {
        self.descriptor.number
    }

    /// The file as it was at the checkpoint.
    pub(crate) fn get_status(self) -> &'a Stat {
        &self.descriptor.status
    }

    pub(crate) fn get_path(self) -> &'a CStr {
        &self.descriptor.path
    }

    pub(super) fn has_description_lock(self) -> bool {
        self.file
            .locks
            .iter()
            .any(|lock| lock.command != Some(libc::F_SETLK))
    }

    /// Makes the placeholder refer to the file at `path`, in a resumed image.
    pub(crate) fn pin(self, path: impl rustix::path::Arg) -> Result<(), Errno> {
        self.descriptor.replace_with(open_placeholder(path)?)
    }

    /// Opens the file that the placeholder pins.
    pub(crate) fn open_pinned(self, flags: OFlags) -> Result<OwnedFd, Errno> {
        rustix::fs::open(
            procfs::format_descriptor_path(self.descriptor.number),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }

    /// Replaces the placeholder with the file, if that is safe. Returns whether it did.
    pub(super) fn reopen(self, report: &mut Report) -> bool {
        let result = self.find_offset().and_then(|(offset, difference)| {
            let creation_flags =
                OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::TMPFILE;
            let reopen = || {
                let file = self.open_pinned(self.descriptor.flags - creation_flags)?;
                if offset > 0 {
                    rustix::fs::seek(&file, SeekFrom::Start(offset))?;
                }
                self.descriptor.replace_with(file)
            };
            reopen()
                .map(|()| difference)
                .map_err(|_| Difference::FileMissing)
        });
        if let Ok(Some(difference)) | Err(difference) = result {
            report.add(
                difference,
                self.descriptor.number,
                self.descriptor.path.to_bytes(),
            );
        }
        result.is_ok()
    }

    /// Where to continue, and how the file then differs. An error says why it must stay closed.
    fn find_offset(self) -> Result<(u64, Option<Difference>), Difference> {
        let (Self { descriptor, file }, before) = (self, &self.descriptor.status);
        let now = rustix::fs::fstat(descriptor.as_fd()).map_err(|_| Difference::FileMissing)?;
        if FileType::from_raw_mode(now.st_mode) != descriptor.get_file_type() {
            return Err(Difference::FileMissing);
        }
        let has_content = descriptor.get_file_type() == FileType::RegularFile
            && !descriptor.flags.contains(OFlags::PATH);
        if !has_content || descriptor.path.to_bytes().starts_with(b"/proc/") {
            return Ok((file.offset, None));
        }
        let is_writable = descriptor.flags & OFlags::ACCMODE != OFlags::RDONLY;
        let is_unlinked = before.st_nlink > 0 && now.st_nlink == 0;
        if is_unlinked && is_writable {
            return Err(Difference::FileMissing);
        }
        // Archives and some file systems keep whole seconds only.
        let has_same_time = now.st_mtime == before.st_mtime
            && [0, before.st_mtime_nsec].contains(&now.st_mtime_nsec);
        if now.st_size == before.st_size && has_same_time {
            return Ok((file.offset, is_unlinked.then_some(Difference::FileUnlinked)));
        }
        let was_at_end = descriptor.flags & OFlags::ACCMODE == OFlags::WRONLY
            && file.offset == before.st_size as u64;
        if file.is_appendable
            && (descriptor.flags.contains(OFlags::APPEND)
                || (was_at_end && now.st_size > before.st_size))
        {
            return Ok((now.st_size as u64, Some(Difference::FileAppended)));
        }
        Err(if file.locks.is_empty() {
            Difference::FileChanged
        } else {
            Difference::LockedFileChanged
        })
    }

    pub(super) fn restore_locks(self, report: &mut Report) {
        if self
            .file
            .locks
            .iter()
            .try_for_each(|lock| lock.acquire(self.descriptor))
            .is_err()
        {
            report.add(
                Difference::LockTaken,
                self.descriptor.number,
                self.descriptor.path.to_bytes(),
            );
        }
    }
}
