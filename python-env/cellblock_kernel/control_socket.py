"""The kernel's socket to the server, for the requests that Jupyter's protocol lacks.

The server sends one request as a line of JSON, perhaps with descriptors, and waits. The response is
any number of chunks, each a line `{"chunk": LENGTH}` and that many bytes, then `{"ok": VALUE}` or
`{"error": MESSAGE, "kind": CLASS}`.

An image holds the release of this code that wrote it, so a later server must keep sending every
request in a form that each released kernel understands.
"""

import json
import os
import socket
from typing import Any

from .kernel.serialization import pack

_READ_BYTES = 2**16
_MAX_DESCRIPTORS = 2


class ControlSocket:
    def __init__(self) -> None:
        """Takes the socket from descriptor 0, which cells then find empty."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(0))
        empty = os.open(os.devnull, os.O_RDONLY)
        os.dup2(empty, 0)
        os.close(empty)

    def fileno(self) -> int:
        return self._socket.fileno()

    def receive(self) -> dict[str, Any]:
        """Returns the next request. Any descriptors that came with it are under `descriptors`."""
        line, descriptors = b"", []
        while not line.endswith(b"\n"):
            received, attached, _, _ = socket.recv_fds(self._socket, _READ_BYTES, _MAX_DESCRIPTORS)
            if not received:
                os._exit(0)
            line += received
            descriptors += attached
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        request: dict[str, Any] = json.loads(line)
        return {**request, "descriptors": descriptors} if descriptors else request

    def send_result(self, value: Any) -> None:
        self._send({"ok": value})

    def send_error(self, error: BaseException) -> None:
        self._send({"error": str(error), "kind": type(error).__name__})

    def send_chunk(self, chunk: bytes | memoryview) -> None:
        self._send({"chunk": memoryview(chunk).nbytes})
        self._socket.sendall(chunk)

    def _send(self, value: Any) -> None:
        self._socket.sendall(pack(value) + b"\n")
