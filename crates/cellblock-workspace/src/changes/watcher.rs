//! The server's shared inotify instance, with per-session limits.
//!
//! A session that exceeds the event rate limit loses the watches that produce the events, and a
//! session with many directories gets watches for only some. Its unwatched directories are then
//! scanned.

use std::collections::HashMap;
use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::events::{DIRECTORY_CHANGES, get_event_name};
use crate::handle::{Handle, format_fd_path};

/// The maximum number of events from one session in one `RATE_WINDOW`.
const MAX_EVENTS_PER_WINDOW: usize = 4096;
const RATE_WINDOW: Duration = Duration::from_millis(100);
/// The maximum number of changed names stored for a session between two scans.
const MAX_TOUCHED_NAMES: usize = 8192;
/// The number of watches that a session gets regardless of other sessions' use.
const GUARANTEED_WATCHES: usize = 32;
/// The delay between reads, during which Linux coalesces repeated writes to one file.
const READ_INTERVAL: Duration = Duration::from_millis(2);
const MIN_EVENT_BYTES: u64 = 16;

#[derive(Clone)]
pub struct Watcher(Arc<Shared>);

struct Shared {
    /// `None` if `inotify_init1` failed, in which case every directory is scanned.
    queue: Option<OwnedFd>,
    /// The value of `fs.inotify.max_user_watches`.
    max_user_watches: usize,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// The subscriber that each watch reports to.
    watches: HashMap<i32, u64>,
    subscribers: HashMap<u64, Subscriber>,
    next_subscriber: u64,
}

#[derive(Default)]
struct Subscriber {
    events: PendingEvents,
    touched_name_count: usize,
    watches: usize,
    window: Option<(Instant, usize)>,
}

/// The entries that a subscriber must rescan.
#[derive(Default)]
pub(super) struct PendingEvents {
    /// For each watch, the names that had events, and whether their content is known to have
    /// changed.
    pub(super) touched: HashMap<i32, HashMap<OsString, bool>>,
    /// Watches that have been removed.
    pub(super) lost: Vec<i32>,
    /// The inotify queue overflowed, so any event may have been dropped.
    pub(super) overflowed: bool,
}

impl Watcher {
    pub fn start() -> Self {
        let setting = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let max_user_watches = setting.ok().and_then(|text| text.trim().parse().ok());
        let watcher = Self::without_reader_thread(max_user_watches.unwrap_or(8192));
        let shared = Arc::downgrade(&watcher.0);
        let reader = std::thread::Builder::new().name("file-events".into());
        if let Err(error) = reader.spawn(move || run_reader(&shared)) {
            tracing::warn!(%error, "file events will be read only at the ends of cells");
        }
        watcher
    }

    /// Creates a watcher without a reader thread. Its queue is read only when a tracker needs it.
    pub(crate) fn without_reader_thread(max_user_watches: usize) -> Self {
        let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).inspect_err(
            |error| tracing::warn!(%error, "no inotify: workspaces will be scanned at every cell"),
        );
        Self(Arc::new(Shared {
            queue: queue.ok(),
            max_user_watches,
            registry: Mutex::default(),
        }))
    }

    pub(super) fn subscribe(&self) -> Subscription {
        let mut registry = self.0.registry.lock();
        let id = registry.next_subscriber;
        registry.next_subscriber += 1;
        registry.subscribers.insert(id, Subscriber::default());
        let shared = Arc::clone(&self.0);
        Subscription { shared, id }
    }
}

/// Drains the inotify queue. The `poll` timeout lets the thread exit after the watcher is dropped.
fn run_reader(shared: &Weak<Shared>) {
    let timeout = Timespec {
        tv_sec: 1,
        tv_nsec: 0,
    };
    while let Some(shared) = shared.upgrade() {
        let Some(queue) = &shared.queue else { return };
        let _ = poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&timeout));
        shared.registry.lock().drain(queue);
        drop(shared);
        std::thread::sleep(READ_INTERVAL);
    }
}

