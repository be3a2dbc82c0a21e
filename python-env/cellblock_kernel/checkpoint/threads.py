"""The Python threads that cells have started."""

import ctypes
import os
import sys
import threading
from _thread import get_ident  # Bound now, because gevent replaces it.

from ..losses import Loss
from .holders import Holders

# Threads that the user did not start, or that a pool starts again by itself.
_IGNORED_TYPES = ("TMonitor", "HistorySavingThread")
_POOL_NAMES = ("ThreadPoolExecutor-", "ExecutorManagerThread", "QueueFeederThread", "asyncio_")
_ENDED_REASON = "it was ended, because the kernel kept failing between cells"


def list_threads() -> list[Loss]:
    """The threads that a pickle of the session leaves out."""
    return [
        Loss(f"thread {thread.name}", "it was running, and a pickle cannot hold a thread")
        for thread in _list_other_threads()
        if not thread.name.startswith(_POOL_NAMES)
    ]


def end_threads() -> list[Loss]:
    """Raises SystemExit in each thread. Idle executor workers are spared."""
    frames, losses = sys._current_frames(), []
    for thread in _list_other_threads():
        if thread.ident in frames and frames[thread.ident].f_code.co_name != "_worker":
            ident, exception = ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exception)
            losses.append(Loss(f"thread {thread.name}", _ENDED_REASON))
    return losses


def adapt_to_new_pid(old_pid: int, holders: Holders) -> list[Loss]:
    """For a jail that cannot give a thawed kernel its PID back."""
    if sys.version_info < (3, 12):
        # There a thread's running loop is stored with the PID, and is ignored if that differs.
        for loop in holders.find_instances("asyncio", "BaseEventLoop"):
            if loop._thread_id not in (None, get_ident()):
                asyncio = sys.modules["asyncio"]
                loop._ready.appendleft(asyncio.Handle(asyncio._set_running_loop, (loop,), loop))
    if not list_threads():
        return []
    reason = f"it was {old_pid} and is now {os.getpid()}, which a thread may mistake for a fork"
    return [Loss("os.getpid()", reason, "changed")]


def _list_other_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and type(thread).__name__ not in _IGNORED_TYPES
    ]
