//! System calls that rustix lacks or marks unsafe. All of this crate's unsafe code is here.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr};

use rustix::mount::MountAttrFlags;
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::unix::AsyncFd;

/// A token that proves that this process has one thread and starts no other. Only helpers hold one.
#[derive(Clone, Copy)]
pub(crate) struct SingleThreaded(());

impl SingleThreaded {
    /// Precondition: `main` has not yet started a thread or opened a descriptor.
    pub(crate) fn at_start_of_main() -> Self {
        Self(())
    }

    /// Runs `child` in a forked process, which exits with 0 when it returns and with 1 if it
    /// panics.
    pub(crate) fn fork(self, child: impl FnOnce()) -> io::Result<Pid> {
        // SAFETY: no other thread exists, so the child inherits no lock that is held.
        match Pid::from_raw(check_errno(unsafe { libc::fork() })?) {
            Some(pid) => Ok(pid),
            None => exit(catch_unwind(AssertUnwindSafe(child)).is_err().into()),
        }
    }

    pub(crate) fn unshare(self, namespaces: UnshareFlags) -> io::Result<()> {
        // SAFETY: `CLONE_FILES` is unsound only if other threads use the descriptor table, and
        // there are none.
        Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
    }
}

fn check_errno<T: Copy + Into<i64>>(result: T) -> io::Result<T> {
    if result.into() < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

/// Registers `descriptor` with Tokio's reactor.
pub(crate) fn register_with_tokio(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, under one number, for as long as it is owned.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Calls `_exit`, which skips the exit handlers and buffers inherited through `fork`.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` touches no memory of this process.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor above 2. Precondition: the process has not opened any itself.
pub(crate) fn close_inherited_descriptors(_: SingleThreaded) -> io::Result<()> {
    // SAFETY: nothing has been opened yet, so no `OwnedFd` refers to these.
    check_errno(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }).map(drop)
}

/// Duplicates `source` as `target`, without `FD_CLOEXEC`, for the next `execve`.
pub(crate) fn duplicate_descriptor(source: BorrowedFd<'_>, target: RawFd) -> io::Result<()> {
    // SAFETY: the caller goes on to exec or exit, and does not use the former `target` again.
    check_errno(unsafe { libc::dup2(source.as_raw_fd(), target) }).map(drop)
}

/// Sets SIGCHLD to `SIG_IGN`, with which the kernel reaps children, or to `SIG_DFL`.
pub(crate) fn set_automatic_reaping(automatic: bool) {
    let action = if automatic {
        libc::SIG_IGN
    } else {
        libc::SIG_DFL
    };
    // SAFETY: neither disposition installs a handler.
    unsafe { libc::signal(libc::SIGCHLD, action) };
}

fn set_signal_mask(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: all zeroes is the empty set, and each call gets a pointer to that live set.
    unsafe {
        let mut set = mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &set, ptr::null_mut());
        set
    }
}

/// Resets every signal to its default disposition, and clears the signal mask.
pub(crate) fn reset_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: `SIG_DFL` installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    set_signal_mask(&[]);
}

/// Blocks SIGCHLD, and returns a signalfd that receives it.
pub(crate) fn open_sigchld_fd() -> io::Result<OwnedFd> {
    let set = set_signal_mask(&[libc::SIGCHLD]);
    // SAFETY: the set outlives the call, and nothing else owns the new descriptor.
    unsafe {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        Ok(OwnedFd::from_raw_fd(check_errno(libc::signalfd(
            -1, &set, flags,
        ))?))
    }
}

/// Calls `setsid`. Unlike rustix's wrapper, it accepts the return value 0 from gVisor.
pub(crate) fn start_session() -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check_errno(unsafe { libc::setsid() }).map(drop)
}

/// Sends a signal by number, and ignores errors such as ESRCH. A negative `target` is a process
/// group.
pub(crate) fn kill(target: i32, signal: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(target, signal) };
}

/// Returns the wait status of a process that its parent has reaped. Requires Linux 6.15.
pub(crate) fn read_reaped_status(pidfd: BorrowedFd<'_>) -> Option<i32> {
    #[repr(C)]
    struct PidfdInfo {
        mask: u64,
        identity: [u32; 13],
        exit_code: i32,
    }
    const PIDFD_GET_INFO: u32 = 0xC040_FF0B;
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    let mut info = PidfdInfo {
        mask: PIDFD_INFO_EXIT,
        identity: [0; 13],
        exit_code: 0,
    };
    // SAFETY: the request's number encodes the size of `info`, 64 bytes, and no more is written.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), PIDFD_GET_INFO as _, &mut info) };
    (result == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
}

/// Sets `flags` on `mount` and, if `recursive`, on all its submounts.
pub(crate) fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    flags: MountAttrFlags,
    recursive: bool,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags.bits().into(),
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    let scope = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and the attributes outlive the call, which only reads them.
    check_errno(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            scope,
            &attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// Brings up the loopback interface of the network namespace that `socket` belongs to.
pub(crate) fn bring_up_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `ifreq`, which outlives the call that reads it.
    check_errno(unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    })
    .map(drop)
}

/// Loads a seccomp filter. Each element of `instructions` is one `sock_filter`.
pub(crate) fn load_seccomp_filter(instructions: &[u64]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: instructions.len().try_into().map_err(io::Error::other)?,
        filter: instructions.as_ptr().cast_mut().cast(),
    };
    // SAFETY: a `sock_filter` is eight bytes, so the kernel reads exactly the slice.
    check_errno(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) })
        .map(drop)
}
