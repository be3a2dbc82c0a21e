"""Raises KeyboardInterrupt for SIGINT in a cell's code, and defers it in the kernel's own."""

import signal
import threading
from types import FrameType

_MAIN_THREAD = threading.main_thread()


class Interrupts:
    def __init__(self) -> None:
        self._is_allowed = False
        self._is_pending = False

    def install_handler(self) -> None:
        """Discards an interrupt meant for an earlier cell, and replaces any cell's handler."""
        self._is_pending = False
        signal.signal(signal.SIGINT, self._handle_signal)

    def allow(self) -> None:
        self._is_allowed = True
        if self._is_pending:
            self._handle_signal(signal.SIGINT, None)

    def defer(self) -> bool:
        """Defers interrupts. If this returns True, the caller must call `allow` afterwards."""
        if threading.current_thread() is not _MAIN_THREAD:
            return False
        was_allowed, self._is_allowed = self._is_allowed, False
        return was_allowed

    def _handle_signal(self, _number: int, _frame: FrameType | None) -> None:
        self._is_pending = not self._is_allowed
        if self._is_allowed:
            raise KeyboardInterrupt


interrupts = Interrupts()
