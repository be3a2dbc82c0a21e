"""Finds the variables whose pickling hangs or crashes, by pickling them in a child process first.

A forked child has none of the kernel's threads, so a reducer that submits work to a native thread
pool blocks indefinitely, and a signal handler cannot interrupt it.
"""

import contextlib
import os
import select
import signal
from collections.abc import Callable

from ..checkpoint import procfs

_POLL_INTERVAL_MS = 10
_MAX_SLEEPING_POLLS = 10


def find_unsafe_variables(names: list[str], pickle_variable: Callable[[str], object]) -> set[str]:
    """Returns the names for which `pickle_variable` crashes or sleeps without progress."""
    unsafe_names = set()
    # If `fork` fails, as it does at the process limit, only the server's deadline applies.
    with contextlib.suppress(OSError):
        while names and (completed_count := _probe_in_child(names, pickle_variable)) < len(names):
            unsafe_names.add(names[completed_count])
            names = names[completed_count + 1 :]
    return unsafe_names


def _probe_in_child(names: list[str], pickle_variable: Callable[[str], object]) -> int:
    """Returns the number of names that a child completed before it hung or crashed."""
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb", buffering=0) as progress:
        try:
            pid = os.fork()
            if pid == 0:
                _run_child(names, pickle_variable, write_fd)
        finally:
            os.close(write_fd)
        poll = select.poll()
        poll.register(progress, select.POLLIN)
        completed_count = sleeping_polls = 0
        while sleeping_polls < _MAX_SLEEPING_POLLS and completed_count < len(names):
            if not poll.poll(_POLL_INTERVAL_MS):
                is_sleeping = procfs.read_status_fields(pid)[procfs.STATE] == b"S"
                sleeping_polls = sleeping_polls + 1 if is_sleeping else 0
            elif progress_bytes := progress.read(len(names)):
                completed_count, sleeping_polls = completed_count + len(progress_bytes), 0
            else:
                break
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    # A SIGKILL from another process means that the jail is out of memory, whatever the variable.
    was_killed = (
        sleeping_polls < _MAX_SLEEPING_POLLS
        and os.waitstatus_to_exitcode(status) == -signal.SIGKILL
    )
    return len(names) if was_killed else completed_count


def _run_child(
    names: list[str], pickle_variable: Callable[[str], object], progress_fd: int
) -> None:
    """Writes one byte to `progress_fd` after each name, and exits the process."""
    try:
        null_fd = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_fd, 1)
        os.dup2(null_fd, 2)
        for name in names:
            with contextlib.suppress(BaseException):
                pickle_variable(name)
            os.write(progress_fd, b".")
    finally:
        os._exit(0)
