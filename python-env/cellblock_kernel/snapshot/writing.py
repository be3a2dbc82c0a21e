"""Writes a snapshot."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .. import checkpoint
from ..kernel.variables import get_user_variables
from ..losses import Loss
from . import interpreter, probe
from .failures import describe_error, suppress_warnings
from .layout import ContainerWriter, Sink
from .pickler import GraphPickler

_UNSAFE_REASON = "not saved: saving it hangs or crashes a copy of the kernel"
_DUCKDB_LOSS = Loss("duckdb", "any in-memory tables of its default connection were not saved")


def write(
    shell: Any, sink: Sink, base_environment: Mapping[str, str], probe_first: bool
) -> list[Loss]:
    """Streams the session's state through `sink`, and returns what was omitted or altered.

    `sink` must not keep a chunk after it returns. Its exceptions abort the snapshot.
    Of `os.environ`, only the differences from `base_environment` are saved.
    If `probe_first`, a child process pickles the variables first, and those that crash or hang it
    are omitted.
    """
    variables = get_user_variables(shell)
    with suppress_warnings():
        unsafe_names = _find_unsafe_variables(shell, variables) if probe_first else set()
        writer = _RecordWriter(sink, shell.user_ns, variables)
        try:
            for name in variables:
                if name in unsafe_names:
                    writer.losses.append(Loss(name, _UNSAFE_REASON))
                else:
                    writer.add_record("variable", name, functools.partial(variables.get, name))
            for name, setting in interpreter.SETTINGS.items():
                if module := sys.modules.get(name):
                    writer.add_record("setting", name, functools.partial(setting.capture, module))
            if "duckdb" in sys.modules:
                writer.losses.append(_DUCKDB_LOSS)
            writer.losses += checkpoint.list_threads() + checkpoint.list_external_resources()
            process = interpreter.capture_process(variables.values(), base_environment)
            writer.finish(process=process, shell=interpreter.capture_shell(shell))
        finally:
            writer.pickler.release()
    return writer.losses


class _RecordWriter:
    def __init__(self, sink: Sink, namespace: dict[str, Any], variables: dict[str, Any]) -> None:
        self.losses: list[Loss] = []
        self._output = ContainerWriter(sink)
        self._records = [("namespace", "", self._output.position)]
        self.pickler = GraphPickler(self._output, namespace, variables.values())
        self.pickler.add_namespace()

    def add_record(self, kind: str, name: str, get_value: Callable[[], object]) -> None:
        offset = self._output.position
        label = name if kind == "variable" else f"the state of {name}"
        try:
            caveats = self.pickler.add_record(name, get_value())
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            if self._output.failed:
                raise
            self.losses.append(Loss(label, f"not saved: {describe_error(error)}"))
        else:
            self._records.append((kind, name, offset))
            self.losses += [Loss(label, caveat, "changed") for caveat in caveats]

    def finish(self, **sections: object) -> None:
        buffer_chunks = map(self.pickler.arrays.iter_chunks, self.pickler.buffers)
        buffers = [self._output.write_buffer(chunks) for chunks in buffer_chunks]
        self._output.finish(
            {"records": self._records, "buffers": buffers, "losses": self.losses, **sections}
        )


def _find_unsafe_variables(shell: Any, variables: dict[str, Any]) -> set[str]:
    null_pickler = _RecordWriter(lambda _: None, shell.user_ns, variables).pickler
    return probe.find_unsafe_variables(
        list(variables), lambda name: null_pickler.add_record(name, variables[name])
    )
