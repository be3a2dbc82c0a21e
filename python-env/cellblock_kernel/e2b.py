"""The adapter for E2B's SDK: lists and dicts as JSON, frames as data, and figures as charts.

The first cell from E2B's API imports this module, and it has an effect only during such cells.
"""

import contextlib
import datetime
import enum
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .patches.import_hooks import patch_on_import

_DATA_MIME_TYPE = "application/vnd.cellblock.e2b.data+json"
_CHART_MIME_TYPE = "application/vnd.cellblock.e2b.chart+json"
_FULL_ERROR_MIME_TYPE = "application/vnd.cellblock.e2b.error"

# A larger value is displayed without its extra format.
_MAX_ITEMS = 1_000_000
_MAX_CHARACTERS = 8 * 2**20
# The server truncates an exception's text at 16 KiB, which this many characters cannot exceed.
_MAX_UNTRUNCATED_ERROR_CHARACTERS = 4096
_MAX_SAVED_FIGURES = 20


class _CellFormatter:
    def __init__(self, stock_format: Callable[..., Any]) -> None:
        self._stock_format = stock_format
        self.has_shown_figure = False
        # The images that `savefig` wrote.
        self.saved_figures: list[Any] = []

    def format(self, value: Any, include: Any = None, exclude: Any = None) -> Any:
        extra_formats = {}
        # This comes first, because reading a figure's ticks marks a displayed figure as changed.
        # A failure to build an extra format must not affect the value's other formats.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if include is None:
                extra_formats = self._build_extra_formats(value)
        formats, metadata = self._stock_format(value, include=include, exclude=exclude)
        return formats and extra_formats | formats, metadata

    def _build_extra_formats(self, value: Any) -> dict[str, Any]:
        if isinstance(value, list | dict) and len(value) <= _MAX_ITEMS:
            return _build_json_format("application/json", value, _convert_value)
        if _is_instance(value, "pandas", "DataFrame") and value.size <= _MAX_ITEMS:
            columns = {str(name): column.tolist() for name, column in value.items()}
            return _build_json_format(_DATA_MIME_TYPE, columns, _convert_frame_value)
        if _is_instance(value, "matplotlib.figure", "Figure"):
            self.has_shown_figure = True
            from e2b_charts import chart_figure_to_dict

            return _build_json_format(_CHART_MIME_TYPE, chart_figure_to_dict(value), _convert_value)
        return {}


_current_cell: _CellFormatter | None = None


@contextlib.contextmanager
def enter_cell(shell: Any) -> Iterator[None]:
    global _current_cell
    patch_on_import("PIL.Image", _display_saved_images)
    cell = _current_cell = _CellFormatter(shell.display_formatter.format)
    shell.display_formatter.format = cell.format
    try:
        yield
    finally:
        _current_cell = None
        del shell.display_formatter.format
    if cell.saved_figures and not cell.has_shown_figure:
        _display(*cell.saved_figures)
    _send_long_error(shell)


def _display(*values: Any, **options: Any) -> None:
    from IPython.display import display

    display(*values, **options)


def _send_long_error(shell: Any) -> None:
    """Agent frameworks pass their final answer, which may be an image, as an exception's text."""
    error = getattr(shell.last_execution_result, "error_in_exec", None)
    with contextlib.suppress(Exception):
        if _MAX_UNTRUNCATED_ERROR_CHARACTERS < len(text := str(error)) <= _MAX_CHARACTERS:
            _display({_FULL_ERROR_MIME_TYPE: text}, raw=True)


def _display_saved_images(module: Any) -> None:
    save = module.Image.save

    @functools.wraps(save)
    def save_and_display(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        save(image, fp, *args, **kwargs)
        if _current_cell is None or not isinstance(fp, str):
            return
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("matplotlib."):
            _display(image)
        elif len(_current_cell.saved_figures) < _MAX_SAVED_FIGURES:
            # Deferred, since the figure itself, with its chart data, is usually displayed too.
            _current_cell.saved_figures.append(image.copy())

    module.Image.save = save_and_display


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _build_json_format(mime_type: str, value: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    text = json.dumps(value, default=convert)
    if len(text) > _MAX_CHARACTERS:
        return {}
    return {mime_type: json.loads(text, parse_constant=lambda _: None)}


def _convert_value(value: Any) -> Any:
    if _is_instance(value, "numpy", "generic") or (
        _is_instance(value, "numpy", "ndarray") and value.size <= _MAX_ITEMS
    ):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, enum.Enum):
        return value.value
    raise TypeError(f"{type(value)} is not JSON serializable")


def _convert_frame_value(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    try:
        return _convert_value(value)
    except TypeError:
        return str(value)
