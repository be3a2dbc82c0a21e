"""Sends and receives Jupyter messages on the calling thread, without an I/O thread."""

import contextlib
import hmac
import itertools
import json
import os
import threading
from datetime import UTC, datetime
from typing import Any

from jupyter_client import protocol_version
from jupyter_client.session import DELIM, Session, extract_header

from ..interrupts import interrupts
from .channels import Channel
from .serialization import pack, pack_content

# Every other IOPub message is output, whose order relative to the prints matters.
_UNFENCED_TYPES = frozenset({"status", "execute_input", "iopub_welcome"})


class Messenger(Session):
    """A `Session` that survives a thaw, and keeps displays in order with stream output.

    Prints travel through pipes and displays through IOPub. Before each display, a fence written
    to both pipes marks its position, and the server pauses there until the display arrives.
    """

    def __init__(self) -> None:
        super().__init__(username="user")
        self._owner_pid = 0
        # The last request's header, parsed and serialized. Each response repeats it.
        self._parent: tuple[Any, bytes] = (None, b"")
        self._last_replied_header: Any = None

    def attach(self, iopub: Any, key: str, fence: bytes, pipes: tuple[int, int]) -> None:
        self._owner_pid = os.getpid()
        self._lock = threading.RLock()
        self._iopub, self._fence, self._pipes = iopub, fence, pipes
        self.signing_key = key.encode()
        self._signer = hmac.new(self.signing_key, digestmod="sha256")
        self._session_id = os.urandom(12).hex()
        self._sequence_numbers = itertools.count(1)

    @property
    def is_attached(self) -> bool:
        """False in the template and in a process that a cell forked."""
        return self._owner_pid == os.getpid()

    def has_replied_to(self, request: dict[str, Any]) -> bool:
        return self._last_replied_header is request["header"]

    def sign(self, msg_list: list[Any]) -> bytes:
        signer = self._signer.copy()
        for part in msg_list:
            signer.update(part)
        return signer.hexdigest().encode()

    def msg_header(self, msg_type: str) -> dict[str, Any]:
        if not self._owner_pid:
            return {"msg_id": "", "msg_type": msg_type}
        return {
            "msg_id": f"{self._session_id}_{next(self._sequence_numbers)}",
            "msg_type": msg_type,
            "username": "user",
            "session": self._session_id,
            "date": datetime.now(UTC).isoformat(timespec="microseconds")[:-6] + "Z",
            "version": protocol_version,
        }

    def receive(self, channel: Channel) -> dict[str, Any]:
        was_interruptible = interrupts.defer()
        try:
            frames = channel.recv_multipart()
        finally:
            if was_interruptible:
                interrupts.allow()
        signature, *parts = frames[1:6]
        if not hmac.compare_digest(signature, self.sign(parts)):
            raise ValueError("the message's HMAC signature does not match its content")
        header, parent_header, metadata, body = (json.loads(part.decode()) for part in parts)
        self._parent = (header, parts[0])
        return {
            "header": header,
            "msg_id": header["msg_id"],
            "msg_type": header["msg_type"],
            "parent_header": parent_header,
            "metadata": metadata,
            "content": body,
            "buffers": [memoryview(frame) for frame in frames[6:]],
        }

    def send(
        self,
        stream: Any,
        msg_or_type: dict[str, Any] | str,
        content: dict[str, Any] | None = None,
        parent: dict[str, Any] | None = None,
        ident: bytes | list[bytes] | None = None,
        buffers: list[Any] | None = None,
        track: bool = False,
        header: dict[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        if isinstance(msg_or_type, str):
            message = {
                "header": header or self.msg_header(msg_or_type),
                "parent_header": extract_header(parent or {}),
                "metadata": metadata,
                "content": content or {},
            }
        else:
            message = msg_or_type
        cached_header, packed = self._parent
        parts = [
            pack(message["header"]),
            packed if message["parent_header"] is cached_header else pack(message["parent_header"]),
            pack(message["metadata"]) if message["metadata"] else b"{}",
            pack_content(message["content"]),
        ]
        if self.is_attached:
            attachments = [bytes(memoryview(b)) for b in buffers or message.get("buffers", ())]
            message_type = message["header"]["msg_type"]
            needs_fence = stream is self._iopub and message_type not in _UNFENCED_TYPES
            self._transmit(stream, [DELIM, self.sign(parts), *parts, *attachments], needs_fence)
            if message_type.endswith("_reply"):
                self._last_replied_header = message["parent_header"]
        elif self._owner_pid and "text/plain" in message["content"].get("data", ()):
            # A forked worker has the pipes but not the sockets.
            print(message["content"]["data"]["text/plain"])
        return message

    def _transmit(self, channel: Channel, frames: list[bytes], needs_fence: bool) -> None:
        was_interruptible = interrupts.defer()
        try:
            with self._lock:
                if needs_fence:
                    for pipe in self._pipes:
                        # A cell may have closed the pipe; the display is still sent.
                        with contextlib.suppress(OSError):
                            os.write(pipe, self._fence)
                channel.send_multipart(frames)
        finally:
            if was_interruptible:
                interrupts.allow()
