"""The system calls and resources that a cell is denied."""

import platform
import re
from errno import EAFNOSUPPORT, ENOSYS, EPERM, EPROTONOSUPPORT
from resource import RLIMIT_FSIZE
from socket import AF_ALG, AF_NETLINK, AF_PACKET, AF_UNIX, AF_VSOCK
from termios import TIOCSTI

import pytest
from harness import TOKEN

# For x86_64 and aarch64.
SYSCALL_NUMBERS = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "mount": (165, 40),
    "chroot": (161, 51),
    "unshare": (272, 97),
    "setns": (308, 268),
    "clone": (56, 220),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "add_key": (248, 217),
    "keyctl": (250, 219),
    "finit_module": (313, 273),
    "open_by_handle_at": (304, 265),
    "getpid": (39, 172),
    "socket": (41, 198),
    "ioctl": (16, 29),
    "prlimit64": (302, 261),
    "io_uring_setup": (425, 425),
    "open_tree": (428, 428),
    "fsopen": (430, 430),
}
# The kernel also returns EPERM to a process without capabilities, so `probe_syscall` keeps the
# kernel from executing the call. It passes MARKER as the sixth argument, for which a second filter
# returns SECCOMP_RET_TRACE. With no tracer that gives ENOSYS, unless the jail's filter returns an
# errno, which has precedence. The jail crate's `seccomp` tests cover every rule on the host kernel.
PRELUDE = """
import ctypes, os, socket, struct, subprocess
libc = ctypes.CDLL(None, use_errno=True)
MARKER = 0x5ECC0113
bpf = [(0x20, 0, 0, 56), (0x15, 0, 1, MARKER), (6, 0, 0, 0x7FF00000), (6, 0, 0, 0x7FFF0000)]
bpf_buffer = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in bpf))
def probe_syscall(name, *arguments):
    if os.fork() == 0:
        program = (ctypes.c_ulong * 2)(len(bpf), ctypes.addressof(bpf_buffer))
        if libc.prctl(22, 2, program, 0, 0) != 0:  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER
            os._exit(255)
        arguments = (*arguments, 0, 0, 0, 0, 0)[:5]
        libc.syscall(*map(ctypes.c_long, (SYSCALL_NUMBERS[name], *arguments, MARKER)))
        os._exit(ctypes.get_errno())
    return os.waitstatus_to_exitcode(os.wait()[1])
"""
# Each value is the expected errno, the system call and its arguments.
DENIED_SYSCALLS = {
    **{
        name: (EPERM, name)
        for name in SYSCALL_NUMBERS
        if name not in ("getpid", "clone", "socket", "ioctl", "prlimit64")
    },
    "clone with CLONE_NEWUSER": (EPERM, "clone", 0x10000000),
    "a packet socket": (EAFNOSUPPORT, "socket", int(AF_PACKET)),
    "a vsock": (EAFNOSUPPORT, "socket", int(AF_VSOCK)),
    "a crypto socket": (EAFNOSUPPORT, "socket", int(AF_ALG)),
    "a netfilter socket": (EPROTONOSUPPORT, "socket", int(AF_NETLINK), 3, 12),
    "terminal input injection": (EPERM, "ioctl", 0, TIOCSTI),
    "changing RLIMIT_FSIZE": (EPERM, "prlimit64", 0, RLIMIT_FSIZE, 1),
}

