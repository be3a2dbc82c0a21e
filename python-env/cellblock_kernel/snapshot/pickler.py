"""Pickles variables one after another as one object graph.

It overrides cloudpickle wherever that would restore a different object: functions keep their
globals, file names and shared closures, and open files are rejected.
"""

import _thread
import functools
import importlib.util
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from . import databases, polars, rebuild
from .arrays import ArrayReducers, Reduced
from .layout import ContainerWriter

# Module attributes that are saved by reference, because their identity matters.
_SINGLETONS = {
    "sys": ("stdin", "stdout", "stderr"),
    "os": ("environ", "environb"),
    "random": ("_inst",),
    "dataclasses": ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
    "numpy.random.mtrand": ("_rand",),
    "matplotlib": ("rcParams",),
}

_UNSUPPORTED_TYPES = (
    ("types", "GeneratorType", "a generator"),
    ("types", "CoroutineType", "a coroutine"),
    ("builtins", "memoryview", "a view of another object's memory"),
    ("threading", "Thread", "a thread"),
    ("socket", "socket", "a socket"),
    ("subprocess", "Popen", "a child process"),
    ("multiprocessing.process", "BaseProcess", "a child process"),
    ("multiprocessing.connection", "Connection", "a pipe"),
    ("multiprocessing.managers", "BaseProxy", "a proxy for an object in another process"),
    ("concurrent.futures", "Executor", "a pool of workers"),
    ("tempfile", "TemporaryDirectory", "a temporary directory"),
    ("tempfile", "_TemporaryFileWrapper", "a temporary file"),
)

_FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__dict__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__type_params__"),
)

Reducer = Callable[[Any], Any]


class GraphPickler(cloudpickle.Pickler):
    memo: Any

    def __init__(
        self, output: ContainerWriter, namespace: dict[str, Any], values: Iterable[Any]
    ) -> None:
        self.arrays = ArrayReducers(values)
        self.buffers: list[pickle.PickleBuffer] = []
        self._namespace = namespace
        self._caveats: list[str] = []
        self._reducers: dict[int, tuple[type, Reducer | None]] = {}
        self._singletons = {
            id(getattr(sys.modules[module], name)): (module, name)
            for module, names in _SINGLETONS.items()
            for name in names
            if getattr(sys.modules.get(module), name, None) is not None
        }
        super().__init__(output, protocol=5, buffer_callback=self._register_buffer)

    def add_namespace(self) -> None:
        """Makes every later reference to the user namespace a reference to the reader's."""
        placeholder = Reduced(rebuild.namespace, ())
        self.add_record("", placeholder)
        memo = self.memo.copy()
        memo[id(self._namespace)] = (memo.pop(id(placeholder))[0], self._namespace)
        self.memo = memo

    def add_record(self, name: str, value: object) -> list[str]:
        """Writes one record, and returns how the restored value will differ from `value`.

        If it raises, the memo and the buffers are reset to their state before the call.
        """
        reducer = self._get_reducer(type(value))
        if reducer is not None and id(value) not in self._singletons:
            # Failing before `dump` avoids the cost of resetting the memo.
            _check_supported(reducer, value)
        record, buffer_count = [name, value], len(self.buffers)
        self._caveats = []
        try:
            self.dump(record)
        except BaseException:
            del self.buffers[buffer_count:]
            memo = self.memo.copy()
            first_index = memo[id(record)][0]
            self.memo = {key: entry for key, entry in memo.items() if entry[0] < first_index}
            raise
        return self._caveats

    def release(self) -> None:
        """Drops all references to the session's objects, since the pickler is in a cycle."""
        self.clear_memo()
        self.__dict__.clear()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._singletons:
            return rebuild.attribute, self._singletons[id(value)]
        reducer = self._get_reducer(type(value))
        return NotImplemented if reducer is None else reducer(value)

    def _register_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        in_band = self.arrays.is_small(buffer)
        if not in_band:
            self.buffers.append(buffer)
        return in_band

    def _get_reducer(self, value_type: type) -> Reducer | None:
        if id(value_type) not in self._reducers:
            self._reducers[id(value_type)] = (value_type, self._choose_reducer(value_type))
        return self._reducers[id(value_type)][1]

    def _choose_reducer(self, value_type: type) -> Reducer | None:
        for module, name, description in _UNSUPPORTED_TYPES:
            if _is_subclass(value_type, module, name):
                return functools.partial(_raise_unsupported, description)
        if value_type is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self.arrays.reduce_array
        if issubclass(value_type, _FILE_TYPES):
            return _reduce_file
        by_class: tuple[tuple[str, str, Reducer], ...] = (
            ("builtins", "type", self._reduce_class),
            ("types", "FunctionType", self._reduce_function),
            ("types", "CodeType", _reduce_code),
            ("types", "CellType", _reduce_cell),
            ("types", "ModuleType", _reduce_module),
            ("functools", "_lru_cache_wrapper", _reduce_cached_function),
            ("_thread", "LockType", _reduce_lock),
            ("_thread", "RLock", _reduce_lock),
            ("IPython", "InteractiveShell", lambda _: (rebuild.shell, ())),
            (
                "sqlite3",
                "Connection",
                lambda connection: databases.reduce_connection(connection, self._caveats),
            ),
            ("polars", "DataFrame", polars.reduce_frame),
            ("polars", "Series", polars.reduce_series),
            ("numpy", "memmap", self.arrays.reduce_mapped_array),
            (
                "pandas.core.internals.managers",
                "BaseBlockManager",
                self.arrays.reduce_block_manager,
            ),
            ("pandas.arrays", "ArrowExtensionArray", self.arrays.reduce_arrow_column),
        )
        return next(
            (
                reducer
                for module, name, reducer in by_class
                if _is_subclass(value_type, module, name)
            ),
            None,
        )

    def _reduce_class(self, value_type: type) -> Any:
        reduction = super().reducer_override(value_type)
        if (
            reduction is not NotImplemented
            and "__slots__" in vars(value_type)
            and not issubclass(value_type, tuple)
        ):
            # Slots take effect only if they are in the body from which the class is first built.
            body = reduction[1][3] if len(reduction[1]) > 3 else {}
            if body.get("__module__") == value_type.__module__:
                body["__slots__"] = vars(value_type)["__slots__"]
        return reduction

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if _is_importable(function):
            return NotImplemented
        scope: object = function.__globals__
        if scope is not self._namespace:
            module = function.__globals__.get("__name__", "")
            if getattr(sys.modules.get(module), "__dict__", None) is not scope:
                return super().reducer_override(function)  # Defined by `exec`.
            scope = Reduced(rebuild.module_globals, (module,))
        attributes = {
            name: getattr(function, name)
            for name in _FUNCTION_ATTRIBUTES
            if _has_attribute(function, name)
        }
        arguments = (function.__code__, scope, function.__closure__)
        return rebuild.function, arguments, attributes, None, None, rebuild.set_attributes


