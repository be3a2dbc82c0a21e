"""Describes the user's variables without running any of the user's code.

Only exact built-in types and the classes of numpy, pandas, polars and pyarrow are inspected.
Any other object is described only by its type, because its `__repr__`, `__len__` or `__getattr__`
could be slow or have side effects.
"""

import contextlib
import datetime
import decimal
import itertools
import math
import re
import sys
import time
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

MAX_VARIABLES = 10_000
MAX_SECONDS = 1.0
MAX_ROWS = 10_000
MAX_COLUMNS = 2_000
MAX_PAGE_CELLS = 100_000
MAX_PAGE_CHARACTERS = 4_000_000
MAX_CELL_CHARACTERS = 10_000
MAX_CELL_ITEMS = 100
_SUMMARY_CHARACTERS = 1_000
_SUMMARY_COLUMNS = 30
_PREVIEW_CHARACTERS = 80
_PREVIEW_ITEMS = 6
_MAX_INTEGER_BITS = 14_000  # Python refuses to print more than 4,300 digits.

_IPYTHON_NAMES = re.compile(r"__\w+__|_exit_code|_i{1,3}|_i\d+")
_BRACKETS: dict[Any, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
_DATETIME_TYPES = (datetime.datetime, datetime.date, datetime.time)
_PRINTABLE_TYPES = (
    complex,
    decimal.Decimal,
    uuid.UUID,
    datetime.timedelta,
    range,
    *_DATETIME_TYPES,
)


class _Table(NamedTuple):
    """One interface to the libraries' tables. Columns are given by index."""

    row_count: int
    column_count: int
    byte_count: int
    get_schema: Callable[[int], Iterable[tuple[Any, Any]]]
    """`get_schema(count)` yields the names and types of the first `count` columns."""
    get_column: Callable[[int, int, int], Iterable[Any]]
    """`get_column(column_index, start, stop)` yields the values of rows `start` to `stop - 1`."""


def get_user_variables(shell: Any) -> dict[str, Any]:
    """The namespace without the names that IPython put there."""
    hidden = shell.user_ns_hidden
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if type(name) is str
        and not (name in hidden and hidden[name] is value)
        and not _IPYTHON_NAMES.fullmatch(name)
        and not (name in ("_", "__", "___") and type(value) is str and not value)
    }


def describe_variables(shell: Any) -> list[dict[str, Any]]:
    """`{name, type, summary, bytes}` for each variable other than modules.

    After `MAX_SECONDS`, the remaining tables are listed without their shape and columns. After
    `MAX_VARIABLES`, a last entry named `...` says how many more there are.
    """
    deadline = time.monotonic() + MAX_SECONDS
    variables = [
        (name, value)
        for name, value in get_user_variables(shell).items()
        if not issubclass(type(value), types.ModuleType)
    ]
    entries = [
        _describe_variable(
            name, value, _adapt_table(value) if time.monotonic() < deadline else None
        )
        for name, value in variables[:MAX_VARIABLES]
    ]
    if omitted_count := len(variables) - len(entries):
        summary = f"{omitted_count} more variables are not listed; each can be asked for by name"
        entries.append({"name": "...", "type": "", "summary": summary, "bytes": 0})
    return entries


