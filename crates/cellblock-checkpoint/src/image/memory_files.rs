//! Files that would not outlive the jail: those in `/dev/shm`, and open files that have no name.
//!
//! Each is mapped while an image is written, which makes its content part of the image.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use crate::descriptors::DescriptorTable;
use crate::error::{Context, Result};
use crate::procfs::{self, open_for_reading};
use crate::protocol::{PAGE_BYTES, is_zero_page};

pub(super) struct MemoryFiles(Vec<MemoryFile>);

struct MemoryFile {
    location: Location,
    status: Stat,
    /// Zero for a directory or an empty file.
    address: usize,
}

enum Location {
    Path(CString),
    Descriptor(RawFd),
}

impl MemoryFiles {
    pub(super) fn capture(descriptors: &DescriptorTable, save_dev_shm: bool) -> Result<Self> {
        let mut files = Self(Vec::new());
        for file in descriptors
            .list_files()
            .filter(|file| is_regular(file.get_status()) && file.get_status().st_nlink == 0)
        {
            let mut add = || {
                files.add(
                    Location::Descriptor(file.get_number()),
                    file.open_pinned(OFlags::RDONLY)?,
                )
            };
            add().context(format_args!("save {}", file.get_path().to_string_lossy()))?;
        }
        if save_dev_shm {
            files.add_tree(c"/dev/shm").context("save /dev/shm")?;
        }
        Ok(files)
    }

    fn add(&mut self, location: Location, file: OwnedFd) -> Result<(), Errno> {
        let status = rustix::fs::fstat(&file)?;
        let mut address = 0;
        if is_regular(&status) && status.st_size > 0 {
            // SAFETY: Linux chooses the address, so no mapping is replaced.
            address = unsafe {
                rustix::mm::mmap(
                    std::ptr::null_mut(),
                    status.st_size as usize,
                    ProtFlags::READ,
                    MapFlags::SHARED,
                    file,
                    0,
                )
            }? as usize;
        }
        self.0.push(MemoryFile {
            location,
            status,
            address,
        });
        Ok(())
    }

    /// A directory precedes its entries.
    fn add_tree(&mut self, root: &CStr) -> Result<(), Errno> {
        let mut directories = vec![root.to_owned()];
        while let Some(directory) = directories.pop() {
            for entry in Dir::new(open_for_reading(&directory)?)? {
                let entry = entry?;
                let (name, file_type) = (entry.file_name().to_bytes(), entry.file_type());
                if name == b"."
                    || name == b".."
                    || ![FileType::RegularFile, FileType::Directory].contains(&file_type)
                {
                    continue;
                }
                let path = CString::new([directory.to_bytes(), b"/", name].concat())
                    .map_err(|_| Errno::INVAL)?;
                directories.extend((file_type == FileType::Directory).then(|| path.clone()));
                self.add(Location::Path(path.clone()), open_for_reading(&path)?)?;
            }
        }
        Ok(())
    }

    pub(super) fn restore(&self, descriptors: &DescriptorTable) -> Result<()> {
        for file in &self.0 {
            match &file.location {
                Location::Path(path) => match file.restore_at_path(path) {
                    // Another kernel of the session has restored it, or is using it.
                    Err(Errno::EXIST) => Ok(()),
                    result => result.context(format_args!("restore {}", path.to_string_lossy())),
                },
                Location::Descriptor(number) => {
                    file.restore_unnamed(*number, descriptors)
                        .context(format_args!(
                            "restore the unnamed file at descriptor {number}"
                        ))
                }
            }?;
        }
        Ok(())
    }
}

fn is_regular(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::RegularFile
}

impl MemoryFile {
    fn restore_at_path(&self, path: &CStr) -> Result<(), Errno> {
        let mode = Mode::from_raw_mode(self.status.st_mode);
        if !is_regular(&self.status) {
            return rustix::fs::mkdirat(CWD, path, mode);
        }
        self.fill(&rustix::fs::open(
            path,
            OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            mode,
        )?)
    }

    /// Every descriptor that referred to the old inode gets the new one.
    fn restore_unnamed(&self, number: RawFd, descriptors: &DescriptorTable) -> Result<(), Errno> {
        // Not `O_TMPFILE`, which gVisor lacks.
        let path = format!("/tmp/.cellblock-{}-{number}", rustix::process::getpid());
        let file = rustix::fs::open(
            &path,
            OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        )?;
        rustix::fs::unlink(&path)?;
        self.fill(&file)?;
        let identity = (self.status.st_dev, self.status.st_ino);
        let mut holders = descriptors
            .list_files()
            .filter(|other| (other.get_status().st_dev, other.get_status().st_ino) == identity);
        holders.try_for_each(|holder| holder.pin(procfs::format_descriptor_path(file.as_raw_fd())))
    }

    /// Leaves a hole for each page of zeros. The old modification time shows a thaw that the file is unchanged.
    fn fill(&self, file: &OwnedFd) -> Result<(), Errno> {
        rustix::fs::ftruncate(file, self.status.st_size as u64)?;
        for (index, page) in self
            .get_content()
            .chunks(PAGE_BYTES)
            .enumerate()
            .filter(|(_, page)| !is_zero_page(page))
        {
            if rustix::io::pwrite(file, page, (index * PAGE_BYTES) as u64)? < page.len() {
                return Err(Errno::NOSPC);
            }
        }
        let time = Timespec {
            tv_sec: self.status.st_mtime,
            tv_nsec: self.status.st_mtime_nsec as _,
        };
        rustix::fs::futimens(
            file,
            &Timestamps {
                last_access: time,
                last_modification: time,
            },
        )
    }

    fn get_content(&self) -> &[u8] {
        match self.address {
            0 => &[],
            // SAFETY: the mapping has this size, and lasts until `self` is dropped.
            address => unsafe {
                std::slice::from_raw_parts(address as *const u8, self.status.st_size as usize)
            },
        }
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: `self` owns the mapping.
            let _ = unsafe { rustix::mm::munmap(self.address as _, self.status.st_size as usize) };
        }
    }
}