NOT_FOUND = "No such file"
# gVisor checks the file's owner before the mount flags.
READ_ONLY = "Read-only file system|Permission denied"
# Each value is the denied code, a pattern for its error, and similar code that must succeed.
DENIED_OPERATIONS = {
    "switching to root": ("os.setuid(0)", "Errno", "assert os.getuid() == 1000"),
    "a device node": (
        "os.mknod('disk', 0o060600, os.makedev(240, 0))",
        "Operation not permitted",
        "os.mkfifo('/tmp/fifo')",
    ),
    "a file of the host": (
        "open(HOST + '/secret.txt')",
        NOT_FOUND,
        "open('/data/sales/q1.csv').read()",
    ),
    "a host file through PID 1": (
        "open('/proc/1/root' + HOST + '/secret.txt')",
        "Errno",
        "open('/proc/self/root/etc/hosts').read()",
    ),
    "path traversal from a dataset": (
        "open('/data/sales/../secret.txt')",
        NOT_FOUND,
        "os.listdir('/data/sales/..')",
    ),
    "the server's data": ("os.listdir(DATA)", NOT_FOUND, "os.listdir('/home/user')"),
    "another session's file": (
        "open('/tmp/other_session')",
        NOT_FOUND,
        "open('/tmp/own', 'w').close()",
    ),
    "another session's shared memory": (
        "open('/dev/shm/other_session')",
        NOT_FOUND,
        "open('/dev/shm/own', 'w').close()",
    ),
    "another session's port": (
        "socket.create_connection(('127.0.0.1', 7001))",
        "refused",
        (
            "own = socket.create_server(('127.0.0.1', 7002)); "
            "socket.create_connection(('127.0.0.1', 7002))"
        ),
    ),
    "another session's abstract socket": (
        "socket.socket(socket.AF_UNIX).connect('\\0other_session')",
        "refused",
        "socket.socket(socket.AF_UNIX).bind('\\0other_session')",
    ),
    "a listener of the host": (
        "socket.create_connection(('127.0.0.1', ECHO_PORT))",
        "refused",
        "socket.create_server(('127.0.0.1', 0)).close()",
    ),
    "the server's own port": (
        "socket.create_connection(('127.0.0.1', SERVER_PORT))",
        "refused",
        "socket.gethostbyname('localhost')",
    ),
    "the server's process": (
        "os.kill(SERVER_PID, 0)",
        "No such process",
        "os.kill(os.getpid(), 0)",
    ),
    "writing to the system": (
        "open('/usr/bin/cellblock-test', 'x')",
        READ_ONLY,
        "open('/usr/bin/env', 'rb').read()",
    ),
    "writing to /etc": ("open('/etc/hosts', 'a')", "Errno", "open('/etc/hosts').read()"),
    "writing to the kernel's code": (
        "open('/opt/cellblock/test', 'x')",
        READ_ONLY,
        "os.listdir('/opt/cellblock')",
    ),
    "writing to a dataset": (
        "open('/data/sales/q1.csv', 'a')",
        READ_ONLY,
        "open('/data/sales/q1.csv').read()",
    ),
    "writing a snapshot": (
        "open('/run/snapshots/main.variables', 'w')",
        READ_ONLY,
        "os.listdir('/run/snapshots')",
    ),
    "its own cgroup": (
        "open('/sys/fs/cgroup/cgroup.procs', 'r+')",
        "Errno",
        "os.sched_getaffinity(0)",
    ),
}


@pytest.fixture(scope="module")
def other_session(server):
    with server.session(secrets={"KEY": "another-sessions-secret"}) as session:
        session.run(
            "import socket, subprocess\n"
            "for directory in ('/tmp', '/dev/shm', '/home/user'):\n"
            "    open(directory + '/other_session', 'w').close()\n"
            "port = socket.create_server(('127.0.0.1', 7001))\n"
            "name = socket.socket(socket.AF_UNIX); name.bind('\\0other_session'); name.listen()\n"
            "child = subprocess.Popen(['sleep', '600'])"
        )
        yield session
        assert session.value("child.poll() is None") == "True"


@pytest.fixture(scope="module", params=["started", "resumed"])
def session(request, server, other_session, host_files, echo_port):
    """A kernel that was started in its jail, or one that was resumed there from an image."""
    column = ["x86_64", "aarch64"].index(platform.machine())
    parameters = {
        "SYSCALL_NUMBERS": {name: row[column] for name, row in SYSCALL_NUMBERS.items()},
        "HOST": str(host_files),
        "DATA": str(server.data_dir),
        "ECHO_PORT": echo_port,
        "SERVER_PORT": int(server.url.rpartition(":")[2]),
        "SERVER_PID": server.process.pid,
    }
    with server.session(datasets=["sales"], checkpoints=False) as session:
        session.run(f"globals().update({parameters!r})\n{PRELUDE}")
        if request.param == "resumed":
            session.json("POST", "/hibernate")
            assert session.run("pass")["variables"] == "kept"
        yield session


