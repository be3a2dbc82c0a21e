"""Closes the objects whose descriptors a thaw could not restore, and names their variables."""

import contextlib
import ctypes
import os
import sys
from typing import Any

from ..losses import Loss
from . import databases, procfs
from .holders import Holders
from .native import Difference

# The classes that wrap a descriptor, by module and name.
_WRAPPERS = (
    ("io", "FileIO"),
    ("socket", "socket"),
    ("select", "epoll"),
    ("multiprocessing.connection", "Connection"),
)
# For these the descriptor is a placeholder, which fails every read and write.
_CLOSED_REASONS = {
    "file_changed": "{path} was closed: it has changed since the checkpoint",
    "locked_file_changed": "{path} was closed: it has changed since the checkpoint",
    "file_missing": "{path} was closed: it has been deleted or replaced",
}
_CHANGED_REASONS = {
    "file_unlinked": "{path} has been deleted or replaced; this still reads the old content",
    "file_appended": "{path} keeps what was written since; writing continues at its end",
    "lock_taken": "its lock on {path} was released, and another process has it now",
    "path_missing": "{path} was mapped or was the working directory, and no longer exists",
    "posix_timers": "timers from timer_create are stopped",
}
DISCONNECTED_REASON = "its other end was outside the kernel's process; connect again"


def resolve_differences(differences: list[Difference], holders: Holders) -> list[Loss]:
    losses = []
    for kind, descriptor, path in differences:
        if kind == "disconnected":
            losses += _name_disconnected(descriptor, path, holders)
        elif kind in _CHANGED_REASONS:
            reason = _CHANGED_REASONS[kind].format(path=path)
            wrappers = find_wrappers(descriptor, holders)
            losses += holders.create_losses(wrappers, path or "timers", reason, "changed")
        elif kind in _CLOSED_REASONS:
            wrappers = find_wrappers(descriptor, holders)
            if kind == "file_changed" and not wrappers and _ignores_offset(descriptor, path):
                _reopen_placeholder(descriptor)
                continue
            losses += holders.create_losses(wrappers, path, _CLOSED_REASONS[kind].format(path=path))
            for wrapper in wrappers:
                # The lowest layer only, so that the buffers above it are never flushed.
                with contextlib.suppress(OSError):
                    wrapper.close()
    return losses


def name_changed_mappings(differences: list[Difference], holders: Holders) -> list[Loss]:
    """Names what lives in writable shared mappings, which a discarded cell may have written."""
    if "mmap" not in sys.modules or not any(each.kind == "shared_memory" for each in differences):
        return []
    losses = []
    for mapping in procfs.list_shared_mappings():
        if "w" in mapping.permissions and not mapping.path.startswith("/dev/shm/sem."):
            maps = holders.find_instances("mmap", "mmap")
            held = [each for each in maps if _get_address(each) == mapping.start]
            reason = "it maps a file or shared memory, whose content is not rolled back"
            losses += [Loss(name, reason, "changed") for name in holders.find_names(held)]
    return losses


def find_wrappers(descriptor: int, holders: Holders) -> list[Any]:
    wrappers = []
    for module, name in _WRAPPERS:
        for wrapper in holders.find_instances(module, name):
            with contextlib.suppress(OSError, ValueError):  # Closed already.
                if wrapper.fileno() == descriptor:
                    wrappers.append(wrapper)
    return wrappers


def _name_disconnected(descriptor: int, path: str, holders: Holders) -> list[Loss]:
    """The descriptor stays open and reads end-of-file, so a thread that waits on it wakes."""
    wrappers = find_wrappers(descriptor, holders)
    # A pipe that no variable holds led to a pool's process, and the pool has been restarted.
    is_pools_pipe = path.startswith("pipe:") and "multiprocessing" in sys.modules
    if is_pools_pipe and not holders.find_names(wrappers):
        return []
    return holders.create_losses(wrappers, f"descriptor {descriptor}", DISCONNECTED_REASON)


def _ignores_offset(descriptor: int, path: str) -> bool:
    """SQLite checks its file before each transaction, and a mapping always shows the content."""
    mappings = procfs.list_shared_mappings()
    is_mapped = any(each.path == path and "w" in each.permissions for each in mappings)
    return is_mapped or databases.is_database(descriptor)


def _reopen_placeholder(descriptor: int) -> None:
    path = f"/proc/self/fd/{descriptor}"
    reopened = os.open(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
    os.dup2(reopened, descriptor, inheritable=False)
    os.close(reopened)


def _get_address(mapped: Any) -> int | None:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(mapped))
    except (TypeError, ValueError):  # Read-only or closed.
        return None
