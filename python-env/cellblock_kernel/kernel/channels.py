"""The kernel's end of its ZeroMQ channels: ZMTP 3.0 on a blocking Unix socket with one peer.

libzmq does its I/O on background threads, so a crash would lose the messages that they had queued.
"""

import os
from collections.abc import Sequence
from select import POLLIN, poll  # Bound now, like `socket`, because gevent replaces both.
from socket import AF_UNIX, socket
from typing import NamedTuple

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4
_SHORT_HEADERS = [bytes((_MORE, length)) for length in range(256)]
_READ_BYTES = 2**14


class Channel:
    def __init__(self, descriptor: int) -> None:
        # A raw descriptor, so that no finalizer closes a number that a checkpoint has reused.
        self._descriptor = descriptor
        self._unread = b""
        self._poll = poll()
        self._poll.register(descriptor, POLLIN)

    def fileno(self) -> int:
        return self._descriptor

    def get_socket_path(self) -> str:
        with socket(fileno=os.dup(self._descriptor)) as duplicate:
            # Under a default timeout, the constructor sets O_NONBLOCK, which duplicates share.
            duplicate.setblocking(True)
            path: str = duplicate.getsockname()
        return path

    def send_greeting(self, socket_type: bytes) -> None:
        ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
        self._write(_GREETING + bytes((_COMMAND, len(ready))) + ready)

    def receive_greeting(self) -> None:
        self._read(len(_GREETING))
        self.recv_multipart()

    def has_unread(self) -> bool:
        """Whether the read buffer holds data, which `poll` would not report."""
        return bool(self._unread)

    def is_readable(self) -> bool:
        return bool(self._unread or self._poll.poll(0))

    def wait_until_readable(self) -> None:
        if not self._unread:
            self._poll.poll()

    def send_multipart(self, frames: Sequence[bytes]) -> None:
        chunks: list[bytes] = []
        for frame in frames:
            length = len(frame)
            long_header = length > 255 and bytes((_MORE | _LONG,)) + length.to_bytes(8)
            chunks += (long_header or _SHORT_HEADERS[length], frame)
        chunks[-2] = bytes((chunks[-2][0] ^ _MORE,)) + chunks[-2][1:]
        self._write(b"".join(chunks))

    def recv_multipart(self) -> list[bytes]:
        frames, flags = [], _MORE
        while flags & _MORE:
            flags, length = self._read(2)
            if flags & _LONG:
                length = int.from_bytes(bytes((length,)) + self._read(7))
            frames.append(self._read(length))
        return frames

    def _write(self, data: bytes) -> None:
        written = os.write(self._descriptor, data)
        while written < len(data):
            written += os.write(self._descriptor, memoryview(data)[written:])

    def _read(self, length: int) -> bytes:
        unread = self._unread
        if len(unread) < length:
            chunks, missing = [unread], length - len(unread)
            while missing > 0:
                chunks.append(os.read(self._descriptor, _READ_BYTES))
                if not chunks[-1]:
                    os._exit(0)  # The server closed the connection.
                missing -= len(chunks[-1])
            unread = b"".join(chunks)
        self._unread = unread[length:]
        return unread[:length]


class Channels(NamedTuple):
    """There is no control channel: the server sends SIGINT, and handles other control requests."""

    shell: Channel
    iopub: Channel
    stdin: Channel


def bind_listeners(prefix: str) -> list[socket]:
    """Binds the paths that the `ipc` transport of a Jupyter connection file specifies."""
    listeners = [socket(AF_UNIX) for _ in Channels._fields]
    for number, listener in enumerate(listeners, 1):
        # Overrides a timeout that a cell has set with `socket.setdefaulttimeout`.
        listener.setblocking(True)
        listener.bind(f"{prefix}-{number}")
        listener.listen()
    return listeners


def accept_channels(listeners: list[socket]) -> Channels:
    """Returns once the server has subscribed to IOPub, which it does last."""
    accepted = []
    for listener, socket_type in zip(listeners, (b"ROUTER", b"XPUB", b"ROUTER"), strict=True):
        with listener:
            descriptor = listener.accept()[0].detach()
        os.set_blocking(descriptor, True)
        accepted.append(Channel(descriptor))
        accepted[-1].send_greeting(socket_type)
    channels = Channels(*accepted)
    for channel in channels:
        channel.receive_greeting()
    channels.iopub.recv_multipart()
    return channels
