"""Standard output and error: unbuffered pipes that the server reads.

Output from Python, C code and subprocesses takes the same path, so it arrives in the order in which
it was written, and none is left in a buffer when the kernel crashes. A cell that prints thousands
of lines is switched to line buffering, as in a terminal, which halves its system calls.
"""

import codecs
import io
import os
import select
import sys
from typing import Any

_write_once = io.FileIO.write
_LINE_BUFFERING_THRESHOLD = 2000
# The number of writes in this cell that held only a newline, as `print` makes them.
_newline_count = 0


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        """Writes all of `data`, even after a signal or if a subprocess has set O_NONBLOCK."""
        global _newline_count
        written = _write_once(self, data) or 0
        if type(data) is bytes and written == len(data):
            if data == b"\n":
                _newline_count += 1
                if _newline_count == _LINE_BUFFERING_THRESHOLD:
                    set_line_buffering(True)
            return written
        view = memoryview(data).cast("B")
        while written < len(view):
            select.select((), (self,), ())
            written += _write_once(self, view[written:]) or 0
        return written

    def close(self) -> None:
        """Does nothing: scripts rewrap `sys.stdout.buffer`, and a collected wrapper closes it."""


def _open_text_stream(descriptor: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(
        _Pipe(descriptor, "w", closefd=False),
        encoding="utf-8",
        errors="cellblock.replace",
        write_through=True,
    )


def _replace_surrogates(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "\N{REPLACEMENT CHARACTER}".encode() * (error.end - error.start), error.end


def install() -> None:
    codecs.register_error("cellblock.replace", _replace_surrogates)
    sys.stdout = sys.__stdout__ = _open_text_stream(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _open_text_stream(2)  # type: ignore[misc]
    # Forked workers print concurrently, and one write for each line keeps their lines intact.
    os.register_at_fork(after_in_child=lambda: set_line_buffering(True))


def set_line_buffering(enabled: bool) -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper) and stream.buffer is not None:
            stream.reconfigure(line_buffering=enabled, write_through=not enabled)


def flush() -> None:
    """Flushes `sys.stdout` and `sys.stderr`, and replaces either if a cell has made it unusable."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        try:
            getattr(sys, name).flush()
        except Exception:
            setattr(sys, name, _open_text_stream(descriptor))


def finish_cell() -> None:
    """Flushes the streams and ends the line buffering that a cell's output may have enabled."""
    global _newline_count
    if _newline_count >= _LINE_BUFFERING_THRESHOLD:
        set_line_buffering(False)
    _newline_count = 0
    flush()
