"""The kernel's asyncio loop. It runs between cells and during cells that use `await`.

Thus `asyncio.run` works as in a script, and a background task runs as in a notebook.
"""

import asyncio
import selectors
from collections.abc import Coroutine, Iterable
from typing import Any


class KernelLoop(asyncio.SelectorEventLoop):
    _ssock: Any
    _csock: Any
    _ready: Any
    _scheduled: Any
    _selector: Any

    def __init__(self) -> None:
        # Unlike epoll, poll keeps no state in Linux, so a checkpoint needs to restore none.
        super().__init__(selectors.PollSelector())

    def get_descriptors(self) -> tuple[int, int]:
        return self._ssock.fileno(), self._csock.fileno()

    def close(self) -> None:
        """Does nothing: scripts close the current loop, and the next cell needs it."""

    def is_idle(self) -> bool:
        """Whether no callback is scheduled and only the self-pipe is registered."""
        return not (self._ready or self._scheduled) and len(self._selector.get_map()) == 1

    def run_until_readable(self, descriptors: Iterable[int]) -> None:
        for descriptor in descriptors:
            self.add_reader(descriptor, self.stop)
        try:
            self.run_forever()
        except (SystemExit, KeyboardInterrupt):
            pass  # A background task raised it, and stores it as its exception.
        finally:
            for descriptor in descriptors:
                self.remove_reader(descriptor)

    def run_cell(self, cell: Coroutine[Any, Any, Any]) -> Any:
        task = self.create_task(cell)
        while True:
            try:
                return self.run_until_complete(task)
            except KeyboardInterrupt:
                if not task.cancel():
                    raise
