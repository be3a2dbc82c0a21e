//! Records the process's open descriptors, and opens equivalent ones in a thawed copy.
//!
//! A forked descriptor shares its offset and locks with the original, and keeps a pipe or a port open.
//! So a frozen copy replaces each with an `O_PATH` placeholder, which keeps the number taken, fails
//! every read and write, and pins a file's inode even if the file has no name.

mod events;
mod files;
mod pipes;
mod sockets;

use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::{FileType, Mode, OFlags, Stat, fcntl_getfl, fcntl_setfl};
use rustix::io::{DupFlags, Errno, FdFlags};

use self::events::EventSource;
pub(crate) use self::events::HAS_DETAILED_FDINFO;
use self::files::OpenFile;
use self::pipes::PipeEnd;
use self::sockets::{BoundSocket, PairedSocket};
use crate::connection::ATTACHMENT_COUNT;
use crate::error::{Context, Result};
use crate::procfs::{self, SharedMapping};
use crate::report::{Difference, Report};

const ANONYMOUS_INODE_PREFIX: &[u8] = b"anon_inode:";

/// What only the kernel's Python code knows about descriptors.
pub(crate) struct Roles<'a> {
    /// The control socket, standard output and standard error. A thaw gets new ones.
    pub(crate) server_streams: [RawFd; ATTACHMENT_COUNT],
    /// A thawed copy does not have these.
    pub(crate) omitted: &'a [RawFd],
    /// If one of these files has grown, writing can continue at its new end.
    pub(crate) appendable: &'a [RawFd],
    /// The frozen copy keeps these open, so that their peers do not react to the kernel's death.
    pub(crate) held: &'a [RawFd],
}

pub(crate) struct DescriptorTable(Vec<Descriptor>);

struct Descriptor {
    number: RawFd,
    close_on_exec: bool,
    flags: OFlags,
    status: Stat,
    /// The target of its link in `/proc/self/fd`.
    path: CString,
    kind: Kind,
}

enum Kind {
    /// An index into [`Roles::server_streams`].
    ServerStream(usize),
    /// It shares its open file description with this lower descriptor.
    Duplicate(RawFd),
    File(OpenFile),
    Pipe(PipeEnd),
    PairedSocket(PairedSocket),
    BoundSocket(Box<BoundSocket>),
    EventSource(EventSource),
    /// Its state cannot be read, so the frozen copy keeps it open, and cannot become an image.
    Inherited,
    /// Its other end is outside the process.
    External,
}

fn borrow_descriptor(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: every other thread is stopped, so the descriptors in the table stay open.
    unsafe { BorrowedFd::borrow_raw(number) }
}

fn is_same_inode(first: &Stat, second: &Stat) -> bool {
    (first.st_dev, first.st_ino) == (second.st_dev, second.st_ino)
}

/// `kcmp` is denied in a jail. Duplicates share their status flags, so this toggles one and compares.
fn are_duplicates(first: &Descriptor, second: &Descriptor) -> bool {
    if first.flags != second.flags || !is_same_inode(&first.status, &second.status) {
        return false;
    }
    let _ = fcntl_setfl(first, first.flags ^ OFlags::NONBLOCK);
    let has_followed = fcntl_getfl(second).is_ok_and(|flags| flags != second.flags);
    let _ = fcntl_setfl(first, first.flags);
    has_followed
}

fn open_placeholder(path: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        borrow_descriptor(self.number)
    }
}

impl Descriptor {
    fn capture(number: RawFd) -> Result<Self, Errno> {
        let descriptor = borrow_descriptor(number);
        Ok(Self {
            number,
            close_on_exec: rustix::io::fcntl_getfd(descriptor)?.contains(FdFlags::CLOEXEC),
            flags: fcntl_getfl(descriptor)?,
            status: rustix::fs::fstat(descriptor)?,
            path: CString::default(),
            kind: Kind::External,
        })
    }

    fn get_file_type(&self) -> FileType {
        FileType::from_raw_mode(self.status.st_mode)
    }

    /// Makes this number refer to `source`'s open file description.
    fn replace_with(&self, source: impl AsFd) -> Result<(), Errno> {
        // SAFETY: the table owns its numbers, and `dup3` only needs the number.
        let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(self.number) });
        let flags = if self.close_on_exec {
            DupFlags::CLOEXEC
        } else {
            DupFlags::empty()
        };
        rustix::io::dup3(source, &mut target, flags)
    }

    /// As [`Self::replace_with`], for a new pipe, socket or event source.
    fn install(&self, source: impl AsFd) -> Result<(), Errno> {
        fcntl_setfl(&source, self.flags)?;
        self.replace_with(source)
    }

    /// Installs a stream whose other end is closed, as if the peer had exited.
    fn install_disconnected(&self) -> Result<(), Errno> {
        match self.get_file_type() {
            FileType::Fifo => self.install(pipes::create_disconnected(self.flags)?),
            _ => self.install(sockets::create_disconnected()?),
        }
    }
}

