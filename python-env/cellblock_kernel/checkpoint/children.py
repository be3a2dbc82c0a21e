"""Child processes. A thawed kernel cannot adopt the dead one's, so it ends them and names them."""

import contextlib
import os
import signal
from collections.abc import Collection
from typing import Any, NamedTuple

from ..losses import Loss
from . import procfs
from .holders import Holders

ENDED_REASON = "its child process ended with the kernel; start it again"


class Child(NamedTuple):
    pid: int
    start_time: bytes
    """Distinguishes the child from a later process with the same PID."""
    exit_code: int | None
    description: str


def describe_process(pid: int) -> str:
    command = procfs.read_file(f"/proc/{pid}/comm").decode(errors="replace")
    return f"process {pid} {command}".rstrip()


def list_children() -> list[Child]:
    children = []
    for pid in _list_child_pids(os.getpid()):
        if not _is_resource_tracker(pid) and (fields := procfs.read_status_fields(pid)):
            has_exited = fields[procfs.STATE] == b"Z"
            status = int(fields[procfs.EXIT_STATUS]) if has_exited else None
            exit_code = None if status is None else os.waitstatus_to_exitcode(status)
            children.append(Child(pid, fields[procfs.START_TIME], exit_code, describe_process(pid)))
    return children


def find_handles(holders: Holders) -> dict[int, list[tuple[Any, Any]]]:
    """By PID, each object that waits for a running process, and the holder of its `returncode`."""
    popens = holders.find_instances("subprocess", "Popen")
    processes = holders.find_instances("multiprocessing.process", "BaseProcess")
    pairs = [(popen, popen) for popen in popens]
    pairs += [(process, getattr(process, "_popen", None)) for process in processes]
    handles: dict[int, list[tuple[Any, Any]]] = {}
    for owner, handle in pairs:
        if getattr(handle, "pid", None) is not None and handle.returncode is None:
            handles.setdefault(handle.pid, []).append((owner, handle))
    return handles


def end_children(children: list[Child], holders: Holders, pool_pids: Collection[int]) -> list[Loss]:
    """Kills the children and their descendants. Those in `pool_pids` are not named."""
    for process in holders.find_instances("multiprocessing.process", "BaseProcess"):
        process._parent_pid = os.getpid()  # Its methods refuse any other caller.
    handles = find_handles(holders)
    # A fork server's children have handles, but are not the kernel's own.
    exit_codes = dict.fromkeys(handles) | {child.pid: child.exit_code for child in children}
    descriptions = {child.pid: child.description for child in children}
    losses = []
    for pid, exit_code in exit_codes.items():
        for _, handle in handles.get(pid, ()):
            # Popen would otherwise take a child that it cannot wait for as a success.
            handle.returncode = -signal.SIGKILL if exit_code is None else exit_code
        if exit_code is None and pid not in pool_pids:
            owners = [owner for owner, _ in handles.get(pid, ())]
            description = descriptions.get(pid, f"process {pid}")
            losses += holders.create_losses(owners, description, ENDED_REASON)
    for child in children:
        _kill_tree(child)
    return losses


def _is_resource_tracker(pid: int) -> bool:
    return b"resource_tracker import main" in procfs.read_file(f"/proc/{pid}/cmdline")


def _kill_tree(child: Child) -> None:
    fields = procfs.read_status_fields(child.pid)
    if not fields or fields[procfs.START_TIME] != child.start_time:
        return
    pids = [child.pid]
    while pids:
        pid = pids.pop()
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            pids += _list_child_pids(pid)
            os.kill(pid, signal.SIGKILL)


def _list_child_pids(pid: int) -> list[int]:
    tasks = procfs.list_numbers(f"/proc/{pid}/task")
    listings = (procfs.read_file(f"/proc/{pid}/task/{task}/children") for task in tasks)
    return [int(child) for listing in listings for child in listing.split()]
