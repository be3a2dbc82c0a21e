"""Renders a simple figure to the same pixels as matplotlib does, without its repeated work.

To crop a figure, matplotlib draws it once without output and then again. In doing so it computes
each axis's ticks about twelve times and each label's layout about six times. That is necessary only
if artists move while they are drawn: under a layout engine, or with an artist not listed here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from ..import_hooks import is_tested_version, patch_on_import
from . import TESTED_VERSIONS

_STATIC_ARTISTS = frozenset(
    {"Axes", "XAxis", "YAxis", "Spine", "Text", "Legend", "Line2D", "Rectangle", "Polygon"}
)

# Maps the id of a result's owner to the cache key and the result. None outside `cache_layout`.
_cache: ContextVar[dict[int, tuple[object, Any]] | None] = ContextVar("layout_cache", default=None)


def register_patches() -> None:
    patch_on_import("matplotlib.axis", _memoize_ticks, TESTED_VERSIONS)
    patch_on_import("matplotlib.text", _memoize_text_layout, TESTED_VERSIONS)


def can_cache_layout(figure: Any) -> bool:
    from matplotlib import rcParams

    if not is_tested_version("matplotlib", TESTED_VERSIONS):
        return False
    if figure.get_layout_engine() or type(figure.canvas).__name__ != "FigureCanvasAgg":
        return False
    is_padded_by_layout = isinstance(rcParams["savefig.pad_inches"], str)
    return bool(figure.axes) and not is_padded_by_layout and _has_static_children(figure)


@contextlib.contextmanager
def cache_layout(figure: Any) -> Iterator[Any]:
    """Yields the bounding box to crop to. Draw `figure` inside the context, without changing it."""
    from matplotlib import rcParams

    token = _cache.set({})
    try:
        yield figure.get_tightbbox().padded(rcParams["savefig.pad_inches"])
    finally:
        _cache.reset(token)


def _has_static_children(parent: Any) -> bool:
    return all(map(_is_static_artist, parent.get_children()))


def _is_static_artist(artist: Any) -> bool:
    cls = type(artist)
    if cls.__name__ not in _STATIC_ARTISTS or not cls.__module__.startswith("matplotlib."):
        return False
    if cls.__name__ == "Axes":
        return artist.get_axes_locator() is None and _has_static_children(artist)
    return not (cls.__name__ == "Text" and artist.get_wrap())


def _memoize_ticks(module: Any) -> None:
    def get_key(axis: Any) -> tuple[object, object]:
        # Axes may share a formatter, which keeps the offset of the last axis that used it.
        return axis.major.formatter, (axis, *axis.get_view_interval(), *axis.axes.bbox.size)

    _memoize_method(module.Axis, "_update_ticks", get_key)


def _memoize_text_layout(module: Any) -> None:
    def get_key(text: Any) -> tuple[object, object]:
        if text.get_wrap():
            return text, object()  # Its line breaks depend on its position, so it never matches.
        return text, (text.get_text(), text.get_rotation(), text.get_ha(), text.get_va())

    _memoize_method(module.Text, "_get_layout", get_key)


def _memoize_method(cls: type, name: str, get_key: Callable[[Any], tuple[object, object]]) -> None:
    """`get_key(artist)` returns the result's owner and its state. Each owner caches one result."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def call_memoized(artist: Any, *args: Any, **kwargs: Any) -> Any:
        cache = _cache.get()
        if cache is None:
            return method(artist, *args, **kwargs)
        key = get_key(artist)
        entry = cache.get(id(key[0]))
        if entry is None or entry[0] != key:
            entry = cache[id(key[0])] = key, method(artist, *args, **kwargs)
        return entry[1]

    setattr(cls, name, call_memoized)
