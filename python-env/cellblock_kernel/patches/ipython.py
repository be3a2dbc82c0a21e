"""Patches to IPython. Most skip a step wherever it is certain to have no effect."""

import re
import types
from typing import Any

from IPython.core import formatters
from IPython.core.inputtransformer2 import TransformerManager

from .import_hooks import is_tested_version

_TESTED_VERSIONS = ("9.19",)
ARE_FAST_PATHS_ENABLED = is_tested_version("IPython", _TESTED_VERSIONS)

# Every magic, shell command and help request matches this, and most Python code does not.
_POSSIBLE_IPYTHON_SYNTAX = re.compile(r"^\s*[!%,;/]|=\s*[!%]|\?")

# These types cannot be given a `_repr_html_`, and `object` is their only base class.
_TEXT_ONLY_TYPES = frozenset({int, float, str, bytes, list, tuple, dict, set})


def make_open_picklable(namespace: dict[str, Any]) -> None:
    """Gives IPython's wrapper of `open` its real name, so that it is pickled by reference.

    Under the name `io.open`, dill copies it with its module's globals, and so the whole shell.
    """
    if isinstance(wrapper := namespace.get("open"), types.FunctionType):
        wrapper.__module__ = wrapper.__globals__["__name__"]
        wrapper.__name__ = wrapper.__qualname__ = wrapper.__code__.co_name


def skip_tokenizing_plain_python(transformer: TransformerManager) -> None:
    """IPython's tokenizer takes longer than compiling the cell."""
    if not ARE_FAST_PATHS_ENABLED:
        return
    transform, default_steps = transformer.do_token_transforms, list(transformer.token_transformers)

    def transform_if_needed(lines: list[str]) -> Any:
        is_extended = transformer.token_transformers != default_steps
        if is_extended or any(map(_POSSIBLE_IPYTHON_SYNTAX.search, lines)):
            return transform(lines)
        return lines

    transformer.do_token_transforms = transform_if_needed


class DisplayFormatter(formatters.DisplayFormatter):
    """Calls only the `text/plain` formatter for a value that can have no other representation."""

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self._default_formatters = dict(self.formatters)
        self._rich_formatters = [
            *(each for mime_type, each in self.formatters.items() if mime_type != "text/plain"),
            self.ipython_display_formatter,
            self.mimebundle_formatter,
        ]

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        if include or exclude or not (ARE_FAST_PATHS_ENABLED and self._is_text_only(type(obj))):
            return super().format(obj, include, exclude)
        text = self._default_formatters["text/plain"](obj)
        return {} if text is None else {"text/plain": text}, {}

    def _is_text_only(self, cls: type) -> bool:
        if cls not in _TEXT_ONLY_TYPES or self.formatters != self._default_formatters:
            return False
        # A library may register a printer for any type, as sympy does for these.
        for formatter in self._rich_formatters:
            traits = formatter._trait_values
            type_printers = traits.get("type_printers", ())
            if cls in type_printers or object in type_printers:
                return False
            if traits.get("singleton_printers") or traits.get("deferred_printers"):
                return False
        return True