impl Registry {
    /// Delivers the events that are queued now. Events that arrive meanwhile are left for the next
    /// call.
    fn drain(&mut self, queue: &OwnedFd) {
        let queued_bytes = rustix::io::ioctl_fionread(queue).unwrap_or(u64::MAX);
        let mut max_event_count = queued_bytes / MIN_EVENT_BYTES;
        if max_event_count == 0 {
            return;
        }
        let now = Instant::now();
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(queue, &mut buffer);
        while max_event_count > 0 || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { return };
            max_event_count = max_event_count.saturating_sub(1);
            self.deliver(queue, &event, now);
        }
    }

    fn deliver(&mut self, queue: &OwnedFd, event: &inotify::Event<'_>, now: Instant) {
        let (watch, flags) = (event.wd(), event.events());
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            for state in self.subscribers.values_mut() {
                state.events.overflowed = true;
            }
        }
        let subscriber = self.watches.get(&watch);
        let Some(state) = subscriber.and_then(|id| self.subscribers.get_mut(id)) else {
            return;
        };
        if flags.contains(ReadFlags::IGNORED) {
            return self.revoke_watch(watch);
        }
        if state.count_event_and_check_limits(now) {
            let _ = inotify::remove_watch(queue, watch);
            return self.revoke_watch(watch);
        }
        if let Some(name) = get_event_name(event)
            && !flags.contains(ReadFlags::ISDIR | ReadFlags::ATTRIB)
        {
            let names = state.events.touched.entry(watch).or_default();
            let is_known_changed = !flags.intersects(ReadFlags::ATTRIB | ReadFlags::CLOSE_WRITE);
            if let Some(was_known_changed) = names.get_mut(name) {
                *was_known_changed |= is_known_changed;
            } else {
                names.insert(name.to_owned(), is_known_changed);
                state.touched_name_count += 1;
            }
        }
    }

    /// Unregisters `watch` and reports its loss to the subscriber.
    fn revoke_watch(&mut self, watch: i32) {
        let subscriber = self.watches.remove(&watch);
        if let Some(state) = subscriber.and_then(|id| self.subscribers.get_mut(&id)) {
            state.watches -= 1;
            state.events.lost.push(watch);
        }
    }
}

impl Subscriber {
    /// Counts one event, and returns whether the subscriber is over a limit.
    fn count_event_and_check_limits(&mut self, now: Instant) -> bool {
        self.window.take_if(|(start, _)| now - *start > RATE_WINDOW);
        let (_, event_count) = self.window.get_or_insert((now, 0));
        *event_count += 1;
        *event_count > MAX_EVENTS_PER_WINDOW || self.touched_name_count >= MAX_TOUCHED_NAMES
    }
}

/// One tracker's registration with the watcher.
pub(super) struct Subscription {
    shared: Arc<Shared>,
    id: u64,
}

impl Subscription {
    fn with_subscriber<T>(&self, read: impl FnOnce(&mut Subscriber) -> T) -> T {
        let mut registry = self.shared.registry.lock();
        if let Some(queue) = &self.shared.queue {
            registry.drain(queue);
        }
        read(registry.subscribers.entry(self.id).or_default())
    }

    pub(super) fn has_events(&self) -> bool {
        self.with_subscriber(|Subscriber { events, .. }| {
            events.overflowed || !events.touched.is_empty() || !events.lost.is_empty()
        })
    }

    pub(super) fn take_events(&self) -> PendingEvents {
        self.with_subscriber(|state| {
            state.touched_name_count = 0;
            std::mem::take(&mut state.events)
        })
    }

    /// Returns `None` if a watch limit is reached. An inode that is already watched keeps its
    /// descriptor.
    pub(super) fn watch(&self, directory: &Handle) -> Option<i32> {
        let queue = self.shared.queue.as_ref()?;
        let max_user_watches = self.shared.max_user_watches;
        // A write through `mmap` produces no `IN_MODIFY`, only the later `IN_CLOSE_WRITE`.
        let flags = DIRECTORY_CHANGES | WatchFlags::CLOSE_WRITE;
        let mut registry = self.shared.registry.lock();
        let watch =
            directory.run_with_access(|at| inotify::add_watch(queue, format_fd_path(at), flags));
        let watch = watch.ok()?;
        if registry.watches.get(&watch) == Some(&self.id) {
            return Some(watch);
        }
        // An older tracker of the same workspace may still own this watch.
        registry.revoke_watch(watch);
        let total_watch_count = registry.watches.len();
        let state = registry.subscribers.entry(self.id).or_default();
        let is_within_limits = state.watches < GUARANTEED_WATCHES
            || (state.watches < max_user_watches / 8 && total_watch_count < max_user_watches / 2);
        if !is_within_limits {
            let _ = inotify::remove_watch(queue, watch);
            registry.drain(queue);
            return None;
        }
        state.watches += 1;
        registry.watches.insert(watch, self.id);
        Some(watch)
    }

    pub(super) fn unwatch(&self, watch: i32) {
        let mut registry = self.shared.registry.lock();
        if let Some(queue) = &self.shared.queue
            && registry.watches.get(&watch) == Some(&self.id)
        {
            registry.watches.remove(&watch);
            registry.subscribers.entry(self.id).or_default().watches -= 1;
            let _ = inotify::remove_watch(queue, watch);
            // Each removal queues an event, and thousands would overflow the queue.
            registry.drain(queue);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.shared.registry.lock().subscribers.remove(&self.id);
    }
}
