"""The functions that saved pickles call. Never rename one or change what its arguments mean."""

import functools
import importlib
import importlib.util
import marshal
import os
import sys
import threading
import types
from typing import Any


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def module_globals(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def code(magic: bytes, marshalled: bytes) -> Any:
    if magic != importlib.util.MAGIC_NUMBER:
        raise ValueError("its code was compiled by another version of Python")
    return marshal.loads(marshalled)


def function(body: types.CodeType, scope: dict[str, Any], closure: Any) -> types.FunctionType:
    return types.FunctionType(body, scope, None, None, closure)


def cell() -> types.CellType:
    return types.CellType()


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def cached_function(wrapped: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(wrapped)


def lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def closed_file(name: object, mode: str) -> Any:
    with open(os.devnull, mode.replace("x", "w")) as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def memory_database(content: bytes, foreign_keys: int, attributes: dict[str, Any]) -> Any:
    connection = importlib.import_module("sqlite3").connect(":memory:")
    if content:
        connection.deserialize(content)
    connection.execute(f"PRAGMA foreign_keys = {foreign_keys:d}")
    set_attributes(connection, attributes)
    return connection


def array(memory: Any, dtype: Any, shape: Any, strides: Any, offset: int, writeable: bool) -> Any:
    """Returns a view of `memory`, which is a buffer or a contiguous array."""
    numpy = importlib.import_module("numpy")
    if isinstance(memory, numpy.ndarray):
        memory = memory.reshape(-1, order="A").view("u1")
    else:
        memory = numpy.frombuffer(memory, "u1")
    result = numpy.ndarray(shape, dtype, memory, offset, strides)
    if not writeable:
        result.flags.writeable = False
    return result


def mapped_array(path: str, dtype: Any, mode: str, offset: int, shape: Any, order: str) -> Any:
    return importlib.import_module("numpy").memmap(path, dtype, mode, offset, shape, order)


def linked_blocks(manager: Any, groups: list[list[Any]]) -> Any:
    """Tells pandas which blocks share memory, so that it copies one before writing to it.

    `groups` has a list for each block. Blocks that shared memory get the same list, at first empty.
    """
    for block, group in zip(manager.blocks, groups, strict=True):
        if group:
            block.refs = group[0]
            block.refs.add_reference(block)
        else:
            group.append(block.refs)
    return manager


def polars_series(name: str, chunks: list[Any]) -> Any:
    """Each chunk is a polars Series or an Arrow array."""
    polars = importlib.import_module("polars")
    return polars.concat([polars.Series(name, chunk) for chunk in chunks], rechunk=False)
