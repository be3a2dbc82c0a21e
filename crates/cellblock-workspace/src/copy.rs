//! Copies directory trees, for snapshots and forks.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::BorrowedFd;

use rustix::fs::{
    self, AtFlags, CWD, FileType, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;

use super::error::{Error, Result, build_busy_error, ignore_missing};
use super::handle::{Handle, Owner, format_fd_path, get_file_type, set_owner};
use super::info::get_size;
use super::remove::remove_entry;
use super::usage::Usage;
use super::walk::{Step, Walk};

/// A copy may use up to twice the source's initial usage, plus this allowance.
const GROWTH_ALLOWANCE: Usage = Usage {
    bytes: 256 << 20,
    inodes: 10_000,
};
/// Linux's limit on an extended attribute's value, and on a file's list of their names.
const ATTRIBUTE_BYTES: usize = 64 << 10;

/// Copies the contents of `from` into the empty directory `to`, and returns the copy's usage.
/// Blocks.
///
/// Preserves holes, hard links, symlinks, timestamps, modes without set-id bits, `user.*` extended
/// attributes and overlayfs whiteouts. FIFOs and sockets are omitted. `from` may change
/// concurrently, but `to` must not. Nothing is synced, and a failure leaves a partial copy.
pub fn copy_tree(
    from: BorrowedFd<'_>,
    to: BorrowedFd<'_>,
    owner: Option<(u32, u32)>,
) -> Result<Usage> {
    Copier::run(from, to, owner)
        .map_err(|error| Error::from(error).with_path("the copy of the files"))
}

struct Copier {
    source: Walk,
    /// The copy of `source`'s current directory.
    target: Handle,
    target_ancestors: Vec<Stat>,
    /// Holds a hard link to each copied file with `st_nlink > 1`, named after the source's inode
    /// and mtime.
    linked: Handle,
    owner: Owner,
    attribute_buffer: Vec<u8>,
}

impl Copier {
    fn run(from: BorrowedFd<'_>, to: BorrowedFd<'_>, owner: Owner) -> io::Result<Usage> {
        // Without a bound, a session that writes ahead of the walk could fill the disk through it.
        let at_start = Usage::measure(from)?;
        let bound = at_start + at_start + GROWTH_ALLOWANCE;

        let root = Handle::duplicate(to)?;
        let linked_name = OsString::from(format!(".links-{}", uuid::Uuid::new_v4()));
        let mut copy = Self {
            source: Walk::new(Handle::duplicate(from)?)?,
            target: Handle::duplicate(to)?,
            target_ancestors: Vec::new(),
            linked: root.create_directory(&linked_name, owner)?,
            owner,
            attribute_buffer: vec![0; 2 * ATTRIBUTE_BYTES],
        };
        let mut total = Usage::default();
        while let Some(step) = copy.source.step()? {
            total = total
                + match step {
                    Step::Found(name, stat) => copy.copy_entry(&name, &stat)?,
                    Step::Left(_, stat) => copy.leave_directory(&stat)?,
                };
            if (total + Usage::from_inodes(copy.source.depth() as u64)).exceeds(bound) {
                return Err(build_busy_error(
                    "the files grow as fast as they are copied",
                ));
            }
        }
        remove_entry(&root, &linked_name)?;
        Ok(total)
    }

    fn copy_entry(&mut self, name: &OsStr, stat: &Stat) -> io::Result<Usage> {
        let copied = match get_file_type(stat) {
            FileType::Directory => self.enter_directory(name)?,
            FileType::RegularFile => self.copy_file(name)?,
            FileType::Symlink => self.copy_symlink(name, stat)?,
            FileType::CharacterDevice if stat.st_rdev == 0 => {
                let whiteout = FileType::CharacterDevice;
                fs::mknodat(&self.target, name, whiteout, Mode::empty(), 0)?;
                set_owner(self.target.open_child(name)?, self.owner)?;
                Some(Usage::ONE_INODE)
            }
            _ => None,
        };
        Ok(copied.unwrap_or_default())
    }

    /// A directory's usage is counted in `leave_directory`.
    fn enter_directory(&mut self, name: &OsStr) -> io::Result<Option<Usage>> {
        if self.source.enter(name)? {
            self.target_ancestors.push(self.target.stat()?);
            self.target = self.target.ensure_directory(name, self.owner)?;
            let buffer = &mut self.attribute_buffer;
            copy_attributes(
                self.source.directory(),
                &format_fd_path(&self.target),
                buffer,
            )?;
        }
        Ok(None)
    }

    fn leave_directory(&mut self, source: &Stat) -> io::Result<Usage> {
        let above = self
            .target_ancestors
            .pop()
            .expect("a directory was entered");
        let parent = self.target.open_parent(&above)?;
        let finished = std::mem::replace(&mut self.target, parent);
        copy_mode_and_times(source, &format_fd_path(&finished))?;
        Ok(Usage::from_stat(&finished.stat()?))
    }

    fn copy_symlink(&self, name: &OsStr, stat: &Stat) -> io::Result<Option<Usage>> {
        let link = self.source.directory().open_child(name);
        let Some(text) = ignore_missing(link.and_then(|link| link.read_link()))? else {
            return Ok(None);
        };
        fs::symlinkat(text, &self.target, name)?;
        let times = get_timestamps(stat);
        fs::utimensat(&self.target, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        let created = self.target.open_child(name)?;
        set_owner(&created, self.owner)?;
        Ok(Some(Usage::from_stat(&created.stat()?)))
    }

    fn copy_file(&mut self, name: &OsStr) -> io::Result<Option<Usage>> {
        let Some(source) = ignore_missing(self.source.directory().open_child(name))? else {
            return Ok(None);
        };
        let stat = source.stat()?;
        if get_file_type(&stat) != FileType::RegularFile {
            return Ok(None);
        }
        // The mtime distinguishes a file from a later one that reuses its inode number.
        let identity = (stat.st_nlink > 1).then(|| {
            let (seconds, nanoseconds) = (stat.st_mtime, stat.st_mtime_nsec);
            format!("{}-{seconds}-{nanoseconds}", stat.st_ino)
        });
        if let Some(identity) = &identity {
            match fs::linkat(&self.linked, identity, &self.target, name, AtFlags::empty()) {
                Ok(()) => return Ok(Some(Usage::ONE_INODE)),
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(errno.into()),
            }
        }

        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let private = Mode::RUSR | Mode::WUSR;
        let target = File::from(fs::openat(&self.target, name, flags, private)?);
        copy_contents(&source.reopen_for_reading()?, &target, get_size(&stat))?;
        copy_attributes(
            &source,
            &format_fd_path(&target),
            &mut self.attribute_buffer,
        )?;
        set_owner(&target, self.owner)?;
        copy_mode_and_times(&stat, &format_fd_path(&target))?;
        if let Some(identity) = identity {
            fs::linkat(&self.target, name, &self.linked, identity, AtFlags::empty())?;
        }
        Ok(Some(Usage::from_stat(&fs::fstat(&target)?)))
    }
}

fn copy_contents(mut source: &File, mut target: &File, size: u64) -> io::Result<()> {
    if size == 0 || fs::ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    let mut position = 0;
    while position < size {
        let extent = fs::seek(source, SeekFrom::Data(position))
            .and_then(|start| Ok((start, fs::seek(source, SeekFrom::Hole(start))?)));
        let (start, end) = match extent {
            Err(Errno::NXIO) => break,
            other => other?,
        };
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        // Between two files, this is `copy_file_range`.
        let length = end.min(size).saturating_sub(start);
        io::copy(&mut source.take(length), &mut target)?;
        position = end.max(start + 1);
    }
    target.set_len(size)
}

fn copy_attributes(source: &Handle, target: &str, buffer: &mut [u8]) -> io::Result<()> {
    let (names, value) = buffer.split_at_mut(ATTRIBUTE_BYTES);
    let listed =
        match source.run_with_access(|file| fs::listxattr(format_fd_path(file), &mut *names)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => 0,
            other => other?,
        };
    let names = names[..listed].split(|&byte| byte == 0);
    for name in names.filter(|name| name.starts_with(b"user.")) {
        match source.run_with_access(|file| fs::getxattr(format_fd_path(file), name, &mut *value)) {
            Ok(length) => fs::setxattr(target, name, &value[..length], XattrFlags::empty())?,
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NODATA) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn copy_mode_and_times(source: &Stat, target: &str) -> io::Result<()> {
    let mode = Mode::from_raw_mode(source.st_mode) - (Mode::SUID | Mode::SGID);
    fs::chmod(target, mode)?;
    fs::utimensat(CWD, target, &get_timestamps(source), AtFlags::empty())?;
    Ok(())
}

fn get_timestamps(stat: &Stat) -> Timestamps {
    Timestamps {
        last_access: Timespec {
            tv_sec: stat.st_atime,
            tv_nsec: stat.st_atime_nsec as _,
        },
        last_modification: Timespec {
            tv_sec: stat.st_mtime,
            tv_nsec: stat.st_mtime_nsec as _,
        },
    }
}
