"""Delivers widgets' comm messages to a cell that awaits them.

The server queues shell messages until the running cell ends. Meanwhile it sends a copy of each comm
message, an offer, on the stdin channel, with the cell's request as its parent. When the kernel
acknowledges an offer with `offer_taken`, the server removes the original from its queue.
"""

from collections import deque
from collections.abc import Coroutine
from typing import Any

# An offer can arrive before its cell's request, which uses another socket.
_pending_offers: deque[dict[str, Any]] = deque()


def receive_stdin_message(kernel: Any) -> dict[str, Any] | None:
    """Reads one message from the stdin channel. Queues an offer, and returns any other."""
    message: dict[str, Any] = kernel.session.receive(kernel.stdin_socket)
    if message["msg_type"] not in ("comm_open", "comm_msg", "comm_close"):
        return message
    _pending_offers.append(message)
    return None


def discard_offers() -> None:
    """The server resends each unacknowledged message on the shell channel."""
    _pending_offers.clear()


class AwaitingCellRunner:
    """The shell's `loop_runner`, which IPython calls for a cell that uses `await`."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __call__(self, cell: Coroutine[Any, Any, Any]) -> Any:
        return _run_awaiting_cell(self._kernel, cell)

    def __str__(self) -> str:
        return "asyncio"  # `%autoawait` prints this.


def _run_awaiting_cell(kernel: Any, cell: Coroutine[Any, Any, Any]) -> Any:
    channel, loop = kernel.stdin_socket, kernel.loop
    request_id = kernel.get_parent("shell").get("msg_id")

    def handle_offers() -> None:
        while channel.is_readable():
            receive_stdin_message(kernel)
        while _pending_offers:
            offer = _pending_offers.popleft()
            if offer["parent_header"].get("msg_id") == request_id:
                kernel.session.send(kernel.iopub_socket, "offer_taken", parent=offer)
                kernel.shell_handlers[offer["msg_type"]](None, None, offer)

    # `add_reader` does not report data that is already in the channel's buffer.
    initial_poll = loop.call_soon(handle_offers)
    loop.add_reader(channel.fileno(), handle_offers)
    try:
        return loop.run_cell(cell)
    finally:
        initial_poll.cancel()
        loop.remove_reader(channel.fileno())
