"""Resizes OpenBLAS's thread pool without starting it.

OpenBLAS stops its threads at a fork and restarts them for the next large product. Its
`openblas_set_num_threads` would restart them immediately, in every new session. This module writes
the pool's variables instead. numpy's wheels do not export them, so it finds them in the ELF symbol
table. On other builds and versions, the caller uses the public setter.
"""

import ctypes
import mmap
import struct
from typing import Any, NamedTuple

_TESTED_VERSIONS = ("0.3.30", "0.3.31", "0.3.34")
# The MAX_THREADS that numpy's and scipy's wheels are built with.
_MAX_THREADS = 64

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SHT_SYMTAB = 2
# Elf64_Ehdr: e_shoff, e_shnum. Elf64_Shdr: sh_type, sh_offset, sh_size, sh_link.
_FILE_HEADER = struct.Struct("<40xQ12xH")
_SECTION_HEADER = struct.Struct("<4xI16xQQI20x")
# Elf64_Sym: st_name, st_value.
_SYMBOL = struct.Struct("<I4xQ8x")


class PoolVariables(NamedTuple):
    """Each field has the name of the C variable that it refers to."""

    blas_server_avail: ctypes.c_int
    blas_num_threads: ctypes.c_int
    blas_cpu_number: ctypes.c_int

    def resize_if_stopped(self, thread_count: int) -> bool:
        if self.blas_server_avail.value or thread_count > _MAX_THREADS:
            return False
        self.blas_num_threads.value = self.blas_cpu_number.value = thread_count
        return True


def find_pool_variables(controller: Any) -> PoolVariables | None:
    """`controller` is threadpoolctl's handle on a loaded library."""
    version = ".".join(str(controller.version).split(".")[:3])
    if controller.prefix != "libscipy_openblas" or version not in _TESTED_VERSIONS:
        return None
    getters = ("scipy_openblas_get_num_threads", "scipy_openblas_get_num_threads64_")
    offsets = _read_symbol_offsets(controller.filepath, {*PoolVariables._fields, *getters})
    getter = next((name for name in getters if name in offsets), None)
    if getter is None or not offsets.keys() >= set(PoolVariables._fields):
        return None
    getter_address = ctypes.cast(controller.dynlib[getter], ctypes.c_void_p).value or 0
    load_address = getter_address - offsets[getter]
    return PoolVariables(
        *(ctypes.c_int.from_address(load_address + offsets[name]) for name in PoolVariables._fields)
    )


def _read_symbol_offsets(path: str, names: set[str]) -> dict[str, int]:
    """Returns the offset from the load address of each of `names` that `.symtab` lists."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if data[: len(_ELF64_LITTLE_ENDIAN)] != _ELF64_LITTLE_ENDIAN:
            return {}
        table_offset, section_count = _FILE_HEADER.unpack_from(data)
        table = data[table_offset : table_offset + section_count * _SECTION_HEADER.size]
        sections = list(_SECTION_HEADER.iter_unpack(table))
        for section_type, offset, size, strings_index in sections:
            if section_type == _SHT_SYMTAB:
                _, strings_offset, strings_size, _ = sections[strings_index]
                strings = data[strings_offset : strings_offset + strings_size]
                terminated_names = tuple(f"{name}\0".encode() for name in names)
                return {
                    strings[start : strings.index(0, start)].decode(): value
                    for start, value in _SYMBOL.iter_unpack(data[offset : offset + size])
                    if strings.startswith(terminated_names, start)
                }
    return {}
