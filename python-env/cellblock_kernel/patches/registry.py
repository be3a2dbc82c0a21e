"""Registers the patches that apply in a kernel."""

from collections.abc import Callable
from typing import Any

from . import joblib, pandas, pillow, plotly, standard_library, tqdm
from .matplotlib import display, fonts, layout_cache, rc_file


def register_patches(shell: Any, get_worker_environment: Callable[[int], dict[str, str]]) -> None:
    """`get_worker_environment(n_jobs)` gives the thread-count variables for a joblib worker."""
    fonts.register_patches()
    pillow.register_font_patches()
    standard_library.register_patches()
    display.register_patches(shell)
    layout_cache.register_patches()
    rc_file.register_patches(shell)
    joblib.register_patches(get_worker_environment)
    pandas.register_patches()
    pillow.register_display_patches()
    plotly.register_patches()
    tqdm.register_patches()
