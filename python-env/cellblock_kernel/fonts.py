"""The virtualenv's startup hook calls `adapt` in every Python process of a session."""

from .patches import pillow
from .patches.matplotlib import fonts as matplotlib_fonts

# Format-1 snapshots refer to `matplotlib.get_configdir` by this name.
_writable_folder = matplotlib_fonts.get_config_directory


def adapt() -> None:
    """Makes matplotlib and Pillow draw Chinese, Japanese and Korean text."""
    matplotlib_fonts.register_patches()
    pillow.register_font_patches()
