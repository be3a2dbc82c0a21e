//! A jail's init process. It reaps orphans, serves the server's requests, and terminates the jail
//! when its socket closes. It is outside the jail's cgroups, so no limit can throttle or kill it.

mod hooks;
mod pid_allocator;
mod spawn;
mod tracker;
mod watchdog;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, getpid};

pub(crate) use self::hooks::{InitHooks, MemoryCounter};
use self::pid_allocator::PidAllocator;
use self::spawn::spawn_program;
use self::tracker::ExitTracker;
use self::watchdog::{Freshness, Watchdog};
use crate::config::Policy;
use crate::error::{Context, Result};
use crate::procfs::{ProcessTable, find_descendants};
use crate::protocol::{Call, Event, NO_REPLY, Request, report_ready};
use crate::socket;
use crate::storage::{open_directory, remove_tree};
use crate::sys::{self, SingleThreaded};

/// In `setns` order: entering the user namespace grants the capabilities to enter the others.
const NAMESPACES: [&str; 6] = ["user", "mnt", "pid", "net", "ipc", "uts"];
/// Processes can fork during a scan of `/proc`, so a scan repeats until it finds no new one.
const MAX_SCAN_COUNT: usize = 16;
/// Keeps `Event::PidsChanged` within the maximum event size.
const MAX_REPORTED_PIDS: usize = 2000;

#[derive(Default)]
pub(crate) struct InitOptions {
    /// `None` for no limits.
    pub policy: Option<Policy>,
    /// One mount point for each writable tmpfs, whose contents count as the jail's memory.
    pub tmpfs_paths: Vec<PathBuf>,
    /// The root of `Storage::Memory`, which the server can reach only through this descriptor.
    pub storage_tmpfs: Option<OwnedFd>,
    /// Whether init's children start in a time namespace with a clock offset. Init is not in it.
    pub has_time_namespace: bool,
}

impl InitOptions {
    pub(crate) fn with_policy(policy: Policy) -> Self {
        Self {
            policy: Some(policy),
            ..Self::default()
        }
    }
}

/// Reports readiness, serves requests until `server` closes, then terminates the jail's processes.
pub(crate) fn run(
    single_threaded: SingleThreaded,
    server: BorrowedFd<'_>,
    hooks: &dyn InitHooks,
    options: InitOptions,
) -> Result<()> {
    if !getpid().is_init() {
        rustix::process::set_child_subreaper(Some(getpid())).context("become a subreaper")?;
    }
    let needs_polling = options.policy.is_some_and(|policy| policy.needs_polling);
    let mut init = Init {
        single_threaded,
        server,
        hooks,
        policy: options.policy,
        table: ProcessTable::new(open_directory(Path::new("/proc"))?, std::process::id()),
        tracker: ExitTracker::default(),
        watchdog: needs_polling.then(|| Watchdog::new(options.tmpfs_paths, hooks.memory_counter())),
        sigchld_fd: sys::open_sigchld_fd().context("create a signalfd for SIGCHLD")?,
        reported_pids: Vec::new(),
        pid_allocator: PidAllocator::default(),
        has_time_namespace: options.has_time_namespace,
    };
    init.send_ready(options.storage_tmpfs)?;
    while init.handle_events().is_ok() {}
    hooks.terminate_processes(&init.table);
    Ok(())
}

struct Init<'a> {
    single_threaded: SingleThreaded,
    server: BorrowedFd<'a>,
    hooks: &'a dyn InitHooks,
    policy: Option<Policy>,
    table: ProcessTable,
    tracker: ExitTracker,
    watchdog: Option<Watchdog>,
    sigchld_fd: OwnedFd,
    reported_pids: Vec<u32>,
    pid_allocator: PidAllocator,
    has_time_namespace: bool,
}

