"""Makes IPython split a cell into lines where Python does.

IPython uses `str.splitlines`, which also splits at U+2028, U+0085 and other characters that do
not end a line of Python. It then warns, transforms the text after them, and reports the wrong line.
"""

import io
import linecache

from IPython.core.compilerop import CachingCompiler
from IPython.core.inputtransformer2 import TransformerManager, leading_indent


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def cache_source(name: str, text: str) -> None:
    """Stores a cell's source for tracebacks and `inspect`."""
    linecache.cache[name] = (len(text), None, split_lines(text), name)


class Compiler(CachingCompiler):
    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        name: str = super().cache(transformed_code, number, raw_code)
        cache_source(name, transformed_code)
        return name


def fix_line_splitting(transformer: TransformerManager) -> None:
    # `leading_indent` splits the cell again, so this step must follow it.
    steps = transformer.cleanup_transforms
    steps.insert(steps.index(leading_indent) + 1, lambda lines: split_lines("".join(lines)))
