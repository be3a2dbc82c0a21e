"""Makes `tqdm.auto` draw text. It uses public names only, and was tested with 4.

A widget is updated only in a frontend, so a result would always show its progress bar at 0%.
"""

from typing import Any

from .import_hooks import patch_on_import


def register_patches() -> None:
    patch_on_import("tqdm.autonotebook", _use_text_progress_bar)


def _use_text_progress_bar(autonotebook: Any) -> None:
    from tqdm import std

    autonotebook.tqdm, autonotebook.trange = std.tqdm, std.trange