impl Init<'_> {
    /// Attaches init's pidfd, its `/proc` and `storage_tmpfs`, in that order.
    fn send_ready(&self, storage_tmpfs: Option<OwnedFd>) -> Result<()> {
        if !self.hooks.can_send_descriptors() {
            return report_ready(self.server, &[]);
        }
        let pidfd = rustix::process::pidfd_open(getpid(), PidfdFlags::empty())
            .context("open init's pidfd")?;
        let mut descriptors = vec![pidfd.as_fd(), self.table.descriptor()];
        descriptors.extend(storage_tmpfs.as_ref().map(AsFd::as_fd));
        report_ready(self.server, &descriptors)
    }

    /// Runs one iteration of the event loop. Fails when the server has disconnected.
    fn handle_events(&mut self) -> std::io::Result<()> {
        let mut poll_fds: Vec<_> = [self.server.as_fd(), self.sigchld_fd.as_fd()]
            .into_iter()
            .chain(self.tracker.pidfds())
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        let timeout = self
            .poll_delay()
            .and_then(|delay| Timespec::try_from(delay).ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut poll_fds, timeout.as_ref()))?;
        let has_request = !poll_fds[0].revents().is_empty();

        let _ = rustix::io::read(&self.sigchld_fd, &mut [0; 1024]);
        if self.poll_delay().is_some_and(|delay| delay.is_zero()) {
            self.poll_usage(Freshness::Recent);
        }
        for (id, exit) in self.tracker.collect_exits(&self.table) {
            socket::send(self.server, &Event::Exited { id, exit }, &[])?;
        }
        if has_request {
            let (Call { id, request }, descriptors) =
                socket::receive(self.server)?.ok_or(Errno::PIPE)?;
            let mut reply_descriptors = Vec::new();
            let result = self.handle_request(id, request, descriptors, &mut reply_descriptors);
            if id != NO_REPLY {
                let descriptors: Vec<_> = reply_descriptors.iter().map(AsFd::as_fd).collect();
                socket::send(self.server, &Event::Reply { id, result }, &descriptors)?;
            }
        }
        Ok(())
    }

    fn poll_delay(&self) -> Option<Duration> {
        self.watchdog.as_ref().map(Watchdog::poll_delay)
    }

    fn handle_request(
        &mut self,
        id: u64,
        request: Request,
        mut descriptors: Vec<OwnedFd>,
        reply_descriptors: &mut Vec<OwnedFd>,
    ) -> Result<u32> {
        match request {
            Request::Spawn(program) => {
                let pid = spawn_program(self.single_threaded, self.hooks, &program, descriptors)?;
                self.tracker.add_child(id, pid);
                return Ok(pid);
            }
            Request::Watch { pid } => {
                self.report_pids();
                return self
                    .tracker
                    .watch_process(id, pid, &self.table)
                    .map(|()| pid);
            }
            Request::Unwatch { id } => self.tracker.unwatch_process(id),
            Request::Signal {
                pid,
                signal,
                to_group,
            } => self.send_signal(pid, signal, to_group),
            Request::KillDescendants {
                pid,
                started_after,
                excluded_pids,
            } => self.kill_descendants(pid, started_after, &excluded_pids),
            Request::KillOrphans => self.kill_descendants(std::process::id(), Duration::ZERO, &[]),
            Request::ClearSharedMemory => self.clear_shared_memory()?,
            Request::OpenNamespaces { inherited_bytes } => {
                if let Some(watchdog) = &mut self.watchdog {
                    watchdog.record_inherited_bytes(inherited_bytes);
                }
                let time_namespace = self.has_time_namespace.then_some("time_for_children");
                for name in NAMESPACES.into_iter().chain(time_namespace) {
                    let namespace = self.table.open_file(&format!("self/ns/{name}"));
                    reply_descriptors.push(namespace.context("open the jail's namespaces")?.into());
                }
            }
            Request::HasTimeNamespace => return Ok(self.has_time_namespace.into()),
            Request::SetNextPid(pid) => {
                if self.hooks.can_set_next_pid() {
                    let previous = self.pid_allocator.set_next_pid(pid);
                    return Ok(previous
                        .context(format_args!("set the next PID to {pid}"))?
                        .unwrap_or(0));
                }
            }
            Request::Listen(address) => reply_descriptors.push(create_listener(address)?),
            Request::CreateSocket(address) => {
                reply_descriptors.push(create_tcp_socket(address).context("create a TCP socket")?)
            }
            Request::StartBridge(address) => {
                let listener = create_listener(address)?;
                let server = descriptors
                    .pop()
                    .ok_or(Errno::MFILE)
                    .context("receive the bridge's socket")?;
                let pid = self
                    .hooks
                    .fork_bridge(self.single_threaded, listener, server)?;
                self.table.exclude_pid(pid.as_raw_pid() as u32);
            }
            Request::SetLimits(limits) => {
                self.policy = self.policy.map(|policy| Policy { limits, ..policy });
                self.update_rlimits()?;
                self.poll_usage(Freshness::Recent);
            }
            Request::MeasureUsage => self.poll_usage(Freshness::Current),
        }
        Ok(0)
    }

    fn clear_shared_memory(&mut self) -> Result<()> {
        if self.hooks.has_private_dev_shm() {
            for entry in std::fs::read_dir("/dev/shm")
                .context("list /dev/shm")?
                .flatten()
            {
                remove_tree(&entry.path()).context("clear /dev/shm")?;
            }
            self.poll_usage(Freshness::Current);
        }
        Ok(())
    }

    /// Sends the jail's PIDs if they have changed and the server cannot read the jail's `/proc`.
    fn report_pids(&mut self) {
        if self.hooks.can_send_descriptors() {
            return;
        }
        let mut pids = self.table.list_pids();
        pids.truncate(MAX_REPORTED_PIDS);
        if pids != self.reported_pids {
            self.reported_pids.clone_from(&pids);
            let _ = socket::send(self.server, &Event::PidsChanged(pids), &[]);
        }
    }

    fn poll_usage(&mut self, freshness: Freshness) {
        self.report_pids();
        if let (Some(watchdog), Some(policy)) = (&mut self.watchdog, &self.policy)
            && let Some(usage) = watchdog.poll(policy, &self.table, freshness)
        {
            let _ = socket::send(self.server, &Event::UsageChanged(usage), &[]);
        }
    }

    fn send_signal(&self, pid: u32, signal: i32, to_group: bool) {
        let process = self.table.find_member(pid);
        if to_group {
            let group_id = process.map_or(pid, |process| process.group_id);
            // Init's own process group is 0 or 1, and `kill` treats 0 and -1 as broadcasts.
            if group_id > 1
                && self
                    .table
                    .list_members()
                    .iter()
                    .any(|member| member.group_id == group_id)
            {
                sys::kill(-(group_id as i32), signal);
            }
        } else if process.is_some() {
            sys::kill(pid as i32, signal);
        }
    }

    /// Kills the descendants of `pid` and the members of its session, except tracked processes.
    fn kill_descendants(&self, pid: u32, started_after: Duration, excluded_pids: &[u32]) {
        let session_id = self
            .table
            .find_member(pid)
            .map_or(pid, |process| process.session_id);
        let mut visited_pids: HashSet<u32> = excluded_pids.iter().copied().chain([pid]).collect();
        for _ in 0..MAX_SCAN_COUNT {
            let mut members = self.table.list_members();
            let descendants = find_descendants(&members, pid);
            members.retain(|member| {
                (member.session_id == session_id || descendants.contains(&member.pid))
                    && self.hooks.has_started_after(member, started_after)
                    && !self.tracker.is_tracked(member.pid)
                    && visited_pids.insert(member.pid)
            });
            if members.is_empty() {
                break;
            }
            for member in members {
                sys::kill(member.pid as i32, libc::SIGKILL);
            }
        }
    }

    fn update_rlimits(&self) -> Result<()> {
        let rlimits = self
            .policy
            .map(|policy| self.hooks.build_rlimits(&policy))
            .unwrap_or_default();
        let mut visited_pids = HashSet::new();
        for _ in 0..MAX_SCAN_COUNT {
            let mut pids = self.table.list_pids();
            pids.retain(|&pid| visited_pids.insert(pid));
            if pids.is_empty() {
                break;
            }
            for pid in pids {
                for (resource, value) in rlimits.iter().map(|rlimit| rlimit.to_rustix()) {
                    match rustix::process::prlimit(Pid::from_raw(pid as i32), resource, value) {
                        Ok(_) | Err(Errno::SRCH) => {}
                        Err(error) => {
                            return Err(error)
                                .context(format_args!("set the rlimit {resource:?} of PID {pid}"));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

fn create_tcp_socket(address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(family, SocketType::STREAM, flags, None)
}

fn create_listener(address: SocketAddr) -> Result<OwnedFd> {
    let bind_and_listen = || {
        let socket = create_tcp_socket(address)?;
        rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
        rustix::net::bind(&socket, &address)?;
        rustix::net::listen(&socket, 128).map(|()| socket)
    };
    bind_and_listen().context(format_args!("listen on {address}"))
}
