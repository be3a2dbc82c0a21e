"""IPython's history variables, without the memory that they retain in a stock kernel.

A stock kernel keeps 1,000 results of any size and the frames of the last exception, which would
exhaust a session's memory limit. Here, `Out` and its aliases keep the recent small results. A large
result and the last exception are released when a cell starts whose code does not mention them.
"""

import contextlib
import copy
import gc
import re
import sys
import traceback
import types
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from IPython.core.interactiveshell import ExecutionResult

from . import tracebacks

_MAX_RESULTS = 100
_MAX_RESULT_BYTES = 256 * 1024
_MAX_RESULT_OBJECTS = 1000

_MENTIONS_RESULT = re.compile(r"\b(_{1,3}|_\d+|_oh|Out)\b")
_MENTIONS_EXCEPTION = re.compile(r"%(debug|tb)\b|\blast_(traceback|value|exc|type)\b|\bpm\(")
_UNDERSCORE_NAMES = ("_", "__", "___")

# Objects from other packages may own native memory that `_is_small` cannot measure.
_MEASURABLE_PACKAGES = frozenset(
    {"__main__", "builtins", "collections", "datetime", "dateutil", "decimal", "fractions"}
    | {"mpmath", "numpy", "pandas", "pathlib", "re", "sympy", "uuid", "weakref", "zoneinfo"}
)
# A reference to one of these retains no memory that its module does not.
_SHARED_TYPES = (type, types.ModuleType, types.FunctionType, types.CodeType)
_SIZED_TYPES = (str, bytes, bytearray, int, list, tuple, dict, set, frozenset)


class ResultHook(ZMQShellDisplayHook):
    shell: Any

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        # The execution counts of the results that have not been measured or are large.
        self._unreleased_counts: list[int] = []

    def update_user_ns(self, result: Any) -> None:
        super().update_user_ns(result)
        self._unreleased_counts.append(self.prompt_count)

    def log_output(self, format_dict: Any) -> None:
        size = sum(len(data) for data in format_dict.values() if isinstance(data, str | bytes))
        if size <= _MAX_RESULT_BYTES:
            super().log_output(format_dict)

    @staticmethod
    def semicolon_at_end_of_expression(expression: str) -> bool:
        # The stock method tokenizes the whole cell.
        check = ZMQShellDisplayHook.semicolon_at_end_of_expression
        return ";" in expression and bool(check(expression))

    def release_results(self, code: str) -> None:
        """Drops large and old results. The last one stays if `code` may refer to it."""
        if not (counts := self._unreleased_counts):
            return
        self._unreleased_counts = [counts.pop()] if _MENTIONS_RESULT.search(code) else []
        history = self.shell.history_manager
        for count in counts:
            is_kept = count in self._unreleased_counts
            if not is_kept and not _is_small(history.output_hist.get(count)):
                self._drop_result(count)
        while len(history.output_hist) > _MAX_RESULTS:
            self._drop_result(next(iter(history.output_hist)))
        for outputs in (getattr(history, "outputs", {}), history.output_hist_reprs):
            while len(outputs) > _MAX_RESULTS:
                del outputs[next(iter(outputs))]

    def _drop_result(self, count: int) -> None:
        result = self.shell.history_manager.output_hist.pop(count)
        # Rebinding a name in both namespaces keeps it hidden from `%who` and from snapshots.
        visible, hidden = self.shell.user_ns, self.shell.user_ns_hidden
        for namespace in (visible, hidden):
            if namespace.get(f"_{count}") is result:
                del namespace[f"_{count}"]
        for name in _UNDERSCORE_NAMES:
            if getattr(self, name) is result:
                setattr(self, name, "")
            if hidden.get(name) is result:
                hidden[name] = ""
                if visible.get(name) is result:
                    visible[name] = ""


def prepare_for_cell(shell: Any, code: str) -> None:
    """Releases what earlier cells retain, unless `code` mentions it."""
    # The server's numbering continues across a rollback, and `In[n]` must remain cell n.
    for inputs in (shell.history_manager.input_hist_parsed, shell.history_manager.input_hist_raw):
        inputs.extend([""] * (shell.execution_count - len(inputs)))
    shell.displayhook.release_results(code)

    # `%xdel` requires an ExecutionResult here. This is a copy, since a hook may hold the original.
    last_result = copy.copy(shell.last_execution_result) or ExecutionResult(None)
    if last_result.result is not shell.displayhook._:
        last_result.result = None
    last_result.error_before_exec = last_result.error_in_exec = None
    shell.last_execution_result = last_result

    if hasattr(sys, "last_traceback") and not _MENTIONS_EXCEPTION.search(code):
        _release_last_exception(shell)


def clear_results(shell: Any) -> None:
    """Returns the history variables to their state in a new shell."""
    shell.displayhook.flush()
    shell.history_manager.output_hist_reprs.clear()
    shell.history_manager.reset(new_session=False)
    # IPython stops updating `_` if its hidden value is not the visible one.
    shell.push(dict.fromkeys(_UNDERSCORE_NAMES, ""), interactive=False)


def _release_last_exception(shell: Any) -> None:
    # IPython's frames refer to the exception, which forms a cycle. The user's frames must not be
    # cleared: `frame.clear()` closes a suspended generator.
    for frame, _ in traceback.walk_tb(sys.last_traceback):
        if tracebacks.is_shell_frame(frame):
            with contextlib.suppress(RuntimeError):
                frame.clear()
    shell.InteractiveTB.tb = None
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def _is_small(root: object) -> bool:
    """Whether everything that `root` keeps alive is measurable and within the limits."""
    pending, seen, total_bytes = [root], set(), 0
    while pending:
        value: Any = pending.pop()
        cls = type(value)
        if id(value) in seen or issubclass(cls, _SHARED_TYPES):
            continue
        seen.add(id(value))
        package = str(cls.__module__).partition(".")[0]
        if package == "pyarrow":
            # Slices report the size of the buffers that they share.
            is_array = cls.__name__.endswith("Array")
            if not (is_array or cls.__name__.endswith("Type")):
                return False
            total_bytes += value.get_total_buffer_size() if is_array else 0
        elif package not in _MEASURABLE_PACKAGES or cls is types.GeneratorType:
            return False
        elif issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
            total_bytes += value.nbytes
            pending.append(value.base)
            if value.dtype.hasobject:
                if value.dtype.kind != "O" or value.size > _MAX_RESULT_OBJECTS:
                    return False
                pending.extend(value.flat)
        elif issubclass(cls, _SIZED_TYPES):
            base = next(base for base in _SIZED_TYPES if issubclass(cls, base))
            total_bytes += base.__sizeof__(value)
        if total_bytes > _MAX_RESULT_BYTES:
            return False
        pending += gc.get_referents(value)
        if len(seen) + len(pending) > _MAX_RESULT_OBJECTS:
            return False
    return True
