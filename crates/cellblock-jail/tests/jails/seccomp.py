"""Runs in a jail, and checks the verdict of its seccomp filter for every rule.

An errno alone does not show that the filter denied a call: the kernel also returns EPERM to a
process without capabilities. This script therefore loads a second filter, which returns
SECCOMP_RET_USER_NOTIF for calls whose sixth argument is MARKER. SECCOMP_RET_ERRNO has precedence
over that action. A call that the jail's filter allows reaches `respond_to_notifications`, which
fails it with ALLOWED. The kernel executes none of the marked calls.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import signal
import socket
import struct
import termios
import threading
from errno import EAFNOSUPPORT, ENOSYS, EOPNOTSUPP, EPERM, EPROTONOSUPPORT
from resource import RLIMIT_FSIZE, RLIMIT_NOFILE, RLIMIT_NPROC

SYSCALL_NUMBERS, ALLOWS_DETACHED_MEMORY = globals()["PARAMETERS"]
IS_X86_64 = platform.machine() == "x86_64"
MARKER = 0x5ECC0113
ALLOWED = 1000  # Not an errno of Linux.
SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
libc = ctypes.CDLL(None, use_errno=True)

ALWAYS_EPERM = """
    ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp
    mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen fsconfig fsmount
    fspick mount_setattr open_by_handle_at name_to_handle_at fanotify_init unshare setns
    bpf perf_event_open userfaultfd io_uring_setup io_uring_enter io_uring_register
    add_key request_key keyctl init_module finit_module delete_module kexec_load kexec_file_load
    reboot swapon swapoff acct syslog quotactl quotactl_fd settimeofday clock_settime vhangup
""" + ("modify_ldt iopl ioperm uselib" if IS_X86_64 else "")
DETACHED_MEMORY = "memfd_create memfd_secret shmget msgget semget"
CLONE_NEW_FLAGS = [0x20000, *(1 << bit for bit in range(25, 31))]
FS_IOC_PREALLOCATION = [0x40305828, 0x4030582A, 0x40305839]
PR_SET_DUMPABLE = 4

# Each case is the expected errno, a system call and its arguments.
CASES = [
    (ALLOWED, "getpid"),
    *((EPERM, name) for name in ALWAYS_EPERM.split()),
    *((ALLOWED if ALLOWS_DETACHED_MEMORY else ENOSYS, name) for name in DETACHED_MEMORY.split()),
    *((EPERM, "clone", flag | signal.SIGCHLD) for flag in CLONE_NEW_FLAGS),
    (ALLOWED, "clone", signal.SIGCHLD),
    (ENOSYS, "clone3"),
    (ENOSYS, "x32_getpid"),
    *(
        (EAFNOSUPPORT, name, family)
        for name in ("socket", "socketpair")
        for family in (socket.AF_PACKET, socket.AF_VSOCK, socket.AF_ALG)
    ),
    *(
        (ALLOWED, "socket", family)
        for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    ),
    # Netlink protocol 6 has the number of IPPROTO_TCP, so only the netlink rule denies it.
    (EPROTONOSUPPORT, "socket", socket.AF_NETLINK, socket.SOCK_RAW, 6),
    (EPROTONOSUPPORT, "socket", socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP),
    (ALLOWED, "socket", socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP),
    (ALLOWED, "socket", socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_UDP),
    (EPERM, "ioctl", 0, termios.TIOCSTI),
    # Linux ignores the high 32 bits of the request, so the filter must ignore them too.
    (EPERM, "ioctl", 0, termios.TIOCSTI | 1 << 32),
    (EPERM, "ioctl", 0, termios.TIOCSETD),
    *((EOPNOTSUPP, "ioctl", 0, request) for request in FS_IOC_PREALLOCATION),
    (ALLOWED, "ioctl", 0, termios.TCGETS),
    (EOPNOTSUPP, "fallocate"),
    *((EPERM, "setrlimit", resource) for resource in (RLIMIT_FSIZE, RLIMIT_NPROC)),
    (ALLOWED, "setrlimit", RLIMIT_NOFILE),
    *(
        (EPERM if new_limit_pointer else ALLOWED, "prlimit64", 0, resource, new_limit_pointer)
        for resource in (RLIMIT_FSIZE, RLIMIT_NPROC)
        for new_limit_pointer in (0, 1 << 12, 1 << 32)
    ),
    (ALLOWED, "prlimit64", 0, RLIMIT_NOFILE, 1 << 12),
    (EPERM, "prlimit64", 1, RLIMIT_NOFILE),
    (EPERM, "prctl", PR_SET_DUMPABLE, 0),
    (ALLOWED, "prctl", PR_SET_DUMPABLE, 1),
]


def invoke_syscall(name, *arguments):
    return libc.syscall(*map(ctypes.c_long, (SYSCALL_NUMBERS[name], *arguments)))


def load_marker_filter():
    """Returns the filter's notification descriptor."""
    instructions = [
        (0x20, 0, 0, 56),  # Load the low half of the sixth argument.
        (0x15, 0, 1, MARKER),  # Skip one instruction unless it equals MARKER.
        (0x06, 0, 0, 0x7FC00000),  # Return SECCOMP_RET_USER_NOTIF.
        (0x06, 0, 0, 0x7FFF0000),  # Return SECCOMP_RET_ALLOW.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = (ctypes.c_ulong * 2)(len(instructions), ctypes.addressof(code))
    # SECCOMP_SET_MODE_FILTER, with SECCOMP_FILTER_FLAG_NEW_LISTENER.
    descriptor = invoke_syscall("seccomp", 1, 8, ctypes.addressof(program), 0, 0, 0)
    assert descriptor >= 0, os.strerror(ctypes.get_errno())
    return descriptor


def respond_to_notifications(descriptor):
    while True:
        notification_id = fcntl.ioctl(descriptor, SECCOMP_IOCTL_NOTIF_RECV, bytes(80))[:8]
        response = notification_id + struct.pack("qiI", 0, -ALLOWED, 0)
        fcntl.ioctl(descriptor, SECCOMP_IOCTL_NOTIF_SEND, response)


def check_i386_abi_is_denied():
    """Calls `getpid` through `int 0x80`, which raises SIGSEGV on a kernel without that ABI."""
    if (pid := os.fork()) == 0:
        page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7)
        page.write(b"\xb8\x14\x00\x00\x00\xcd\x80\xc3")  # mov eax, 20; int 0x80; ret
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        os._exit(ctypes.CFUNCTYPE(ctypes.c_int)(address)() != -ENOSYS)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGSEGV), "the i386 ABI is allowed"


if IS_X86_64:
    check_i386_abi_is_denied()
threading.Thread(target=respond_to_notifications, args=[load_marker_filter()], daemon=True).start()
for expected_errno, name, *arguments in CASES:
    result = invoke_syscall(name, *(*arguments, 0, 0, 0, 0, 0)[:5], MARKER)
    actual_errno = ctypes.get_errno()
    assert (result, actual_errno) == (-1, expected_errno), (name, arguments, actual_errno)
print("verified")