impl DescriptorTable {
    pub(crate) fn capture(roles: &Roles) -> Result<Self> {
        let (numbers, listing) = procfs::list_numbers("/proc/self/fd")?;
        let mut numbers: Vec<_> = numbers.into_iter().map(|number| number as RawFd).collect();
        numbers.retain(|number| *number != listing && !roles.omitted.contains(number));
        numbers.sort_unstable();
        let capture = |number| {
            Descriptor::capture(number).context(format_args!("inspect descriptor {number}"))
        };
        let mut table = Self(numbers.into_iter().map(capture).collect::<Result<_>>()?);

        let streams = roles
            .server_streams
            .map(|number| table.find(number).map(|stream| stream.status));
        for index in 0..table.0.len() {
            let descriptor = &mut table.0[index];
            let is_stream = |stream: &Option<Stat>| {
                stream.is_some_and(|stream| is_same_inode(&stream, &descriptor.status))
            };
            if let Some(stream_index) = streams.iter().position(is_stream) {
                descriptor.kind = Kind::ServerStream(stream_index);
                continue;
            }
            let link = procfs::format_descriptor_path(descriptor.number);
            descriptor.path =
                rustix::fs::readlink(&link, Vec::new()).context(format_args!("read {link}"))?;
            table.0[index].kind = table.classify(index, roles)?;
        }
        sockets::match_pairs(&mut table.0)?;
        if table
            .0
            .iter()
            .any(|descriptor| matches!(descriptor.kind, Kind::Inherited))
        {
            // An inherited epoll instance watches these very objects.
            let is_watchable = |kind: &Kind| {
                matches!(
                    kind,
                    Kind::Pipe(_) | Kind::PairedSocket(_) | Kind::BoundSocket(_)
                )
            };
            table
                .0
                .iter_mut()
                .filter(|descriptor| is_watchable(&descriptor.kind))
                .for_each(|descriptor| descriptor.kind = Kind::Inherited);
        }
        Ok(table)
    }

    fn classify(&self, index: usize, roles: &Roles) -> Result<Kind> {
        let descriptor = &self.0[index];
        if let Some(original) = self.0[..index]
            .iter()
            .find(|earlier| are_duplicates(earlier, descriptor))
        {
            return Ok(Kind::Duplicate(original.number));
        }
        if descriptor
            .path
            .to_bytes()
            .starts_with(ANONYMOUS_INODE_PREFIX)
        {
            return events::classify(descriptor);
        }
        match descriptor.get_file_type() {
            FileType::Fifo => pipes::classify(descriptor, &self.0),
            FileType::Socket => Ok(sockets::classify(descriptor)),
            _ => files::classify(descriptor, roles.appendable.contains(&descriptor.number)),
        }
    }

    fn find(&self, number: RawFd) -> Option<&Descriptor> {
        self.0
            .binary_search_by_key(&number, |descriptor| descriptor.number)
            .ok()
            .map(|index| &self.0[index])
    }

