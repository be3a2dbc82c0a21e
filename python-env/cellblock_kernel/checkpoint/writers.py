"""Flushes write buffers before a checkpoint, so that a thawed kernel does not write them again."""

import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from . import procfs

_BUFFERED_TYPES = (io.BufferedWriter, io.BufferedRandom)
_WRITER_TYPES = {io.TextIOWrapper, io.FileIO, *_BUFFERED_TYPES}

# Finding the writers visits every object, so it is done only when the open files change.
_searched_files: set[tuple[int, int]] = set()
_known_writers: list[weakref.ref[Any]] = []


def flush_writers(ignored: Collection[int]) -> list[int]:
    """Flushes regular files only, because a pipe or a socket could block.

    Returns the descriptors that can continue at the end of a file that has grown: those of text
    files, and those in append mode. Another binary writer may have recorded offsets, as `tarfile`
    does.
    """
    global _searched_files, _known_writers
    files = _list_writable_files(ignored)
    descriptors = {descriptor for descriptor, _ in files}
    writers = _filter_writers(descriptors, [reference() for reference in _known_writers])
    if files and (len(writers) < len(_known_writers) or not files <= _searched_files):
        writers = _filter_writers(descriptors, gc.get_objects())
    _searched_files, _known_writers = files, [weakref.ref(writer) for writer in writers]
    appendable, unflushed = set(), set()
    for writer in writers:
        with contextlib.suppress(ValueError):  # Another thread closed it.
            try:
                writer.flush()
            except OSError:  # The cell gets the error at its own next write.
                unflushed.add(writer.fileno())
            if type(writer) is io.TextIOWrapper or "a" in writer.mode:
                appendable.add(writer.fileno())
    return list(appendable - unflushed)


def _list_writable_files(ignored: Collection[int]) -> set[tuple[int, int]]:
    """The number and inode of each."""
    files = set()
    for descriptor in procfs.list_numbers("/proc/self/fd").difference(ignored):
        # The listing's own descriptor is closed by now, and other threads may close theirs.
        with contextlib.suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_RDONLY:
                files.add((descriptor, status.st_ino))
    return files


def _filter_writers(descriptors: Collection[int], objects: Iterable[Any]) -> list[Any]:
    """Those of `objects` that write directly to one of the descriptors."""
    writers = []
    for candidate in [each for each in objects if type(each) in _WRITER_TYPES]:
        with contextlib.suppress(ValueError):  # Closed or detached.
            binary = getattr(candidate, "buffer", candidate)
            raw = binary.raw if type(binary) in _BUFFERED_TYPES else binary
            if type(raw) is io.FileIO and raw.fileno() in descriptors:
                writers.append(candidate)
    return writers
