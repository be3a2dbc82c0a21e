"""Makes pandas print every column of a wide frame. It sets public options; tested with 3.1."""

from typing import Any

from .import_hooks import patch_on_import

_MAX_DISPLAYED_COLUMNS = 200


def register_patches() -> None:
    patch_on_import("pandas", _set_display_options)


def _set_display_options(pandas: Any) -> None:
    pandas.set_option("display.max_columns", _MAX_DISPLAYED_COLUMNS)
    pandas.set_option("display.max_info_columns", _MAX_DISPLAYED_COLUMNS)
    pandas.set_option("display.expand_frame_repr", False)
