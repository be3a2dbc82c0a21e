"""The container: header, aligned buffers, index and footer. The package describes the format."""

import ctypes
import json
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from ..checkpoint.memory import map_pages, unmap_pages

VERSION = 1
_MAGIC = b"CELLBLOCK-STATE\n"
_HEADER = struct.Struct("<16sI")
_FOOTER = struct.Struct("<Q16s")
_ALIGNMENT = 4096

Sink = Callable[[bytes | memoryview], None]


class SnapshotError(Exception):
    """The file is not a snapshot that this release can read."""


class ContainerWriter:
    """Writes the container through a sink."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.position = 0
        self.failed = False
        """Whether the sink raised. The pickler propagates both its errors and a reducer's."""
        self.write(_HEADER.pack(_MAGIC, VERSION))

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        self.failed = True
        self._sink(data if type(data) is bytes else view)
        self.failed = False
        self.position += len(view)

    def write_buffer(self, chunks: Iterable[Any]) -> tuple[int, int]:
        """Returns the buffer's offset and length."""
        if padding := -self.position % _ALIGNMENT:
            self.write(bytes(padding))
        start = self.position
        for chunk in chunks:
            self.write(chunk)
        return start, self.position - start

    def finish(self, index: dict[str, Any]) -> None:
        self.write(json.dumps(index).encode() + _FOOTER.pack(self.position, _MAGIC))


def read_index(file: BinaryIO) -> dict[str, Any]:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise SnapshotError("the file is not a Cellblock snapshot")
    if (version := _HEADER.unpack(header)[1]) > VERSION:
        raise SnapshotError(
            f"the snapshot has format {version}, and this release reads up to {VERSION}: "
            "upgrade Cellblock"
        )
    try:
        end = file.seek(-_FOOTER.size, os.SEEK_END)
        start, magic = _FOOTER.unpack(file.read())
        if magic != _MAGIC or start > end:
            raise ValueError("it has no footer")
        file.seek(start)
        index: dict[str, Any] = json.loads(file.read(end - start))
        if any(not 0 <= offset <= offset + size <= start for offset, size in index["buffers"]):
            raise ValueError("a buffer's range is outside the file")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SnapshotError(f"the snapshot is truncated or corrupt: {error}") from error
    return index


def map_buffers(file: BinaryIO, spans: list[list[int]]) -> list[memoryview]:
    """Maps the buffers copy-on-write. Each is unmapped when its last reference is released."""
    if not spans:
        return []
    map_offset = min(offset for offset, _ in spans) // mmap.PAGESIZE * mmap.PAGESIZE
    size = max(offset + length for offset, length in spans) - map_offset
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    base = map_pages(0, size, protection, mmap.MAP_PRIVATE, file.fileno(), map_offset) - map_offset
    return [_create_owning_view(base + offset, length) for offset, length in spans]


def _create_owning_view(address: int, length: int) -> memoryview:
    owner = (ctypes.c_ubyte * length).from_address(address)
    # If `PAGESIZE` exceeds `_ALIGNMENT`, the first and last pages may hold adjacent buffers.
    start = address + -address % mmap.PAGESIZE
    end = (address + length + -length % _ALIGNMENT) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        weakref.finalize(owner, unmap_pages, start, end - start).atexit = False
    return memoryview(owner).cast("B")