def _check_supported(reducer: Reducer, value: object) -> None:
    if reducer is _reduce_file or isinstance(reducer, functools.partial):
        reducer(value)


def _is_subclass(value_type: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return any(ancestor is base for ancestor in value_type.__mro__)


def _has_attribute(function: object, name: str) -> bool:
    try:
        return hasattr(function, name)
    except NameError:  # Python 3.14 evaluates annotations when they are first read.
        return False


def _is_importable(function: Any) -> bool:
    if function.__module__ == "__main__":
        return False
    target: object = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        target = getattr(target, part, None)
    return target is function


def _raise_unsupported(description: str, _: object) -> Any:
    raise pickle.PicklingError(f"it is or holds {description}")


def _reduce_file(file: Any) -> Any:
    if file.closed and type(file) in _FILE_TYPES and type(file) is not io.FileIO:
        return rebuild.closed_file, (file.name, file.mode)
    return _raise_unsupported("an open file" if not file.closed else "a closed stream", file)


def _reduce_code(code: types.CodeType) -> Any:
    return rebuild.code, (importlib.util.MAGIC_NUMBER, marshal.dumps(code))


def _reduce_cell(cell: types.CellType) -> Any:
    try:
        attributes = {"cell_contents": cell.cell_contents}
    except ValueError:  # Not assigned yet.
        return rebuild.cell, ()
    return rebuild.cell, (), attributes, None, None, rebuild.set_attributes


def _reduce_module(module: types.ModuleType) -> Any:
    if sys.modules.get(module.__name__) is module:
        return importlib.import_module, (module.__name__,)
    return NotImplemented


def _reduce_cached_function(function: Any) -> Any:
    if _is_importable(function):
        return NotImplemented
    parameters = function.cache_parameters()
    return rebuild.cached_function, (
        function.__wrapped__,
        parameters["maxsize"],
        parameters["typed"],
    )


def _reduce_lock(lock: Any) -> Any:
    if repr(lock).startswith("<locked"):
        _raise_unsupported("a lock that is held", lock)
    return rebuild.lock, (not isinstance(lock, _thread.LockType),)
