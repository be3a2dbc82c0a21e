"""Maps memory at a chosen address and with no descriptor kept, which `mmap.mmap` cannot."""

import ctypes
import os

MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def map_pages(
    address: int, size: int, protection: int, flags: int, descriptor: int = -1, offset: int = 0
) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def unmap_pages(address: int, size: int) -> None:
    _libc.munmap(address, size)
