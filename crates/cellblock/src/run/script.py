"""Runs a script as `python SCRIPT ARGUMENTS` does. The caller appends a `run_script` call."""

import atexit
import gc
import os
import sys
import threading
import types
from typing import NoReturn

from cellblock_kernel import interrupts
from IPython.core.getipython import get_ipython


def run_script(argv: list[str]) -> NoReturn:
    shell = get_ipython()
    atexit.unregister(shell.atexit_operations)
    path = os.path.abspath(argv[0])
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = path
    sys.argv[:] = argv
    sys.path.insert(0, os.path.dirname(path))
    sys.excepthook = sys.__excepthook__
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(script))
        status = 0
    except BaseException as error:
        status = report_exception(error)

    # Mirror interpreter finalization. Clearing the globals closes the files that are still open.
    threading._shutdown()  # type: ignore[attr-defined]
    shell.events.trigger("post_execute")
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None
    for name in reversed(list(vars(script))):
        delattr(script, name)
    gc.collect()
    raise SystemExit(status)


def trim_signal_handler_frames(interrupt: KeyboardInterrupt) -> None:
    """Remove the kernel's SIGINT handler from the traceback, to match CPython's default."""
    entry = interrupt.__traceback__
    while entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_code.co_filename == interrupts.__file__:
            entry.tb_next = None
        entry = entry.tb_next


def report_exception(error: BaseException) -> int:
    """Print what CPython prints when `error` ends a script, and return the exit code."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    if isinstance(error, KeyboardInterrupt):
        trim_signal_handler_frames(error)
    script_frames = error.__traceback__.tb_next if error.__traceback__ else None
    sys.excepthook(type(error), error.with_traceback(script_frames), script_frames)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
