"""Makes matplotlib draw Chinese, Japanese and Korean text, whichever font the code selects.

rcParams cannot do this, because styles, themes and `rcdefaults()` overwrite them. Instead, every
list of fallback fonts ends in Noto Sans CJK. On a tested version, its weight and region follow the
text's properties. On any other, the public `get_font` appends the regular face.

Every Python process in a session imports this module, so it defers its imports.
"""

from __future__ import annotations

import os
import sys

from .. import cjk_fonts
from ..import_hooks import is_tested_version, patch_on_import
from . import TESTED_VERSIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_GENERIC_FAMILY_KEYS = [
    f"font.{family}" for family in ("serif", "sans-serif", "cursive", "fantasy", "monospace")
]
_MAX_CACHED_SEARCHES = 1024
_MIN_BOLD_WEIGHT = 600


def register_patches() -> None:
    patch_on_import("matplotlib", _use_prebuilt_font_list)
    patch_on_import("matplotlib.font_manager", _add_cjk_fallback)
    patch_on_import("matplotlib.font_manager", _substitute_missing_files)
    patch_on_import("matplotlib._mathtext", _add_cjk_fallback_to_mathtext, TESTED_VERSIONS)


def close_font_files() -> None:
    """Clears matplotlib's caches of open fonts, whose file offsets forked kernels would share."""
    from matplotlib import font_manager, mathtext

    for namespace in (vars(mathtext.MathTextParser), vars(font_manager)):
        for member in namespace.values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


def get_config_directory() -> str:
    """Replaces `matplotlib.get_configdir`, which fails on the template's read-only root."""
    directory = os.environ.get("MPLCONFIGDIR", "/tmp/.matplotlib")
    if os.access(os.path.dirname(directory), os.W_OK):
        os.makedirs(directory, exist_ok=True)
    return directory


def _use_prebuilt_font_list(matplotlib: Any) -> None:
    site_packages = os.path.dirname(os.path.dirname(matplotlib.__file__))
    prebuilt = os.path.join(site_packages, "cellblock-font-list")

    def get_cachedir() -> str:
        # The font list is read while `matplotlib.font_manager` is being imported.
        module = sys.modules.get("matplotlib.font_manager")
        is_importing = module is not None and not hasattr(module, "fontManager")
        return prebuilt if is_importing and os.path.isdir(prebuilt) else get_config_directory()

    matplotlib.get_cachedir = get_cachedir
    matplotlib.get_configdir = get_config_directory


def _make_font_path(path: str, face_index: int) -> Any:
    # Before 3.11, matplotlib can use only the first face of a file.
    font_path_class = getattr(sys.modules["matplotlib.font_manager"], "FontPath", None)
    return font_path_class(path, face_index) if font_path_class else path


def _select_cjk_font(properties: Any) -> Any:
    from matplotlib import font_manager, rcParams

    families = [*properties.get_family(), *rcParams["font.sans-serif"][:1]]
    indices = (index for index in map(cjk_fonts.get_face_index, families) if index is not None)
    weight = properties.get_weight()
    is_bold = font_manager.weight_dict.get(weight, weight) >= _MIN_BOLD_WEIGHT
    path = cjk_fonts.BOLD_PATH if is_bold else cjk_fonts.REGULAR_PATH
    return _make_font_path(path, next(indices, cjk_fonts.DEFAULT_FACE_INDEX))


def _is_about_substituted_font(record: Any) -> bool:
    from matplotlib import rcParams

    if "font weight" in record.msg:
        # A bold CJK label with `$...$` loads mathtext's fonts, which have only one weight.
        family = str(record.args[1])
        is_math_font = family.startswith(("cm", "STIX")) or family.endswith(" Display")
        return is_math_font or cjk_fonts.get_face_index(family) is not None
    # The first argument is the requested family or a list of them, which may be generic.
    requested = record.args[0] if isinstance(record.args[0], list) else record.args[:1]
    return any(
        cjk_fonts.is_well_known(name)
        for family in requested
        for name in (
            rcParams[f"font.{family}"] if f"font.{family}" in _GENERIC_FAMILY_KEYS else [family]
        )
    )


