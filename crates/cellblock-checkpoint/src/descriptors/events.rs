//! epoll instances, eventfds, timerfds and signalfds, whose state `/proc/self/fdinfo` shows.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::LazyLock;

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;

use super::{Descriptor, Kind, borrow_descriptor};
use crate::error::{Context, Result};
use crate::procfs::DescriptorInfo;
use crate::syscall::syscall;

/// False under gVisor.
pub(crate) static HAS_DETAILED_FDINFO: LazyLock<bool> = LazyLock::new(|| {
    let Ok(probe) = eventfd(0, EventfdFlags::CLOEXEC) else {
        return false;
    };
    DescriptorInfo::read(probe.as_raw_fd())
        .is_ok_and(|info| info.find_number("eventfd-count:", 16).is_some())
});

pub(super) enum EventSource {
    Epoll(Vec<Interest>),
    Counter {
        count: u64,
        is_semaphore: bool,
    },
    /// `setting` is a `struct itimerspec`, with the time that is left.
    Timer {
        clock: u64,
        setting: [i64; 4],
        has_expired: bool,
    },
    Signals {
        mask: u64,
    },
}

pub(super) struct Interest {
    target: RawFd,
    events: u32,
    data: u64,
}

impl Interest {
    /// Parses the fields of a `tfd:` line: `5 events: 19 data: 5 ...`.
    fn parse(fields: Vec<&str>) -> Option<Self> {
        let [target, _, events, _, data, ..] = fields[..] else {
            return None;
        };
        Some(Self {
            target: target.parse().ok()?,
            events: u32::from_str_radix(events, 16).ok()?,
            data: u64::from_str_radix(data, 16).ok()?,
        })
    }
}

pub(super) fn classify(descriptor: &Descriptor) -> Result<Kind> {
    if !*HAS_DETAILED_FDINFO {
        return Ok(Kind::Inherited);
    }
    let info = DescriptorInfo::read(descriptor.number)?;
    let get_number = |key, radix| info.find_number(key, radix).unwrap_or(0);
    Ok(Kind::EventSource(match descriptor.path.to_bytes() {
        b"anon_inode:[eventpoll]" => EventSource::Epoll(
            info.find_lines("tfd:")
                .filter_map(Interest::parse)
                .collect(),
        ),
        b"anon_inode:[eventfd]" => EventSource::Counter {
            count: get_number("eventfd-count:", 16),
            is_semaphore: get_number("eventfd-semaphore:", 10) == 1,
        },
        b"anon_inode:[timerfd]" => {
            let mut setting = [0; 4];
            // SAFETY: the array has the size of a `struct itimerspec`.
            unsafe { syscall!(SYS_timerfd_gettime, descriptor.number, &raw mut setting) }
                .context("read a timerfd")?;
            EventSource::Timer {
                clock: get_number("clockid:", 10),
                setting,
                has_expired: get_number("ticks:", 10) > 0,
            }
        }
        b"anon_inode:[signalfd]" => EventSource::Signals {
            mask: get_number("sigmask:", 16),
        },
        _ => return Ok(Kind::External),
    }))
}

impl EventSource {
    pub(super) fn restore(&self, descriptor: &Descriptor) -> Result<(), Errno> {
        let source = match self {
            Self::Epoll(_) => epoll::create(epoll::CreateFlags::CLOEXEC)?,
            Self::Counter {
                count,
                is_semaphore,
            } => {
                let counter = eventfd(
                    0,
                    if *is_semaphore {
                        EventfdFlags::SEMAPHORE
                    } else {
                        EventfdFlags::empty()
                    },
                )?;
                rustix::io::write(&counter, &count.to_ne_bytes())?;
                counter
            }
            Self::Timer {
                clock,
                setting,
                has_expired,
            } => {
                let [interval_seconds, interval_nanoseconds, ..] = *setting;
                let setting = if *has_expired {
                    [interval_seconds, interval_nanoseconds, 0, 1]
                } else {
                    *setting
                };
                // SAFETY: the first call returns a new descriptor, and the second reads a `struct itimerspec`.
                unsafe {
                    let timer =
                        OwnedFd::from_raw_fd(syscall!(SYS_timerfd_create, *clock, 0)? as RawFd);
                    syscall!(SYS_timerfd_settime, timer.as_raw_fd(), 0, setting.as_ptr())?;
                    timer
                }
            }
            // SAFETY: the call reads a mask of that size, and returns a new descriptor.
            Self::Signals { mask } => unsafe {
                OwnedFd::from_raw_fd(syscall!(
                    SYS_signalfd4,
                    -1isize,
                    std::ptr::from_ref(mask),
                    size_of::<u64>(),
                    0
                )? as RawFd)
            },
        };
        descriptor.install(source)
    }

    /// Call it when every descriptor of the table has been restored.
    pub(super) fn restore_interests(&self, descriptor: &Descriptor) {
        let Self::Epoll(interests) = self else { return };
        for Interest {
            target,
            events,
            data,
        } in interests
        {
            // It fails for a target that was closed without being removed, which reports nothing anyway.
            let _ = epoll::add(
                descriptor,
                borrow_descriptor(*target),
                epoll::EventData::new_u64(*data),
                epoll::EventFlags::from_bits_retain(*events),
            );
        }
    }
}
