"""Saves numpy and pandas data without copying it, and preserves memory sharing between arrays."""

import copyreg
import mmap
import pickle
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from . import rebuild

MIN_BUFFER_BYTES = 32 * 1024
"""Smaller buffers are stored in the pickle, not out of band on their own pages."""

_CHUNK_BYTES = 4 * 1024 * 1024


class Reduced:
    """Pickles as the given result of `__reduce__`."""

    def __init__(self, *reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class ArrayReducers:
    """The array reducers of one snapshot."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._numpy: Any = sys.modules.get("numpy")
        self._shared_root_ids = self._find_shared_roots(values) if self._numpy else set()
        self._strided_arrays: dict[int, tuple[pickle.PickleBuffer, Any]] = {}
        self._block_groups: dict[int, list[Any]] = {}

    def reduce_array(self, array: Any) -> Any:
        if not _has_flat_data(array):
            return NotImplemented
        layout = (array.dtype, array.shape)
        writeable = array.flags.writeable
        root = self._get_root(array)
        is_broadcast = array.nbytes > root.nbytes and root.flags.forc and _has_flat_data(root)
        if root is not array and (id(root) in self._shared_root_ids or is_broadcast):
            offset = _get_address(array) - _get_address(root)
            return rebuild.array, (root, *layout, array.strides, offset, writeable)
        if array.nbytes < MIN_BUFFER_BYTES:
            return NotImplemented
        if array.flags.forc:
            memory = pickle.PickleBuffer(array.reshape(-1, order="A").view("u1"))
            return rebuild.array, (memory, *layout, array.strides, 0, writeable)
        # Pickle accepts only contiguous buffers. `iter_chunks` substitutes the array for this one.
        placeholder = pickle.PickleBuffer(bytearray())
        self._strided_arrays[id(placeholder)] = (placeholder, array)
        return rebuild.array, (placeholder, *layout, None, 0, writeable)

    def reduce_mapped_array(self, array: Any) -> Any:
        if array._mmap is None:  # An arithmetic result has the type but no mapping.
            return NotImplemented
        if not isinstance(array.base, mmap.mmap) or array.mode == "c" or array.filename is None:
            raise pickle.PicklingError("it is a view or a private copy of a memory-mapped file")
        mode, order = "r" if array.mode == "r" else "r+", "C" if array.flags.c_contiguous else "F"
        arguments = (str(array.filename), array.dtype, mode, array.offset, array.shape, order)
        return rebuild.mapped_array, arguments

    def reduce_block_manager(self, manager: Any) -> Any:
        if not all(hasattr(block, "refs") for block in manager.blocks):
            return NotImplemented
        groups = [self._block_groups.setdefault(id(block.refs), []) for block in manager.blocks]
        reduction = manager.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if reduction[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
            reduction = (type(manager).__new__, *reduction[1:])
        return rebuild.linked_blocks, (Reduced(*reduction), groups)

    @staticmethod
    def reduce_arrow_column(column: Any) -> Any:
        """Avoids pandas' concatenation of the chunks, unless they are a slice of a larger one."""
        chunks = getattr(column, "_pa_array", None)
        if chunks is None or not 0 < chunks.get_total_buffer_size() <= 2 * chunks.nbytes:
            return NotImplemented
        return object.__new__, (type(column),), {**vars(column), "_pa_array": chunks.chunks}

    def is_small(self, buffer: pickle.PickleBuffer) -> bool:
        return id(buffer) not in self._strided_arrays and buffer.raw().nbytes < MIN_BUFFER_BYTES

    def iter_chunks(self, buffer: pickle.PickleBuffer) -> Iterable[Any]:
        if id(buffer) in self._strided_arrays:
            return _iter_strided_chunks(self._strided_arrays[id(buffer)][1])
        return [buffer.raw()]

    def _get_root(self, array: Any) -> Any:
        while type(array.base) is self._numpy.ndarray:
            array = array.base
        return array

    def _find_shared_roots(self, values: Iterable[Any]) -> set[int]:
        """Returns the ids of the base arrays whose views are restored as views.

        These are the arrays that writable variables cover entirely, or through several views. Any
        other view is saved as a copy, so that a small slice does not include its whole base array.
        """
        view_weights: Counter[int] = Counter()
        for value in {id(value): value for value in values}.values():
            if type(value) is self._numpy.ndarray and value.flags.writeable:
                root = self._get_root(value)
                if _has_flat_data(root) and root.flags.forc:
                    view_weights[id(root)] += 2 if value.nbytes == root.nbytes else 1
        return {root for root, weight in view_weights.items() if weight > 1}


def _has_flat_data(array: Any) -> bool:
    """Whether the array is non-empty and its elements contain no pointers."""
    return not array.dtype.hasobject and array.dtype.kind in "biufcmMSUV" and array.nbytes > 0


def _get_address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _iter_strided_chunks(array: Any) -> Iterator[Any]:
    """Yields a strided array's bytes in C order, in chunks of about `_CHUNK_BYTES`."""
    row_count = _CHUNK_BYTES // (array.nbytes // len(array))
    if row_count == 0 and array.ndim > 1:
        for row in array:
            yield from _iter_strided_chunks(row)
    else:
        for start in range(0, len(array), row_count or 1):
            chunk = sys.modules["numpy"].ascontiguousarray(array[start : start + (row_count or 1)])
            yield chunk.reshape(-1).view("u1")
