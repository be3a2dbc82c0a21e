//! Streams a directory's file events to a client.
//!
//! Each stream has its own inotify instance, whose queue serves as its buffer. A high event rate or
//! a stalled client therefore affects no other stream.

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::stream::{self, Stream};
use rustix::fs::FileType;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Serialize;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::OwnedSemaphorePermit;
use utoipa::ToSchema;

use super::error::{Error, Result, ignore_missing};
use super::handle::{Handle, format_fd_path, get_file_type};
use super::path::{FilePath, is_within_path_limits};
use super::slow_to_drop::SlowToDrop;
use super::storage::{MAX_WATCHES_PER_SESSION, Storage};
use super::walk::{Step, Walk};
use cellblock_model::tasks::run_blocking;

pub const MAX_WATCHED_DIRECTORIES: usize = 4096;
const MAX_PENDING_EVENTS: usize = 16_384;

/// Changes to the names, contents and modes of a directory's entries.
pub(super) const DIRECTORY_CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileEventKind {
    Create,
    Write,
    Remove,
    /// The path was renamed. Its new name, if that is watched, gets a `create`.
    Rename,
    Chmod,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, ToSchema)]
pub struct FileEvent {
    /// Relative to the watched directory.
    pub path: String,
    pub kind: FileEventKind,
}

impl Storage {
    /// Streams a directory's future events until it is removed.
    ///
    /// If events are lost because the reader lags, the stream ends with an error.
    pub async fn watch(
        self: &Arc<Self>,
        path: &FilePath,
        recursive: bool,
    ) -> Result<impl Stream<Item = Result<FileEvent>> + Send + use<>> {
        let permit = Arc::clone(&self.watch_permits).try_acquire_owned();
        let permit = permit.map_err(|_| {
            Error::Busy(format!(
                "a session can have {MAX_WATCHES_PER_SESSION} directory watches at a time"
            ))
        })?;
        let watch = self.run_blocking(path, move |storage, path| {
            let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .map_err(|errno| map_inotify_error(errno.into()))?;
            let mut watch = DirectoryWatch {
                queue: SlowToDrop::new(Receiver::from_owned_fd_unchecked(queue)?),
                storage: Arc::clone(storage),
                root: path.clone(),
                recursive,
                directories: HashMap::new(),
                pending_events: VecDeque::new(),
                last_move_cookie: None,
                _permit: permit,
            };
            watch.add_tree(
                storage.resolver.resolve_directory(path)?,
                Path::new(""),
                false,
            )?;
            Ok(watch)
        });
        Ok(stream::try_unfold(watch.await?, DirectoryWatch::next))
    }
}

struct DirectoryWatch {
    /// An inotify descriptor. `pipe::Receiver` is used to wait for readability without unsafe code.
    queue: SlowToDrop<Receiver>,
    storage: Arc<Storage>,
    root: FilePath,
    recursive: bool,
    directories: HashMap<i32, PathBuf>,
    pending_events: VecDeque<FileEvent>,
    /// The cookie that pairs the two halves of a rename.
    last_move_cookie: Option<u32>,
    _permit: OwnedSemaphorePermit,
}

struct RawEvent {
    watch: i32,
    flags: ReadFlags,
    cookie: u32,
    name: Option<OsString>,
}

impl DirectoryWatch {
    async fn next(mut self) -> Result<Option<(FileEvent, Self)>> {
        loop {
            if let Some(event) = self.pending_events.pop_front() {
                return Ok(Some((event, self)));
            }
            if self.directories.is_empty() {
                return Ok(None);
            }
            self.queue.readable().await?;
            let raw_events = match self.queue.try_io(|| read_raw_events(&self.queue)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                other => other?,
            };
            self = run_blocking(move || {
                for raw_event in raw_events {
                    self.handle_raw_event(raw_event)?;
                }
                Ok::<_, Error>(self)
            })
            .await?;
        }
    }

