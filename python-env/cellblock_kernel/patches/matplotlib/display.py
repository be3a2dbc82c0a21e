"""Displays each matplotlib figure once, under any backend that has no frontend of its own.

The inline backend closes a figure when it displays it. A file backend such as Agg keeps its stock
behaviour, in which figures stay open, and a figure is displayed again only after a change.
These patches replace public names only, and were tested with matplotlib 3.11.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from IPython.display import display

from ..import_hooks import patch_on_import
from . import layout_cache

_INLINE_MODULE = "matplotlib_inline.backend_inline"
_INLINE_BACKEND = f"module://{_INLINE_MODULE}"
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg")
# Prefixes of the backends that need a window or a browser. The inline backend replaces them.
_WINDOW_BACKENDS = ("macosx", "gtk", "qt", "tk", "wx", "webagg")

# The figures that have been displayed and have not changed since.
_displayed_figures: weakref.WeakSet[Any] = weakref.WeakSet()
# The current figure at this cell's last `pyplot.show()`.
_last_shown_figure: Any = None


def register_patches(shell: Any) -> None:
    shell.events.register("post_execute", _display_pending_figures)
    patch_on_import("IPython.core.pylabtools", _track_displayed_figures)
    patch_on_import("matplotlib", _default_to_inline)
    patch_on_import("matplotlib.pyplot", _patch_show)
    patch_on_import("matplotlib.pyplot", _patch_savefig)
    patch_on_import("matplotlib.pyplot", _patch_switch_backend)


def _get_backend(matplotlib: Any) -> str:
    # Reading `rcParams["backend"]` would resolve an automatic backend.
    return str(dict.__getitem__(matplotlib.rcParams, "backend"))


def _is_empty(figure: Any) -> bool:
    return bool(figure.get_children() == [figure.patch])


def _display_pending_figures() -> None:
    """Runs before pyplot's `post_execute` hook, which would draw each open figure again."""
    global _last_shown_figure
    _last_shown_figure = None
    pyplot, inline = sys.modules.get("matplotlib.pyplot"), sys.modules.get(_INLINE_MODULE)
    if pyplot is None or inline is None:
        return
    if _get_backend(pyplot).lower() in _FILE_BACKENDS:
        inline.flush_figures()
        pyplot.show()
        _last_shown_figure = None
        return
    if inline.InlineBackend.instance().close_figures:
        for figure in list(_displayed_figures):
            pyplot.close(figure)
    inline.flush_figures()
    _displayed_figures.clear()


def _track_displayed_figures(pylabtools: Any) -> None:
    print_figure = pylabtools.print_figure

    @functools.wraps(print_figure)
    def print_and_track_figure(
        fig: Any, fmt: str = "png", bbox_inches: Any = "tight", *args: Any, **kwargs: Any
    ) -> Any:
        is_default = (fmt, bbox_inches) == ("png", "tight") and kwargs.keys() <= {"base64"}
        if is_default and layout_cache.can_cache_layout(fig):
            with layout_cache.cache_layout(fig) as bbox:
                image = print_figure(fig, fmt, bbox, *args, **kwargs)
        else:
            image = print_figure(fig, fmt, bbox_inches, *args, **kwargs)
        _mark_displayed(fig)
        return image

    pylabtools.print_figure = print_and_track_figure


def _mark_displayed(figure: Any) -> None:
    if figure.stale_callback in (None, _mark_changed):
        figure.stale_callback = _mark_changed
        _displayed_figures.add(figure)


def _mark_changed(figure: Any, _is_stale: bool) -> None:
    _displayed_figures.discard(figure)


@contextlib.contextmanager
def _ignore_changes() -> Iterator[None]:
    """Saving a figure changes and restores its properties, which is no reason to display it."""
    displayed = list(_displayed_figures)
    try:
        yield
    finally:
        _displayed_figures.update(displayed)


def _default_to_inline(matplotlib: Any) -> None:
    # The server sets exactly "agg", for subprocesses. Any other value is the user's.
    is_requested = os.environ.get("MPLBACKEND", "agg") != "agg"
    backend = _get_backend(matplotlib) if is_requested else _INLINE_BACKEND
    # Code that resets its style copies from the last two.
    for rc_params in (matplotlib.rcParams, matplotlib.rcParamsDefault, matplotlib.rcParamsOrig):
        rc_params.update(backend=backend, interactive=True)


def _patch_show(pyplot: Any) -> None:
    from matplotlib.backend_bases import FigureManagerBase

    show = pyplot.show

    @functools.wraps(show)
    def show_and_record(*args: Any, **kwargs: Any) -> Any:
        global _last_shown_figure
        if pyplot.get_fignums():
            _last_shown_figure = pyplot.gcf()
        return show(*args, **kwargs)

    def show_figure(figure: Any, warn: bool = True) -> None:
        """Display the figure."""
        display(figure)

    def show_managed_figure(manager: Any) -> None:
        """Display the figure, unless it is empty or was displayed in this state."""
        figure = manager.canvas.figure
        if figure not in _displayed_figures and not _is_empty(figure):
            display(figure)
            _mark_displayed(figure)  # Even if drawing failed, or each cell would report that.

    pyplot.show = show_and_record
    pyplot.Figure.show = show_figure
    FigureManagerBase.show = show_managed_figure


def _patch_savefig(pyplot: Any) -> None:
    savefig = pyplot.savefig

    @functools.wraps(savefig)
    def save_current_or_shown_figure(*args: Any, **kwargs: Any) -> Any:
        # The inline backend's `show` closes the figure, so matplotlib would save a blank one.
        if _last_shown_figure is not None and (not pyplot.get_fignums() or _is_empty(pyplot.gcf())):
            return _last_shown_figure.savefig(*args, **kwargs)
        with _ignore_changes():
            return savefig(*args, **kwargs)

    pyplot.savefig = save_current_or_shown_figure
    pyplot.Figure.savefig = _ignore_changes()(pyplot.Figure.savefig)


def _patch_switch_backend(pyplot: Any) -> None:
    matplotlib = sys.modules["matplotlib"]
    switch_backend = pyplot.switch_backend

    @functools.wraps(switch_backend)
    def switch_to_headless_backend(newbackend: Any) -> None:
        name = str(newbackend).lower()
        if name.startswith(_WINDOW_BACKENDS):
            name = newbackend = _INLINE_BACKEND
        switch_backend(newbackend)
        # The inline backend displays only the figures that were created in interactive mode.
        if name in (*_FILE_BACKENDS, "inline", _INLINE_BACKEND):
            matplotlib.interactive(name not in _FILE_BACKENDS)

    requested = dict.__getitem__(pyplot.rcParams, "backend")
    # Loading the inline backend registers the figure formatters, if this setting names it.
    pyplot.rcParams["backend"] = _INLINE_BACKEND
    switch_backend(_INLINE_BACKEND)
    pyplot.switch_backend = switch_to_headless_backend
    if requested != _INLINE_BACKEND:
        switch_to_headless_backend(requested)
