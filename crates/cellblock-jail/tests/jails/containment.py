"""Runs in a jail. Each denied operation must fail with a specific errno."""

import ctypes
import errno
import getpass
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import threading
from pathlib import Path

secret, host_port, isolation = (globals()[name] for name in ("SECRET", "HOST_PORT", "ISOLATION"))
libc = ctypes.CDLL(None, use_errno=True)


def assert_errno(expected_errno, action, *arguments, gvisor_errno=None):
    expected = {expected_errno, gvisor_errno} if isolation == "gvisor" else {expected_errno}
    try:
        action(*arguments)
    except OSError as error:
        assert error.errno in expected, (action, arguments, error)
    else:
        raise AssertionError(f"{action} {arguments} succeeded")


def call_libc(name, *arguments):
    if getattr(libc, name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)


def read_file(path):
    return Path(path).read_bytes()


def write_file(path):
    Path(path).write_text("x")


# Identity.
status = dict(line.split(":\t", 1) for line in read_file("/proc/self/status").decode().splitlines())
assert {int(status[name], 16) for name in ("CapPrm", "CapEff", "CapBnd", "CapInh")} == {0}
assert (os.getresuid(), getpass.getuser()) == ((1000, 1000, 1000), "user")
assert (os.getcwd(), os.getsid(0), socket.gethostname()) == ("/home/user", os.getpid(), "cellblock")
assert libc.prctl(39, 0, 0, 0, 0) == 1, "PR_GET_NO_NEW_PRIVS"
assert sorted(os.listdir("/proc/self/fd")) == ["0", "1", "2", "3"]
assert {name for name in os.listdir("/proc") if name.isdigit()} == {"1", str(os.getpid())}
assert signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL

# Files.
for directory in ("/mnt/data", "/tmp", "/var/tmp", "/dev/shm", "/opt/venv", "/run/cellblock"):
    write_file(f"{directory}/written")
for directory in (
    "",
    "/etc",
    "/usr/lib",
    "/dev",
    "/opt/cellblock",
    "/data/sales",
    "/run/snapshots",
):
    assert_errno(errno.EROFS, write_file, f"{directory}/written", gvisor_errno=errno.EACCES)
assert (read_file("/data/sales/rows"), read_file("/run/snapshots/one")) == (b"1", b"3")
assert_errno(errno.ENOENT, read_file, secret)
assert_errno(errno.ENOENT, read_file, "/etc/shadow")
assert b"root" not in read_file("/etc/passwd")
with open("reserved", "wb") as file:
    assert_errno(errno.EOPNOTSUPP, call_libc, "fallocate", file.fileno(), 1, None, 4096)
    os.posix_fallocate(file.fileno(), 0, 4096)

# The network.
listener = socket.create_server(("127.0.0.2", 0))
socket.create_connection(listener.getsockname()).close()
assert_errno(errno.ECONNREFUSED, socket.create_connection, ("127.0.0.1", host_port))
assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
assert_errno(errno.EAFNOSUPPORT, socket.socket, socket.AF_VSOCK)
assert_errno(errno.EPROTONOSUPPORT, socket.socket, socket.AF_INET, socket.SOCK_STREAM, 132)

# Init. The jail would terminate if any of these signals were delivered.
open("/proc/self/mem", "rb").close()
assert_errno(errno.EACCES, read_file, "/proc/1/mem", gvisor_errno=errno.EPERM)
assert_errno(errno.EPERM, resource.prlimit, 1, resource.RLIMIT_NOFILE, (0, 0))
assert read_file("/proc/1/cmdline") == b"cellblock-jail\0"
if isolation == "gvisor":
    assert b"CARGO" not in read_file("/proc/1/environ")
    assert_errno(errno.EPERM, os.kill, 1, signal.SIGKILL)
else:
    assert_errno(errno.EACCES, read_file, "/proc/1/environ")
    assert_errno(errno.EPERM, os.sched_setaffinity, 1, {0})
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, signal.SIGSEGV):
        os.kill(1, number)

# System calls. `seccomp.py` checks every rule, on the host kernel.
assert_errno(errno.EPERM, call_libc, "unshare", 0x10000000)
assert_errno(errno.EPERM, call_libc, "ptrace", 0, 0, 0, 0)
assert_errno(errno.EPERM, call_libc, "syscall", 425, 1, None)  # io_uring_setup
assert_errno(errno.ENOSYS, call_libc, "syscall", 435, None, 0)  # clone3
assert_errno(errno.EPERM, call_libc, "prctl", 4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
file_size = (ctypes.c_ulong * 2)(*resource.getrlimit(resource.RLIMIT_FSIZE))
assert_errno(errno.EPERM, call_libc, "setrlimit", resource.RLIMIT_FSIZE, file_size)
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
assert resource.getrlimit(resource.RLIMIT_CORE) == (0, 0)
if isolation != "gvisor":
    for _ in range(8):
        call_libc("inotify_init")
    assert_errno(errno.EMFILE, call_libc, "inotify_init")

# Ordinary code.
thread = threading.Thread(target=os.openpty)
thread.start()
thread.join()
assert subprocess.check_output("echo a | awk '{print $1}'", shell=True) == b"a\n"
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
assert os.cpu_count() >= 1
print("confined")