def get_table_page(shell: Any, name: str, offset: int, limit: int) -> dict[str, Any]:
    """A variable's entry and, if it is a table, a page of its rows, each a list in schema order.

    A page may be shorter than `limit`; `next_offset` is None after the last.
    """
    if offset < 0 or limit < 1:
        raise ValueError(
            f"offset must be at least 0, and limit at least 1; got {offset} and {limit}"
        )
    value = get_user_variables(shell)[name]
    source = _adapt_table(value)
    entry = _describe_variable(name, value, source)
    if source is None:
        return entry
    schema = [{"name": label, "type": kind} for label, kind in _format_schema(source, MAX_COLUMNS)]
    count = min(limit, MAX_ROWS, MAX_PAGE_CELLS // max(len(schema), 1))
    start, stop = min(offset, source.row_count), min(offset + count, source.row_count)
    columns = [
        iter(source.get_column(column_index, start, stop)) for column_index in range(len(schema))
    ]
    converter, rows = _PageConverter(), []
    for _ in range(start, stop):
        rows.append([converter.convert(next(column)) for column in columns])
        if converter.character_count > MAX_PAGE_CHARACTERS:
            break
    end = start + len(rows)
    return entry | {
        "schema": schema,
        "rows": rows,
        "total_rows": source.row_count,
        "total_columns": source.column_count,
        "offset": offset,
        "next_offset": end if end < source.row_count else None,
    }


def _describe_variable(name: str, value: Any, source: _Table | None) -> dict[str, Any]:
    summary, size = _format_preview(value), _get_shallow_size(value)
    if _has_exact_type(value, "numpy", "ndarray", "memmap", "matrix", "recarray"):
        summary, size = f"shape {value.shape}, {value.dtype}", value.nbytes
    elif source is not None:
        columns = [f"{label}: {kind}" for label, kind in _format_schema(source, _SUMMARY_COLUMNS)]
        more = ", ..." if source.column_count > len(columns) else ""
        summary = (
            f"{source.row_count} rows x {source.column_count} columns ({', '.join(columns)}{more})"
        )
        size = source.byte_count
    return {
        "name": _truncate(name, _SUMMARY_CHARACTERS),
        "type": _get_type_name(value),
        "summary": _truncate(summary, _SUMMARY_CHARACTERS),
        "bytes": size,
    }


def _format_schema(source: _Table, count: int) -> list[tuple[str, str]]:
    return [
        (
            _truncate(label, 200) if type(label) is str else _format_preview(label),
            _truncate(str(kind), 200),
        )
        for label, kind in source.get_schema(min(count, source.column_count))
    ]


def _has_exact_type(value: object, module: str, *names: str) -> bool:
    """Whether the value's type is one of these. A subclass is not: it may override anything."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    return any(type(value) is members.get(name) for name in names)


def _has_type_in(value: object, classes: Iterable[type]) -> bool:
    return any(type(value) is kind for kind in classes)  # `in` would run a metaclass's `__eq__`.


def _adapt_table(value: Any) -> _Table | None:
    # An object that its library cannot describe is listed like any other.
    with contextlib.suppress(Exception):
        if _has_exact_type(value, "pandas", "DataFrame", "Series") or _has_exact_type(
            value, "geopandas", "GeoDataFrame"
        ):
            return _adapt_pandas_frame(value if value.ndim == 2 else value.to_frame())
        if _has_exact_type(value, "polars", "DataFrame", "Series"):
            return _adapt_polars_frame(value.to_frame() if len(value.shape) == 1 else value)
        if _has_exact_type(value, "pyarrow", "Table", "RecordBatch"):
            return _adapt_arrow_table(value)
        if _get_type_name(value).startswith("pyarrow.") and _get_type_name(value).endswith("Array"):
            return _adapt_arrow_table(sys.modules["pyarrow"].table({"values": value}))
        if _has_exact_type(value, "numpy", "ndarray", "memmap", "recarray") and value.ndim in (
            1,
            2,
        ):
            return _adapt_numpy_array(value)
    return None


def _adapt_pandas_frame(frame: Any) -> _Table:
    """An index other than the default RangeIndex becomes the first columns."""
    index = frame.index
    is_default = _has_exact_type(index, "pandas", "RangeIndex") and (index.start, index.step) == (
        0,
        1,
    )
    levels = 0 if is_default and index.name is None else index.nlevels

    def get_schema(count: int) -> Iterable[tuple[Any, Any]]:
        for level, name in enumerate(index.names[:levels]):
            yield "index" if name is None else name, index[:0].get_level_values(level).dtype
        count = max(count - levels, 0)
        yield from zip(frame.columns[:count], frame.iloc[:0, :count].dtypes, strict=True)

    def get_column(column_index: int, start: int, stop: int) -> Any:
        if column_index < levels:
            return index[start:stop].get_level_values(column_index)
        return frame.iloc[start:stop, column_index - levels]

    # `memory_usage` builds a Series for each column, and a MultiIndex's `nbytes` visits its values.
    size = sum(block.values.nbytes for block in frame._mgr.blocks)
    size += sum(codes.nbytes for codes in index.codes) if index.nlevels > 1 else index.nbytes
    return _Table(len(frame), frame.shape[1] + levels, int(size), get_schema, get_column)


def _adapt_polars_frame(frame: Any) -> _Table:
    return _Table(
        frame.height,
        frame.width,
        int(frame.estimated_size()),
        lambda count: zip(frame.columns[:count], frame.dtypes[:count], strict=True),
        lambda column_index, start, stop: frame.to_series(column_index)[start:stop],
    )


def _adapt_arrow_table(data: Any) -> _Table:
    return _Table(
        data.num_rows,
        data.num_columns,
        data.get_total_buffer_size(),
        lambda count: ((each.name, each.type) for each in map(data.schema.field, range(count))),
        lambda column_index, start, stop: (
            each.as_py() for each in data.column(column_index)[start:stop]
        ),
    )


def _adapt_numpy_array(array: Any) -> _Table:
    if array.ndim == 1 and (fields := array.dtype.names):
        return _Table(
            len(array),
            len(fields),
            array.nbytes,
            lambda count: ((name, array.dtype[name]) for name in fields[:count]),
            lambda column_index, start, stop: array[fields[column_index]][start:stop],
        )
    grid = array[:, None] if array.ndim == 1 else array
    return _Table(
        len(grid),
        grid.shape[1],
        array.nbytes,
        lambda count: ((column_index, array.dtype) for column_index in range(count)),
        lambda column_index, start, stop: grid[start:stop, column_index],
    )


class _PageConverter:
    """Converts a page's values to JSON types, and estimates their total length."""

    def __init__(self) -> None:
        self.character_count = 0

    def convert(self, value: Any, depth: int = 2) -> Any:
        converted = self._convert(_unwrap_numpy_scalar(value), depth)
        if type(converted) is int:
            self.character_count += converted.bit_length() // 3
        self.character_count += len(converted) if type(converted) is str else 8
        return converted

    def _convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or _has_exact_type(value, "pandas.api.typing", "NaTType", "NAType"):
            return None
        if kind is bool or (kind is int and value.bit_length() <= _MAX_INTEGER_BITS):
            return value
        if kind is float:
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        if kind is str:
            is_page_full = self.character_count > MAX_PAGE_CHARACTERS
            return _truncate(value, _PREVIEW_CHARACTERS if is_page_full else MAX_CELL_CHARACTERS)
        if _has_type_in(value, _DATETIME_TYPES) or _has_exact_type(
            value, "pandas", "Timestamp", "Timedelta"
        ):
            return value.isoformat()
        if depth and self.character_count <= MAX_PAGE_CHARACTERS:
            is_array = _has_exact_type(value, "numpy", "ndarray") and value.ndim > 0
            if (
                is_array
                or _has_type_in(value, (list, tuple))
                or _has_exact_type(value, "polars", "Series")
            ):
                items = [self.convert(each, depth - 1) for each in value[:MAX_CELL_ITEMS]]
                return [*items, "..."] if len(value) > MAX_CELL_ITEMS else items
            if kind is dict and len(value) <= MAX_CELL_ITEMS:
                return {
                    str(self.convert(key, 0)): self.convert(each, depth - 1)
                    for key, each in value.items()
                }
        return _format_preview(value)


def _unwrap_numpy_scalar(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is None or not issubclass(type(value), numpy.generic):
        return value
    if not _get_type_name(value).startswith("numpy."):
        return value
    if value.dtype.kind in "mM":
        return None if numpy.isnat(value) else str(value)
    return float(value) if value.dtype.kind == "f" else value.item()


def _format_preview(value: Any, depth: int = 2) -> str:
    value = _unwrap_numpy_scalar(value)
    kind = type(value)
    if kind is int and value.bit_length() > 256:
        return f"<int of {value.bit_length()} bits>"
    if value is None or _has_type_in(value, (bool, int, float)):
        return repr(value)
    if _has_type_in(value, (str, bytes, bytearray)):
        more = f"... (length {len(value)})" if len(value) > _PREVIEW_CHARACTERS else ""
        return repr(value[:_PREVIEW_CHARACTERS]) + more
    if _has_type_in(value, _PRINTABLE_TYPES) or _has_exact_type(
        value, "pandas", "Timestamp", "Period", "Interval"
    ):
        with contextlib.suppress(ValueError):  # A range between enormous integers.
            return _truncate(str(value), _PREVIEW_CHARACTERS)
    if _has_type_in(value, _BRACKETS):
        return _format_container_preview(value, depth)
    if kind is types.FunctionType:
        code = value.__code__
        return f"{value.__name__}({', '.join(code.co_varnames[: code.co_argcount])})"
    if issubclass(kind, type):
        return f"class {_get_class_name(value)}"
    for container in _BRACKETS:
        if issubclass(kind, container):
            return f"<{_get_type_name(value)} of {container.__len__(value)} items>"
    return f"<{_get_type_name(value)}>"


def _format_container_preview(value: Any, depth: int) -> str:
    is_dict = type(value) is dict
    shown = list(
        itertools.islice(value.items() if is_dict else value, _PREVIEW_ITEMS * bool(depth))
    )
    parts = [
        ": ".join(_format_preview(part, depth - 1) for part in (item if is_dict else [item]))
        for item in shown
    ]
    if len(value) > len(shown):
        parts.append(f"... ({len(value)} items)")
    opening, closing = tuple(_BRACKETS[type(value)])
    return opening + ", ".join(parts) + closing


def _get_shallow_size(value: Any) -> int:
    """The object's own size, without what it refers to."""
    for kind in (str, bytes, bytearray, int, list, tuple, dict, set, frozenset):
        if issubclass(type(value), kind):
            return kind.__sizeof__(value)
    # `object.__sizeof__` reads an item count that generators and the like do not keep.
    return int(vars(type)["__basicsize__"].__get__(type(value)))


def _get_type_name(value: object) -> str:
    return _get_class_name(type(value))


def _get_class_name(kind: type) -> str:
    """`int`, `Point` or `pandas.DataFrame`, read without calling a metaclass."""
    name: str = vars(type)["__name__"].__get__(kind)
    module = None
    with contextlib.suppress(AttributeError):
        module = vars(type)["__module__"].__get__(kind)
    if type(module) is str and module not in ("builtins", "__main__"):
        name = f"{module.partition('.')[0]}.{name}"
    return _truncate(name, 200)


def _truncate(text: str, limit: int) -> str:
    """Shortens text, and replaces lone surrogates, which JSON cannot carry."""
    shortened = text if len(text) <= limit else text[:limit] + "..."
    return shortened.encode(errors="replace").decode()
