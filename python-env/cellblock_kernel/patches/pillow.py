"""Patches to Pillow. They use public names only, and were tested with 13.1.

Every Python process in a session imports this module, so it defers its imports.
"""

from __future__ import annotations

from . import cjk_fonts
from .import_hooks import patch_on_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def register_font_patches() -> None:
    patch_on_import("PIL.ImageFont", _add_cjk_fallback)


def register_display_patches() -> None:
    patch_on_import("PIL.Image", _display_in_one_format)


def _display_in_one_format(module: Any) -> None:
    from IPython.display import display

    def show(image: Any, title: str | None = None) -> None:
        """Display the image."""
        display(image)

    module.Image.show = show
    if encode_jpeg := getattr(module.Image, "_repr_jpeg_", None):
        # PNG cannot represent these modes.
        module.Image._repr_jpeg_ = lambda image: (
            encode_jpeg(image) if image.mode in ("CMYK", "YCbCr") else None
        )


def _add_cjk_fallback(image_font: Any) -> None:
    """Pillow draws a string in one font, so one with a missing CJK glyph is drawn in Noto Sans."""
    import functools

    truetype = image_font.truetype
    font_class = image_font.FreeTypeFont
    get_mask = font_class.getmask2

    @functools.wraps(truetype)
    def load_font_or_substitute(font: Any, size: float = 10, *args: Any, **kwargs: Any) -> Any:
        try:
            return truetype(font, size, *args, **kwargs)
        except OSError:
            if substitute := cjk_fonts.find_substitute(font):
                return truetype(substitute[0], size, substitute[1])
            raise

    @functools.lru_cache(16)
    def load_cjk_font(size: float) -> Any:
        return truetype(cjk_fonts.REGULAR_PATH, size, cjk_fonts.DEFAULT_FACE_INDEX)

    def select_font(font: Any, text: object) -> Any:
        if not isinstance(text, str) or font.path in (cjk_fonts.REGULAR_PATH, cjk_fonts.BOLD_PATH):
            return font
        # Pillow does not expose a font's character map, but every missing glyph has U+FFFF's mask.
        characters = set(filter(cjk_fonts.is_cjk, text))
        masks = (bytes(get_mask(font, character, "L")[0]) for character in characters)
        is_missing = any(mask == bytes(get_mask(font, "\uffff", "L")[0]) for mask in masks)
        return load_cjk_font(font.size) if is_missing else font

    def wrap_with_fallback(method: Any) -> Any:
        @functools.wraps(method)
        def call_with_fallback(font: Any, text: Any, *args: Any, **kwargs: Any) -> Any:
            return method(select_font(font, text), text, *args, **kwargs)

        return call_with_fallback

    image_font.truetype = load_font_or_substitute
    for name in ("getbbox", "getlength", "getmask2"):
        setattr(font_class, name, wrap_with_fallback(getattr(font_class, name)))
