"""Forks the template into jails that the server has built.

Three processes run this code:

- The template keeps one child, the spare, forked before it is needed.
- The spare receives one request, enters that jail's namespaces and forks again, because entering a
  PID namespace moves only a process's later children.
- That fork applies the jail's limits and returns from `serve_forks`.

For a stage request, the spare instead loads an image's memory (`staging.py`) and becomes a staged
template, which serves fork requests on its own control socket.

The server decides every restriction (`confinement.rs` in cellblock-jail); this module applies them.
"""

import array
import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from .staging import load_windows

_CONTROL_DESCRIPTOR = 3
_STAGE_REQUEST = b'"stage"'
_MAX_REQUEST_BYTES = 32 * 1024
_MAX_REQUEST_DESCRIPTORS = 16
_THREAD_EXIT_TIMEOUT_SECONDS = 1.0
# A fork or an exit uses a core for milliseconds, so both are delayed while a new kernel starts.
_YIELD_SECONDS = 0.025

_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _setns, _capset = _libc.prctl, _libc.setns, _libc.capset
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_CapabilityHeader = ctypes.c_uint32 * 2
_CapabilitySets = ctypes.c_uint32 * 6


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))


def serve_forks() -> None:
    """Serves the server's fork requests. Returns only in a fork, once it is inside its jail.

    The fork has its own session, the jail's working directory, and only descriptors 0 to 2: a file
    that the template left open is closed.
    """
    control = socket.socket(fileno=_CONTROL_DESCRIPTOR)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        _check_safe_to_fork()
    except RuntimeError as error:
        _exit_with_error(control, error)
    capabilities = range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1)
    _serve_requests(control, capabilities)


def _serve_requests(control: socket.socket, capabilities: range) -> None:
    """Returns only in a confined fork."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    _send_report(control, ready=(resident - shared) * resource.getpagesize())

    # With SIGCHLD ignored, Linux reaps the spares.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        claimed_reader, claimed_writer = os.pipe()
        if os.fork() == 0:
            _run_spare(control, claimed_writer, capabilities)
            return
        os.close(claimed_writer)
        # A spare exits without writing when the server has closed the control socket.
        if not os.read(claimed_reader, 1):
            os._exit(0)
        os.close(claimed_reader)
        # Let the new kernel start before the next fork, unless another request is waiting.
        select.select([control], [], [], _YIELD_SECONDS)


def _check_safe_to_fork() -> None:
    # Some libraries, such as OpenBLAS, stop their threads when the process forks.
    probe_pid = os.fork()
    if probe_pid == 0:
        os._exit(0)
    os.waitpid(probe_pid, 0)
    deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT_SECONDS
    while threads := _list_other_threads():
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"a preloaded module left threads running ({', '.join(threads)}), "
                "and a fork could inherit a lock that one of them holds"
            )
        time.sleep(0.005)

    for mapping in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        _, permissions, *_, name = mapping.split(maxsplit=5)
        if permissions[1] == "w" and permissions[3] == "s":
            raise RuntimeError(
                f"a preloaded module mapped shared memory ({name}), "
                "which every session could write to"
            )


def _list_other_threads() -> list[str]:
    names = []
    for thread in Path("/proc/self/task").iterdir():
        if int(thread.name) != os.getpid():
            try:
                names.append((thread / "comm").read_text().strip())
            except (FileNotFoundError, ProcessLookupError):
                continue
    return names


def _run_spare(control: socket.socket, claimed_writer: int, capabilities: range) -> None:
    """Returns only in a confined fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, descriptors, _, _ = socket.recv_fds(
        control, _MAX_REQUEST_BYTES, _MAX_REQUEST_DESCRIPTORS
    )
    if not message:
        os._exit(0)
    with contextlib.suppress(BrokenPipeError):
        os.write(claimed_writer, b".")
    control.close()
    report_socket = socket.socket(fileno=descriptors[0])
    if message == _STAGE_REQUEST:
        _stage_memory(report_socket, descriptors[1])
        _serve_requests(report_socket, capabilities)
        return
    try:
        request = json.loads(message)
        stdio, remaining = descriptors[1:4], descriptors[4:]
        namespace_count = request["namespaces"]
        namespaces, cgroups = remaining[:namespace_count], remaining[namespace_count:]
        _enter_namespaces(request, namespaces, capabilities)
        if (pid := os.fork()) == 0:
            _confine_fork(request, stdio, cgroups, report_socket)
            return
        _send_report(report_socket, forked=pid)
        # Remain the fork's parent until the server has acknowledged its PID.
        report_socket.recv(1)
        # Close the jail's descriptors now, and exit soon so that the fork can be reaped.
        os.closerange(0, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        time.sleep(_YIELD_SECONDS)
    except BaseException as error:
        _exit_with_error(report_socket, error)
    os._exit(0)


def _stage_memory(control: socket.socket, stream: int) -> None:
    """Runs in the spare, and exits on failure."""
    try:
        _send_report(control, forked=os.getpid())
        # Do not exit, which would free the PID, until the server has acknowledged it.
        if not control.recv(_MAX_REQUEST_BYTES):
            os._exit(0)
        # A core dump would contain a session's memory.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        load_windows(stream)
    except BaseException as error:
        _exit_with_error(control, error)


def _enter_namespaces(request: dict[str, Any], namespaces: list[int], capabilities: range) -> None:
    """Runs in the spare, which the jail's processes cannot see."""
    adjustment = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    os.write(adjustment, b"%d" % request["oom_score_adjustment"])
    for namespace in namespaces:
        _check_result(_setns(namespace, 0), "enter a namespace")
    # Entering the user namespace gave every capability in it. `no_new_privs` is inherited.
    for capability in capabilities:
        _check_result(_prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0), "drop a capability")
    os.chdir(request["cwd"])
    _check_result(
        _capset(_CapabilityHeader(_CAPABILITY_VERSION), _CapabilitySets()), "drop capabilities"
    )
    # The jail's processes can see the fork before it is confined, and must not ptrace it.
    _check_result(_prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "clear PR_SET_DUMPABLE")


def _confine_fork(
    request: dict[str, Any], stdio: list[int], cgroups: list[int], report_socket: socket.socket
) -> None:
    """Runs in the fork."""
    for cgroup in cgroups:
        os.write(cgroup, b"0")
    os.setsid()
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
    os.closerange(3, report_socket.fileno())
    os.closerange(report_socket.fileno() + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    for limit in request["rlimits"]:
        hard = resource.RLIM_INFINITY if limit["hard"] is None else limit["hard"]
        resource.setrlimit(limit["resource"], (limit["soft"], hard))

    instructions = array.array("Q", request["seccomp"])
    program = _FilterProgram(len(instructions), instructions.buffer_info()[0])
    loaded = _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0)
    _check_result(loaded, "load the seccomp filter")
    _send_report(report_socket, confined=os.getpid())
    report_socket.close()
    _check_result(_prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0), "set PR_SET_DUMPABLE")


def _check_result(result: int, step: str) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {step}: {os.strerror(code)}")


def _send_report(server: socket.socket, **report: object) -> None:
    server.send(json.dumps(report).encode())


def _exit_with_error(server: socket.socket, error: BaseException) -> NoReturn:
    """Exits even if the report fails: an unconfined process must not return to the caller."""
    try:
        _send_report(server, error=str(error) or type(error).__name__)
    finally:
        os._exit(1)