    pub(crate) fn list_files(&self) -> impl Iterator<Item = files::FileDescriptor<'_>> {
        self.0
            .iter()
            .filter_map(|descriptor| match &descriptor.kind {
                Kind::File(file) => Some(files::FileDescriptor::new(descriptor, file)),
                _ => None,
            })
    }

    /// The event source that prevents an image.
    pub(crate) fn find_inherited(&self) -> Option<&CStr> {
        self.0
            .iter()
            .filter(|descriptor| matches!(descriptor.kind, Kind::Inherited))
            .map(|descriptor| descriptor.path.as_c_str())
            .find(|path| path.to_bytes().starts_with(ANONYMOUS_INODE_PREFIX))
    }

    /// Runs in a new frozen copy, which then shares no open file description with the kernel.
    pub(crate) fn detach(&self, roles: &Roles) -> Result<()> {
        let detach = || {
            let root = open_placeholder(c"/")?;
            for descriptor in &self.0 {
                match descriptor.kind {
                    Kind::Inherited => {}
                    Kind::External if roles.held.contains(&descriptor.number) => {}
                    Kind::File(_) => descriptor.replace_with(open_placeholder(
                        procfs::format_descriptor_path(descriptor.number),
                    )?)?,
                    _ => descriptor.replace_with(&root)?,
                }
            }
            Ok(())
        };
        detach().context("release the kernel's descriptors")?;
        // A mapping keeps alive the `flock` of the description that it was made from.
        if self.list_files().any(|file| file.has_description_lock()) {
            for mapping in SharedMapping::list()? {
                mapping
                    .map_again()
                    .context("release the lock on a mapped file")?;
            }
        }
        Ok(())
    }

    /// Runs in a resumed image, whose only descriptor is `socket`. Gives every number in the table a
    /// placeholder that pins no file, and returns the socket under a number that is not in the table.
    pub(crate) fn reserve_numbers(&self, socket: OwnedFd) -> Result<OwnedFd, Errno> {
        let move_to_free_number = |descriptor: OwnedFd| {
            let is_free = |number: &RawFd| {
                self.find(*number).is_none()
                    && rustix::io::fcntl_getfd(borrow_descriptor(*number)).is_err()
            };
            rustix::io::fcntl_dupfd_cloexec(descriptor, (0..).find(is_free).unwrap_or_default())
        };
        let socket = move_to_free_number(socket)?;
        let root = move_to_free_number(open_placeholder(c"/")?)?;
        self.0
            .iter()
            .try_for_each(|descriptor| descriptor.replace_with(&root))?;
        Ok(socket)
    }

    /// Runs in a thawed copy, before its threads continue.
    pub(crate) fn restore(
        &self,
        server_streams: &[OwnedFd; ATTACHMENT_COUNT],
        report: &mut Report,
    ) -> Result<(), Errno> {
        let mut reopened = Vec::new();
        for descriptor in &self.0 {
            let result = match &descriptor.kind {
                Kind::ServerStream(index) => descriptor.replace_with(&server_streams[*index]),
                Kind::Duplicate(original) => descriptor.replace_with(borrow_descriptor(*original)),
                Kind::File(file) => {
                    let file = files::FileDescriptor::new(descriptor, file);
                    reopened.extend(file.reopen(report).then_some(file));
                    Ok(())
                }
                Kind::Pipe(end) => end.restore(descriptor, &self.0),
                Kind::PairedSocket(socket) => socket.restore(descriptor, self),
                Kind::BoundSocket(socket) => socket.restore(descriptor),
                Kind::EventSource(source) => source.restore(descriptor),
                Kind::Inherited => Ok(()),
                Kind::External => Err(Errno::NOTCONN),
            };
            if result.is_err() {
                descriptor.install_disconnected()?;
                report.add(
                    Difference::Disconnected,
                    descriptor.number,
                    descriptor.path.to_bytes(),
                );
            }
        }
        for descriptor in &self.0 {
            if let Kind::EventSource(source) = &descriptor.kind {
                source.restore_interests(descriptor);
            }
        }
        // Last, because closing any descriptor of a file releases the process's POSIX locks on it.
        reopened.iter().for_each(|file| file.restore_locks(report));
        Ok(())
    }
}

/// Closes descriptors that [`Roles::omitted`] listed, in a frozen copy.
pub(crate) fn close_omitted(roles: &Roles, keep: BorrowedFd) {
    for number in roles
        .omitted
        .iter()
        .filter(|number| **number != keep.as_raw_fd())
    {
        // SAFETY: the kernel's Python code does not use these descriptors after a thaw.
        drop(unsafe { OwnedFd::from_raw_fd(*number) });
    }
}

/// Gives `descriptor` the number `target`, and closes every other descriptor of the process.
pub(crate) fn close_all_except(descriptor: OwnedFd, target: RawFd) -> Result<OwnedFd> {
    let (numbers, listing) = procfs::list_numbers("/proc/self/fd")?;
    let number = descriptor.into_raw_fd();
    // SAFETY: the caller discards the process's memory, so nothing uses these descriptors again.
    unsafe {
        let is_other = |other: &RawFd| ![number, listing].contains(other);
        numbers
            .into_iter()
            .map(|other| other as RawFd)
            .filter(is_other)
            .for_each(|other| drop(OwnedFd::from_raw_fd(other)));
        let descriptor = OwnedFd::from_raw_fd(number);
        if number == target {
            return Ok(descriptor);
        }
        rustix::io::fcntl_dupfd_cloexec(descriptor, target).context("move the loader's socket")
    }
}
