"""Reads a snapshot into a new kernel."""

import gc
import importlib
import pickle
import types
from typing import Any, BinaryIO

from ..losses import Loss
from . import interpreter, layout
from .failures import describe_error, suppress_warnings
from .salvage import PartialUnpickler


def read(shell: Any, path: str) -> list[Loss]:
    """Restores the session. Returns what was not saved, and what no longer loads.

    Raises `SnapshotError` if the file is not a readable snapshot.
    The file must not change afterwards: large arrays are mapped from it.
    """
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise layout.SnapshotError(f"the snapshot cannot be opened: {error}") from error
    was_gc_enabled = gc.isenabled()
    gc.disable()  # Loading allocates many objects and no unreachable cycles.
    try:
        with file, suppress_warnings():
            return _restore_session(shell, file)
    finally:
        if was_gc_enabled:
            gc.enable()


def _restore_session(shell: Any, file: BinaryIO) -> list[Loss]:
    index = layout.read_index(file)
    losses = [Loss(*fields) for fields in index["losses"]]
    losses += interpreter.restore_process(index["process"])
    interpreter.restore_shell(shell, index["shell"])
    try:
        loaded = _load_all(file, index, shell.user_ns)
    except BaseException as error:
        describe_error(error)
        loaded = None
    if loaded is None:
        loaded = _load_partially(file, index, shell.user_ns)

    for (kind, name, _), (value, load_error) in zip(index["records"], loaded, strict=True):
        if kind == "variable" and load_error:
            shell.user_ns.pop(name, None)
            losses.append(Loss(name, f"no longer loads: {load_error}", "unloadable"))
        elif kind == "setting" and (load_error := load_error or _apply_setting(name, value)):
            losses.append(Loss(f"the state of {name}", f"no longer loads: {load_error}"))
    return losses


def _load_records(
    unpickler: Any, file: BinaryIO, index: dict[str, Any], namespace: dict[str, Any]
) -> list[Any]:
    records = []
    for kind, name, offset in index["records"]:
        file.seek(offset)
        records.append(unpickler.load())
        if kind == "variable" and records[-1]:
            # Bind it now: a later object's `__setstate__` or `__hash__` may use this global.
            namespace[name] = records[-1][1]
    return records


def _load_all(
    file: BinaryIO, index: dict[str, Any], namespace: dict[str, Any]
) -> list[tuple[Any, str | None]]:
    # Without `peek` the unpickler does not read ahead, so `seek` between records is safe.
    source: Any = types.SimpleNamespace(
        read=file.read,
        readline=file.readline,
        readinto=file.readinto,  # type: ignore[attr-defined]
    )
    unpickler = pickle.Unpickler(source, buffers=layout.map_buffers(file, index["buffers"]))
    return [(value, None) for _, value in _load_records(unpickler, file, index, namespace)]


def _load_partially(
    file: BinaryIO, index: dict[str, Any], namespace: dict[str, Any]
) -> list[tuple[Any, str | None]]:
    for kind, name, _ in index["records"]:
        if kind == "variable":
            namespace.pop(name, None)  # Discard the results of `_load_all`.
    unpickler = PartialUnpickler(file, layout.map_buffers(file, index["buffers"]))
    try:
        records = _load_records(unpickler, file, index, namespace)
        return [(record[1] if record else None, unpickler.get_error(record)) for record in records]
    except Exception as error:
        raise layout.SnapshotError(f"the snapshot is corrupt: {describe_error(error)}") from error
    finally:
        unpickler.release()


def _apply_setting(name: str, value: object) -> str | None:
    try:
        if setting := interpreter.SETTINGS.get(name):
            setting.restore(importlib.import_module(name), value)
    except Exception as error:
        return describe_error(error)
    return None
