"""Takes a checkpoint. This runs after every cell, so whatever can wait is left to the thaw."""

import os
import time
from collections.abc import Sequence

from . import children, native, pools, writers
from .thaw import Thaw


def take_checkpoint(
    socket: int, pause: int | None, server_streams: tuple[int, int, int], omitted: Sequence[int]
) -> Thaw | None:
    """Forks a frozen copy of this process, which serves the server's requests on `socket`.

    Returns None in this process. In each process that is thawed from the copy, returns the argument
    for `repair_process`. There, `server_streams` (the control socket, standard output and standard
    error) are connected anew, and the `omitted` descriptors are closed. Raises OSError if there is
    no copy.

    With `pause`, every thread of this process stays stopped until the server closes that socket.
    """
    appendable = writers.flush_writers(ignored={socket, *server_streams, *omitted, 0, 1, 2})
    processes = children.list_children()
    pool_state = pools.capture_pool_state()
    held = pools.list_tracker_descriptors()
    pause, omitted = (-1, omitted) if pause is None else (pause, [*omitted, pause])
    differences, pid, taken_at = None, os.getpid(), time.clock_gettime(time.CLOCK_MONOTONIC)
    try:
        differences = native.take_checkpoint(
            socket, pause, server_streams, omitted, appendable, held
        )
    finally:
        if differences is None and pause >= 0:
            os.close(pause)
    if differences is None:
        return None
    return Thaw(differences, processes, pool_state, pid, taken_at)