class _WarningFilter:
    """A logging filter that drops the font search's warnings about well-known families."""

    def __init__(self) -> None:
        self.passed_count = 0

    def filter(self, record: Any) -> bool:
        if record.levelname != "WARNING" or not str(record.msg).startswith("findfont:"):
            return True
        if _is_about_substituted_font(record):
            return False
        self.passed_count += 1
        return True


def _add_cjk_fallback(font_manager: Any) -> None:
    import logging

    for path in (cjk_fonts.REGULAR_PATH, cjk_fonts.BOLD_PATH):
        font_manager.fontManager.addfont(path)
    warning_filter = _WarningFilter()
    logging.getLogger(font_manager.__name__).addFilter(warning_filter)
    if is_tested_version("matplotlib", TESTED_VERSIONS):
        _patch_font_search(font_manager, warning_filter)
    else:
        _patch_get_font(font_manager)


def _patch_font_search(font_manager: Any, warning_filter: _WarningFilter) -> None:
    find_fonts = font_manager.FontManager._find_fonts_by_props
    rc_params = font_manager.mpl.rcParams
    # A small chart runs about 200 searches for the same few fonts.
    cache: dict[object, list[Any]] = {}

    def find_fonts_with_fallback(manager: Any, prop: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return find_fonts(manager, prop, *args, **kwargs)
        prop = font_manager.FontProperties._from_any(prop)
        families = [tuple(dict.__getitem__(rc_params, key)) for key in _GENERIC_FAMILY_KEYS]
        key = (manager, len(manager.ttflist), hash(prop), *families)
        if (paths := cache.get(key)) is None:
            if len(cache) >= _MAX_CACHED_SEARCHES:
                cache.clear()
            warning_count = warning_filter.passed_count
            paths = list(dict.fromkeys([*find_fonts(manager, prop), _select_cjk_font(prop)]))
            # A search that warned must warn again in the next chart.
            if warning_filter.passed_count == warning_count:
                cache[key] = paths
        return paths.copy()

    font_manager.FontManager._find_fonts_by_props = find_fonts_with_fallback


def _patch_get_font(font_manager: Any) -> None:
    import functools

    get_font = font_manager.get_font
    fallback = _make_font_path(cjk_fonts.REGULAR_PATH, cjk_fonts.DEFAULT_FACE_INDEX)

    @functools.wraps(get_font)
    def get_font_with_fallback(font_filepaths: Any, *args: Any, **kwargs: Any) -> Any:
        # The renderers pass a list; a single path asks for exactly that font.
        if isinstance(font_filepaths, list) and fallback not in font_filepaths:
            font_filepaths = [*font_filepaths, fallback]
        return get_font(font_filepaths, *args, **kwargs)

    font_manager.get_font = get_font_with_fallback


def _substitute_missing_files(font_manager: Any) -> None:
    import copyreg

    if font_path_class := getattr(font_manager, "FontPath", None):
        # Otherwise a figure that holds a substitute could not be copied or pickled.
        copyreg.pickle(
            font_path_class, lambda font: (font_path_class, (font.path, font.face_index))
        )
    set_file = font_manager.FontProperties.set_file

    def set_file_or_substitute(properties: Any, file: Any) -> None:
        substitute = cjk_fonts.find_substitute(file)
        set_file(properties, _make_font_path(*substitute) if substitute else file)

    font_manager.FontProperties.set_file = set_file_or_substitute


def _add_cjk_fallback_to_mathtext(mathtext: Any) -> None:
    """A label that contains `$...$` is drawn entirely by mathtext, which has its own search."""
    from matplotlib.font_manager import get_font

    get_glyph = mathtext.UnicodeFonts._get_glyph

    def get_glyph_with_fallback(
        fonts: Any, fontname: str, font_class: str, sym: str, *args: Any, **kwargs: Any
    ) -> Any:
        if len(sym) == 1 and cjk_fonts.is_cjk(sym):
            requested = fonts._get_font(fontname)
            if requested is None or not requested.get_char_index(ord(sym)):
                fallback = get_font(_select_cjk_font(fonts.default_font_prop))
                if fallback.get_char_index(ord(sym)):
                    return fallback, ord(sym), False
        return get_glyph(fonts, fontname, font_class, sym, *args, **kwargs)

    mathtext.UnicodeFonts._get_glyph = get_glyph_with_fallback
