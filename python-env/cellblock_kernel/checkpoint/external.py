"""Names what lies outside the kernel's process, and so would not come back from an image."""

import contextlib
import os
import socket
import stat

from ..losses import Loss
from . import children, files, procfs
from .holders import Holders
from .pools import capture_pool_state

_HELPER_COMMANDS = (b"resource_tracker import main", b"multiprocessing.forkserver")


def list_external_resources() -> list[Loss]:
    """The kernel's running processes and network connections."""
    holders, losses = Holders(), []
    if pids := _list_processes():
        handles = children.find_handles(holders)
        for pid in sorted(pids - capture_pool_state().worker_pids):
            owners = [owner for owner, _ in handles.get(pid, ())]
            description = children.describe_process(pid)
            losses += holders.create_losses(owners, description, children.ENDED_REASON)
    for descriptor in filter(_is_network_connection, procfs.list_numbers("/proc/self/fd")):
        wrappers, name = files.find_wrappers(descriptor, holders), f"descriptor {descriptor}"
        losses += holders.create_losses(wrappers, name, files.DISCONNECTED_REASON)
    holders.forget_instances()
    return losses


def _list_processes() -> set[int]:
    """The kernel's living children, and what a shell has left running in its process group."""
    pids = {child.pid for child in children.list_children() if child.exit_code is None}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == os.getpgrp():
                pids.add(pid)
    commands = {pid: procfs.read_file(f"/proc/{pid}/cmdline") for pid in pids - {os.getpid()}}
    return {
        pid
        for pid, command in commands.items()
        if command and not any(helper in command for helper in _HELPER_COMMANDS)
    }


def _is_network_connection(descriptor: int) -> bool:
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return False
        # SocketType, because `socket.socket` may be patched. No timeout, so no flag changes.
        probe = socket.SocketType(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            return isinstance(probe.getpeername(), tuple)
        finally:
            probe.detach()
    except OSError:
        return False
