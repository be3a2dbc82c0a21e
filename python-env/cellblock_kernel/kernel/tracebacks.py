"""Renders tracebacks in IPython's layout, without the shell's frames and without parsing source.

IPython parses and highlights each file in the stack. For an exception inside pandas, that takes
longer than the grace period in which an interrupted cell must end.

The `error` message's metadata has `cellblock.traceback`, a list that describes each entry of the
content's `traceback` at the same index, so that the server can summarize it without parsing text.
"""

import collections
import linecache
import os
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

_CONTEXT_LINE_COUNT = 2
_MAX_LINE_CHARACTERS = 500
# In a recursion, the number of times that the same line is shown.
_MAX_FRAME_REPEATS = 3
# Counts causes, contexts and the members of groups together.
_MAX_EXCEPTIONS = 32
_HEADING_WIDTH = 75

_SHELL_PACKAGES = ("IPython", "ipykernel", "cellblock_kernel")
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n"

_HEADING = {"type": "heading"}
_TEXT = {"type": "text"}


class Entry(NamedTuple):
    text: str
    """What a frontend shows, with ANSI colours."""

    description: dict[str, Any]
    """Its `type` is `heading`, `text` or `frame`. `_render_frame` gives a frame's other keys."""


def format_exception_value(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def is_shell_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _SHELL_PACKAGES


def render_traceback(error: BaseException, compiler: Any) -> list[Entry]:
    """Returns an entry for each frame and message. `compiler` maps file names to cells."""
    rule = Entry(_color_red("-" * _HEADING_WIDTH), _HEADING)
    return [rule, *_render_exception_tree(error, compiler, set())]


def _render_exception_tree(error: BaseException, compiler: Any, seen: set[int]) -> Iterator[Entry]:
    def should_render(other: BaseException) -> bool:
        return id(other) not in seen and len(seen) < _MAX_EXCEPTIONS

    seen.add(id(error))
    previous = error.__cause__ if error.__suppress_context__ else error.__context__
    if previous is not None and should_render(previous):
        yield from _render_exception_tree(previous, compiler, seen)
        yield Entry(_CAUSE if error.__suppress_context__ else _CONTEXT, _TEXT)

    name = type(error).__name__
    title = "Traceback (most recent call last)".rjust(_HEADING_WIDTH - len(name))
    yield Entry(_color_red(name) + title, _HEADING)
    yield from _render_frames(error, compiler)
    yield Entry(f"{_color_red(name)}: {format_exception_value(error)}", _TEXT)
    if isinstance(notes := getattr(error, "__notes__", None), list):
        yield from (Entry(note, _TEXT) for note in notes if isinstance(note, str))

    if isinstance(error, BaseExceptionGroup):
        for number, member in enumerate(error.exceptions, 1):
            if should_render(member):
                yield Entry(
                    f"\nException {number} of {len(error.exceptions)} in the group:\n", _TEXT
                )
                yield from _render_exception_tree(member, compiler, seen)


def _render_frames(error: BaseException, compiler: Any) -> Iterator[Entry]:
    stack = [item for item in traceback.walk_tb(error.__traceback__) if _is_visible(item[0])]
    repeat_counts: collections.Counter[tuple[int, int]] = collections.Counter()
    skipped_count = 0
    for depth, (frame, line_number) in enumerate(stack, 1):
        key = (id(frame.f_code), line_number)
        repeat_counts[key] += 1
        is_innermost = depth == len(stack)
        if repeat_counts[key] > _MAX_FRAME_REPEATS and not is_innermost:
            skipped_count += 1
            continue
        if skipped_count:
            yield Entry(f"    [... skipping {skipped_count} similar frames]\n", _TEXT)
            skipped_count = 0
        yield _render_frame(frame, line_number, compiler, is_innermost)


def _is_visible(frame: FrameType) -> bool:
    is_importer = frame.f_code.co_filename.startswith("<frozen importlib")
    return not is_shell_frame(frame) and not is_importer


def _render_frame(
    frame: FrameType, line_number: int | None, compiler: Any, is_innermost: bool
) -> Entry:
    code = frame.f_code
    if cell := compiler.format_code_name(code.co_filename):
        heading = location = f"{' '.join(cell)}, line {line_number}"
    else:
        path = code.co_filename.replace(os.path.expanduser("~/"), "~/", 1)
        heading = f"File {path}:{line_number}"
        location = f"File {path.split('/site-packages/', 1)[-1]}:{line_number}"
    function = None if code.co_name == "<module>" else code.co_qualname
    if function:
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        heading += f", in {function}({', '.join(parameters)})"

    lines = _read_source_lines(code.co_filename, line_number) if line_number else {}
    text = f"\x1b[32m{heading}\x1b[39m\n"
    for number, line in lines.items():
        margin = _color_red(f"> {number}".rjust(7, "-")) if number == line_number else f"{number:7}"
        text += f"{margin} {line}\n"
    source = lines[line_number].strip() if line_number in lines else None
    description = {
        "type": "frame",
        "location": location,
        "function": function,
        "source": source,
        "is_library": source is None or "/lib/python" in code.co_filename,
        "is_innermost": is_innermost,
    }
    return Entry(text, description)


def _read_source_lines(filename: str, line_number: int) -> dict[int, str]:
    """Returns the lines around `line_number`, by number, each truncated."""
    start = max(line_number - _CONTEXT_LINE_COUNT, 1)
    # A module in the workspace may have been rewritten since it was cached.
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)[start - 1 : line_number + _CONTEXT_LINE_COUNT]
    return {
        number: line[:_MAX_LINE_CHARACTERS].rstrip()
        + ("..." if len(line) > _MAX_LINE_CHARACTERS + 1 else "")
        for number, line in enumerate(lines, start)
    }


def _color_red(text: str) -> str:
    return f"\x1b[31m{text}\x1b[39m"
