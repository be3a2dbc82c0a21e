"""Patches to the standard library. They use public names only; tested with Python 3.11 to 3.15."""

import asyncio
import functools
import os
import signal
import sys
import threading
from typing import Any

from .import_hooks import patch_on_import


def register_patches() -> None:
    _make_system_interruptible()
    if sys.version_info >= (3, 14):
        patch_on_import("multiprocessing", _default_to_fork)


def allow_create_task_outside_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Lets a cell without `await` call `asyncio.create_task`, although `loop` is not running."""

    def create_task(coro: Any, **options: Any) -> "asyncio.Task[Any]":
        try:
            target_loop = asyncio.get_running_loop()
        except RuntimeError:
            if threading.current_thread() is not threading.main_thread():
                raise
            target_loop = loop
        return target_loop.create_task(coro, **options)

    _replace_function(asyncio, "create_task", create_task)


def _make_system_interruptible() -> None:
    """`system(3)` ignores SIGINT while it waits, so the cell would continue after the command."""
    run_command = os.system

    def system(command: "str | bytes | os.PathLike[str] | os.PathLike[bytes]") -> int:
        status = run_command(command)
        if status > 0 and os.waitstatus_to_exitcode(status) == -signal.SIGINT:
            raise KeyboardInterrupt
        return status

    _replace_function(os, "system", system)


def _default_to_fork(multiprocessing: Any) -> None:
    """From 3.14 the default is `forkserver`, whose workers cannot import a cell's functions."""
    set_method = multiprocessing.set_start_method
    set_method("fork", force=True)
    is_default = True

    def set_start_method(method: str | None, force: bool = False) -> None:
        nonlocal is_default
        set_method(method or "fork", force=force or is_default)
        is_default = method is None

    _replace_function(multiprocessing, "set_start_method", set_start_method)


def _replace_function(module: Any, name: str, replacement: Any) -> None:
    functools.update_wrapper(replacement, getattr(module, name), assigned=("__doc__",))
    # pickle finds a function by these two attributes.
    replacement.__module__, replacement.__qualname__ = module.__name__, name
    setattr(module, name, replacement)