    fn handle_raw_event(&mut self, raw_event: RawEvent) -> Result<()> {
        let has = |flags| raw_event.flags.intersects(flags);
        if has(ReadFlags::QUEUE_OVERFLOW) {
            return Err(build_overflow_error());
        }
        if has(ReadFlags::IGNORED) {
            self.directories.remove(&raw_event.watch);
        }
        let (Some(directory), Some(name)) =
            (self.directories.get(&raw_event.watch), &raw_event.name)
        else {
            return Ok(());
        };
        let path = directory.join(name);
        if has(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.emit_event(&path, FileEventKind::Create)?;
            let is_moved_in =
                has(ReadFlags::MOVED_TO) && self.last_move_cookie != Some(raw_event.cookie);
            if has(ReadFlags::ISDIR) {
                self.add_new_directory(&path)?;
            } else if is_moved_in {
                // A file moved in from outside, such as an upload, has new content.
                self.emit_event(&path, FileEventKind::Write)?;
            }
            Ok(())
        } else if has(ReadFlags::MOVED_FROM) {
            self.last_move_cookie = Some(raw_event.cookie);
            if has(ReadFlags::ISDIR) {
                let moved = self.directories.extract_if(|_, at| at.starts_with(&path));
                moved.for_each(|(watch, _)| _ = inotify::remove_watch(&*self.queue, watch));
            }
            self.emit_event(&path, FileEventKind::Rename)
        } else if has(ReadFlags::DELETE) {
            self.emit_event(&path, FileEventKind::Remove)
        } else if has(ReadFlags::MODIFY) {
            self.emit_event(&path, FileEventKind::Write)
        } else {
            self.emit_event(&path, FileEventKind::Chmod)
        }
    }

    fn emit_event(&mut self, path: &Path, kind: FileEventKind) -> Result<()> {
        if self.pending_events.len() == MAX_PENDING_EVENTS {
            return Err(build_overflow_error());
        }
        let path = path.to_string_lossy().into_owned();
        self.pending_events.push_back(FileEvent { path, kind });
        Ok(())
    }

    fn add_new_directory(&mut self, path: &Path) -> Result<()> {
        if !self.recursive || !is_within_path_limits(path) {
            return Ok(());
        }
        let root = self.storage.resolver.resolve_directory(&self.root);
        let added = root.and_then(|root| self.add_tree(root.descend(path)?, path, true));
        match added {
            Err(Error::Io(error)) => {
                ignore_missing::<()>(Err(error))?;
                Ok(())
            }
            other => other,
        }
    }

    /// If `is_new`, also emits events for the entries that were created before the watch was added.
    fn add_tree(&mut self, directory: Handle, path: &Path, is_new: bool) -> Result<()> {
        self.add_watch(&directory, path)?;
        if !self.recursive {
            return Ok(());
        }
        let mut walk = Walk::new(directory)?;
        while let Some(step) = walk.step()? {
            let Step::Found(name, stat) = step else {
                continue;
            };
            let path = path.join(walk.build_path(&name));
            if is_new {
                self.emit_event(&path, FileEventKind::Create)?;
            }
            match get_file_type(&stat) {
                FileType::RegularFile if is_new && stat.st_size > 0 => {
                    self.emit_event(&path, FileEventKind::Write)?;
                }
                FileType::Directory if is_within_path_limits(&path) => {
                    // Add the watch before reading the directory, so that no change in between is
                    // missed.
                    if let Some(directory) = ignore_missing(walk.directory().open_directory(&name))?
                    {
                        self.add_watch(&directory, &path)?;
                        walk.enter(&name)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn add_watch(&mut self, directory: &Handle, path: &Path) -> Result<()> {
        if self.directories.len() == MAX_WATCHED_DIRECTORIES {
            return Err(Error::InvalidPath(format!(
                "a watch can cover at most {MAX_WATCHED_DIRECTORIES} directories"
            )));
        }
        let watch = directory.run_with_access(|at| {
            inotify::add_watch(&*self.queue, format_fd_path(at), DIRECTORY_CHANGES)
        });
        self.directories
            .insert(watch.map_err(map_inotify_error)?, path.to_owned());
        Ok(())
    }
}

/// Reads the events of one `read` call.
fn read_raw_events(queue: &Receiver) -> io::Result<Vec<RawEvent>> {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut reader = inotify::Reader::new(queue, &mut buffer);
    let mut raw_events = Vec::new();
    while raw_events.is_empty() || !reader.is_buffer_empty() {
        let event = reader.next()?;
        raw_events.push(RawEvent {
            watch: event.wd(),
            flags: event.events(),
            cookie: event.cookie(),
            name: get_event_name(&event).map(OsStr::to_owned),
        });
    }
    Ok(raw_events)
}

pub(super) fn get_event_name<'event>(event: &'event inotify::Event<'_>) -> Option<&'event OsStr> {
    Some(OsStr::from_bytes(event.file_name()?.to_bytes()))
}

fn build_overflow_error() -> Error {
    Error::Busy("files changed faster than the events were read, and some were lost".into())
}

fn map_inotify_error(error: io::Error) -> Error {
    let setting = match Errno::from_io_error(&error) {
        Some(Errno::MFILE) => "fs.inotify.max_user_instances",
        Some(Errno::NOSPC) => "fs.inotify.max_user_watches",
        _ => return error.into(),
    };
    Error::Busy(format!("the host has reached its inotify limit {setting}"))
}
