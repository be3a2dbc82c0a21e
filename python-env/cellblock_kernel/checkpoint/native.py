"""Calls the shared library that the crate `cellblock-checkpoint` builds."""

import array
import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn


class Difference(NamedTuple):
    """Something that a thaw could not bring back as it was."""

    kind: str
    """A name from the crate's `report.rs`."""
    descriptor: int
    path: str


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("socket", ctypes.c_int),
        ("pause", ctypes.c_int),
        ("server_streams", ctypes.c_int * 3),
        ("descriptors", ctypes.c_void_p),
        ("list_lengths", ctypes.c_size_t * 3),
    )


class _Output(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_int),
        ("text", ctypes.c_void_p),
        ("text_length", ctypes.c_size_t),
    )


# PyDLL keeps the GIL during a call, so no other thread is running Python code when it is stopped.
_library = ctypes.PyDLL(str(Path(__file__).with_name("libcellblock_checkpoint.so")))
_take_checkpoint, _load_image = _library.take_checkpoint, _library.load_image
_take_checkpoint.restype = _Output


def take_checkpoint(
    socket: int,
    pause: int,
    server_streams: tuple[int, int, int],
    omitted: Sequence[int],
    appendable: Sequence[int],
    held: Sequence[int],
) -> list[Difference] | None:
    """Returns None in this process, and a list in each process that is thawed from the checkpoint.

    The parameters are descriptors, as `Arguments` in the crate describes. The call closes `socket`.
    """
    # The last item keeps the array's address from being null.
    descriptors = array.array("i", (*omitted, *appendable, *held, -1))
    lengths = (len(omitted), len(appendable), len(held))
    arguments = _Arguments(socket, pause, server_streams, descriptors.buffer_info()[0], lengths)
    output = _take_checkpoint(ctypes.byref(arguments))
    if output.status == 0:
        return None
    text = os.fsdecode(ctypes.string_at(output.text, output.text_length))
    if output.status < 0:
        raise OSError(-output.status, f"cannot {text}: {os.strerror(-output.status)}")
    fields = text.split("\0")[:-1]
    return list(map(Difference, fields[::3], map(int, fields[1::3]), fields[2::3]))


def load_image(socket: int) -> NoReturn:
    """Replaces this process with the image that the server sends on `socket`."""
    _load_image(socket)
    raise AssertionError("load_image does not return")


if __name__ == "__main__":
    # A loader that the server starts without a template. Its input begins with the `load` request.
    os.read(0, 4096)
    load_image(0)