@pytest.mark.parametrize("name", DENIED_SYSCALLS)
def test_seccomp_denies_the_syscall(session, name):
    expected_errno, *arguments = DENIED_SYSCALLS[name]
    assert session.value(f"probe_syscall(*{arguments})") == str(expected_errno)


def test_the_probe_intercepts_an_allowed_syscall(session):
    assert session.value("probe_syscall('getpid')") == str(ENOSYS)
    assert session.value(f"probe_syscall('socket', {int(AF_UNIX)}, 1)") == str(ENOSYS)


@pytest.mark.parametrize("name", DENIED_OPERATIONS)
def test_the_jail_denies_the_operation(session, name):
    denied_code, expected_message, allowed_code = DENIED_OPERATIONS[name]
    result = session.execute(denied_code)
    assert result["status"] == "error"
    assert re.search(expected_message, result["error"]["value"])
    session.run(allowed_code)


def test_a_cell_has_no_privilege(session):
    status = session.run("print(open('/proc/self/status').read())")["stdout"]
    fields = dict(line.split(":\t") for line in status.splitlines() if ":\t" in line)
    assert {int(fields[name], 16) for name in ("CapEff", "CapPrm", "CapBnd", "CapInh")} == {0}
    assert fields["Seccomp"] == "2"
    assert session.value("libc.prctl(39, 0, 0, 0, 0)") == "1", "no_new_privs"


def test_no_jailed_process_is_the_hosts_root(server, session):
    session.run("sleeper = subprocess.Popen(['sleep', '600'])")
    jailed = [
        process
        for process in server.list_descendants()
        if process.name() in ("sleep", "python", "exe")
    ]
    assert jailed
    assert all(0 not in (*process.uids(), *process.gids()) for process in jailed)


def test_a_cell_sees_only_loopback_and_its_own_processes(session):
    assert session.value("[name for _, name in socket.if_nameindex()]") == "['lo']"
    assert session.value("import psutil; len(psutil.pids()) < 5") == "True"
    assert session.value("[line[:4] for line in open('/etc/passwd')]") == "['user', 'nobo']"


def test_kernel_memory_contains_no_foreign_secret(server, other_session):
    # The secret is passed reversed, so that the search does not match the cell's own source.
    search = """
import glob, re
def is_in_memory(reversed_secret):
    pattern = re.compile(b"".join(b"[%c]" % byte for byte in reversed_secret.encode()[::-1]))
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for line in open("/proc/self/maps").readlines():
            span, permissions = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw") and end - start < 2**28:
                memory.seek(start)
                if pattern.search(memory.read(end - start)):
                    return True
    return False
"""
    with server.session(secrets={"KEY": "this-sessions-own-secret"}) as session:
        session.run(search)
        for secret in (
            TOKEN,
            "a-variable-of-the-server",
            "another-sessions-secret",
            other_session.token,
        ):
            assert session.value(f"is_in_memory({secret[::-1]!r})") == "False", secret
        assert session.value(f"is_in_memory({'this-sessions-own-secret'[::-1]!r})") == "True"


def test_changes_to_the_virtualenv_stay_in_their_session(server):
    path = "__import__('six').__file__"
    with server.session() as writer:
        writer.run(f"open({path}, 'a').write('# modified')")
        assert writer.value(f"'modified' in open({path}).read()") == "True"
        with server.session() as other:
            assert other.value(f"'modified' in open({path}).read()") == "False"


def test_killing_every_process_affects_only_that_session(server, other_session):
    with server.session() as session:
        session.run("import contextlib, os, psutil; x = 1; open('kept', 'w').close()")
        result = session.execute(
            "for pid in sorted(psutil.pids(), key=os.getpid().__eq__):\n"
            "    with contextlib.suppress(OSError): os.kill(pid, 9)"
        )
        assert (result["status"], result["variables"]) == ("crashed", "lost")
        assert session.value("import os; os.listdir()") == "['kept']"
