"""Loads a process image's memory into a staged template, whose forks then share those pages.

The stream is a sequence of windows. Each has four little-endian 64-bit words (address, length,
additional `MAP_*` flags, and 1 to request huge pages), followed by `length` bytes of content.

The content is untrusted and this process is not confined, so the content is only stored: a window
is never executable, and never replaces an existing mapping.
"""

import ctypes
import errno
import io
import mmap
import os
import struct

_HEADER = struct.Struct("<4Q")
_MAX_WINDOW_BYTES = 2 << 20
_DISCARD_BUFFER_BYTES = 64 << 10

# These values are the same on x86-64 and AArch64.
_MAP_NORESERVE = 0x4000
_MAP_FIXED_NOREPLACE = 0x100000
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None, use_errno=True)
_mmap, _madvise = _libc.mmap, _libc.madvise
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_mmap.restype = ctypes.c_void_p
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_Window = ctypes.c_char * _MAX_WINDOW_BYTES


def load_windows(descriptor: int) -> None:
    """Maps and fills each window until EOF, then closes `descriptor`."""
    header = memoryview(bytearray(_HEADER.size))
    discard_buffer = memoryview(bytearray(_DISCARD_BUFFER_BYTES))
    os.set_blocking(descriptor, True)
    with io.FileIO(descriptor) as stream:
        while byte_count := stream.readinto(header):
            _read_exactly(stream, header[byte_count:])
            address, length, flags, use_huge_pages = _HEADER.unpack(header)
            _validate_header(address, length, flags, use_huge_pages)
            if _map_window(address, length, flags, bool(use_huge_pages)):
                _read_exactly(stream, memoryview(_Window.from_address(address))[:length])
            else:
                for offset in range(0, length, _DISCARD_BUFFER_BYTES):
                    _read_exactly(stream, discard_buffer[: length - offset])


def _validate_header(address: int, length: int, flags: int, use_huge_pages: int) -> None:
    if address == 0 or address % mmap.PAGESIZE:
        raise ValueError(f"expected a non-zero, page-aligned window address, got {address:#x}")
    if not 0 < length <= _MAX_WINDOW_BYTES or length % mmap.PAGESIZE:
        raise ValueError(
            f"expected a page-aligned window length of 1 to {_MAX_WINDOW_BYTES} bytes, got {length}"
        )
    if flags not in (0, _MAP_NORESERVE):
        raise ValueError(f"expected window flags of 0 or MAP_NORESERVE, got {flags:#x}")
    if use_huge_pages not in (0, 1):
        raise ValueError(f"expected a huge page option of 0 or 1, got {use_huge_pages}")


def _map_window(address: int, length: int, flags: int, use_huge_pages: bool) -> bool:
    """Returns False if any part of the range is already mapped."""
    flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED_NOREPLACE
    if _mmap(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
        code = ctypes.get_errno()
        if code == errno.EEXIST:
            return False
        raise OSError(code, f"cannot map {length} bytes at {address:#x}: {os.strerror(code)}")
    # Both calls are optimizations, so their errors are ignored.
    if use_huge_pages:
        _madvise(address, length, _MADV_HUGEPAGE)
    _madvise(address, length, _MADV_POPULATE_WRITE)
    return True


def _read_exactly(stream: io.FileIO, buffer: memoryview) -> None:
    while buffer:
        byte_count = stream.readinto(buffer)
        if not byte_count:
            raise EOFError(f"the stream ended in a window: expected {len(buffer)} more bytes")
        buffer = buffer[byte_count:]
