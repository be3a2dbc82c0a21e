"""The base class of a session: opening it, building its request paths, and releasing it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack

from ._errors import NotFoundError
from ._modes import operation, run_blocking
from ._options import ConnectionOptions, SessionOptions, split_options
from ._paths import quote_segment
from ._responses import Loss

if TYPE_CHECKING:
    from ._transport import Transport


def create_transport(options: ConnectionOptions, is_blocking: bool) -> Transport:
    # Imported here so that `import cellblock` does not load httpx.
    from ._endpoint import Endpoint
    from ._transport import Transport

    return Transport(Endpoint(options), is_blocking, _locate_private_server)


def _locate_private_server() -> tuple[str, str]:
    from ._local import get_private_server

    server = get_private_server()
    return server.url, server.token


class SessionHandle:
    _is_blocking: ClassVar[bool]

    def __init__(self, **options: Unpack[SessionOptions]) -> None:
        connection, settings = split_options(options)
        self._initialize(create_transport(connection, self._is_blocking), True, settings=settings)
        if self._is_blocking:
            run_blocking(self._open())

    @classmethod
    def connect(cls, id: str, **options: Unpack[ConnectionOptions]) -> Self:
        """Connects to an existing session. Closing the returned object does not delete it.

        `token` is the server's token, a named key or the session's own token.
        """
        session = cls._from_transport(create_transport(options, cls._is_blocking), True, id=id)
        if cls._is_blocking:
            run_blocking(session._open())
        return session

    @classmethod
    def _from_transport(cls, transport: Transport, owns_transport: bool, **attributes: Any) -> Self:
        session = cls.__new__(cls)
        session._initialize(transport, owns_transport, **attributes)
        return session

    def _initialize(
        self,
        transport: Transport,
        owns_transport: bool,
        id: str | None = None,
        settings: Any = None,
    ) -> None:
        self._transport, self._owns_transport = transport, owns_transport
        self._id, self._settings = id, settings
        self._open_lock = transport.io.create_lock()
        self._path: str | None = None
        self._is_closed = False
        # The PID that created the session. `close` in a forked child must not delete it.
        self._creator_pid: int | None = None
        self.token: str | None = None
        """The token for this session only. None after `connect`: use `create_token`."""
        self.skipped: list[Loss] = []
        """The parts of the source snapshot that could not be restored."""

    def _bind(self, description: dict[str, Any]) -> Self:
        if "token" in description:
            self.token, self._creator_pid = description["token"], os.getpid()
        self.skipped = [Loss.from_json(loss) for loss in description.get("skipped", [])]
        self._id, self._settings = description["id"], None
        self._path = f"/v1/sessions/{quote_segment(description['id'])}"
        return self

    async def _open(self) -> Self:
        async with self._open_lock:
            if self._path is not None:
                return self
            try:
                if self._id is None:
                    call = self._transport.call("POST", "/v1/sessions", body=self._settings)
                else:
                    call = self._transport.call("GET", f"/v1/sessions/{quote_segment(self._id)}")
                return self._bind(await call)
            except BaseException:
                if self._owns_transport:
                    failed_transport, self._transport = self._transport, self._transport.clone()
                    with failed_transport.io.shield():
                        await failed_transport.close()
                raise

    async def _build_path(self, route: str = "") -> str:
        if self._is_closed:
            raise RuntimeError("this Cellblock session has been closed")
        if self._path is None:
            await self._open()
        return f"{self._path}{route}"

    async def _call(self, method: str, route: str = "", **request: Any) -> Any:
        path = await self._build_path(route)
        return await self._transport.call(method, path, **request)

    @property
    def id(self) -> str:
        if self._id is None:
            raise RuntimeError("the session has no id until it is awaited, entered or used")
        return self._id

    @property
    def url(self) -> str:
        """The server's URL."""
        return self._transport.endpoint.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._id or 'not yet opened'}>"

    @operation
    async def close(self) -> None:
        """Deletes the session if this object created it, and otherwise detaches from it."""
        await self._close()

    @operation
    async def delete(self) -> None:
        """Terminates the session's processes and deletes its files, whoever created it."""
        await self._build_path()
        await self._release(delete=True)

    @operation
    async def detach(self) -> None:
        """Releases this object and keeps the session on the server, for a later `connect`."""
        await self._release(delete=False)

    async def _close(self) -> None:
        await self._release(delete=self._creator_pid == os.getpid())

    async def _release(self, delete: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with self._transport.io.shield():
            # The `Client` that owns the transport may already be closed.
            if self._transport.is_closed:
                self._transport, self._owns_transport = self._transport.clone(), True
            try:
                if delete and self._path is not None:
                    with contextlib.suppress(NotFoundError):
                        await self._transport.call("DELETE", self._path)
            finally:
                if self._owns_transport:
                    await self._transport.close()
