"""Tells whether Python code has run in the kernel since its checkpoint was taken.

If it has, a rollback to that checkpoint would run it again and repeat its side effects.
"""

import sys
import threading
import time
from _thread import get_ident, get_native_id  # Bound now, because gevent replaces them.


class BackgroundActivity:
    """Create it when the checkpoint is taken."""

    def __init__(self, has_tasks: bool) -> None:
        self._has_run = has_tasks
        self._positions = _get_thread_positions()
        self._cpu_times: dict[int, int] | None = None

    def is_possible(self) -> bool:
        """Whether anything can run without a request from the server."""
        return self._has_run or bool(self._positions)

    def record_request(self) -> None:
        self._has_run = True

    def record_cpu_times(self) -> None:
        """Call it once the threads have gone back to the waits that the checkpoint interrupted."""
        self._cpu_times = _get_cpu_times()

    def has_occurred(self) -> bool:
        return (
            self._has_run
            or self._positions != _get_thread_positions()
            or self._cpu_times not in (None, _get_cpu_times())
        )


def _get_thread_positions() -> dict[int, tuple[int, int]]:
    """The code and the instruction that each other Python thread is at."""
    frames = sys._current_frames()
    del frames[get_ident()]
    return {ident: (id(frame.f_code), frame.f_lasti) for ident, frame in frames.items()}


def _get_cpu_times() -> dict[int, int]:
    times = {}
    for thread in threading.enumerate():
        if thread.native_id not in (None, get_native_id()):
            # The id of a thread's CPU clock, as in Linux's `make_thread_cpuclock`.
            clock_id = ~thread.native_id << 3 | 6
            try:
                times[clock_id] = time.clock_gettime_ns(clock_id)
            except OSError:  # It has exited, or a thaw gave it another id.
                times[clock_id] = time.monotonic_ns()
    return times
