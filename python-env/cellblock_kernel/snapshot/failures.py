"""Formats the exceptions and suppresses the warnings that pickling and unpickling raise."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

_MAX_MESSAGE_LENGTH = 300


def describe_error(error: BaseException) -> str:
    """Returns a message for a `Loss`. Re-raises `error` if it is a `KeyboardInterrupt`."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    try:
        text = str(error)[:_MAX_MESSAGE_LENGTH]
    except Exception:
        text = ""
    return text if type(error) is pickle.PicklingError else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Unlike `catch_warnings`, keeps the filters that imports add inside the context."""
    filters: Any = warnings.filters
    ignore = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignore)
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ignore]
