"""Lets an image hold event loops in a jail that hides the state of epoll instances."""

import os
import selectors

from . import procfs


def avoid_epoll_if_opaque() -> None:
    """gVisor's `fdinfo` describes neither an eventfd nor an epoll instance. `poll` has no state."""
    descriptor = os.eventfd(0)
    has_details = b"eventfd-count" in procfs.read_file(f"/proc/self/fdinfo/{descriptor}")
    os.close(descriptor)
    if not has_details:
        vars(selectors)["DefaultSelector"] = selectors.PollSelector
