"""The blocking and asynchronous session classes."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from ._cells import Cells
from ._commands import Commands
from ._files import Files
from ._kernels import Kernels
from ._modes import Asynchronous, Blocking, operation, streaming
from ._options import Settings
from ._responses import Forks, Loss, SessionInfo, Snapshot, Token
from ._result import Event
from ._streams import EventStream

S = TypeVar("S")


class BaseSession(Cells, Commands, Files, Kernels, Generic[S]):
    """`S` is the class of its forks."""

    @operation
    async def info(self) -> SessionInfo:
        """Describes the session, without resuming it or resetting its idle timer."""
        return SessionInfo.from_json(await self._call("GET"))

    @operation
    async def update(self, **settings: Unpack[Settings]) -> SessionInfo:
        """Changes the given settings and keeps the others."""
        return SessionInfo.from_json(await self._call("PATCH", body=settings, no_read_timeout=True))

    @operation
    async def create_token(
        self, *, read_only: bool = False, expires_in_s: float | None = None
    ) -> Token:
        """Creates a token for this session only, for example for a browser."""
        body = {"read_only": read_only, "expires_in_s": expires_in_s}
        return Token.from_json(await self._call("POST", "/tokens", body=body, idempotent=True))

    @streaming
    async def events(self) -> AsyncGenerator[Event, None]:
        """Yields every event in the session from now until the session ends.

        The first event is `session`, which describes it. That event is repeated after a
        reconnection, and the events during the disconnection are lost.
        """
        path = await self._build_path("/events")
        async with contextlib.aclosing(
            EventStream(self._transport, "GET", path, final_events=()).events()
        ) as events:
            async for event in events:
                yield event

    @operation
    async def hibernate(self) -> SessionInfo:
        """Saves the state and terminates every process. The next cell resumes the session."""
        return SessionInfo.from_json(await self._call("POST", "/hibernate", no_read_timeout=True))

    @operation
    async def snapshot(self, name: str | None = None) -> Snapshot:
        """Stores the kernels, files and packages. Pass its `id` to `Session(snapshot=...)`."""
        response = await self._call("POST", "/snapshots", body={"name": name}, no_read_timeout=True)
        return Snapshot.from_json(response)

    @operation
    async def fork(self, count: int = 1) -> Forks[S]:
        """Creates `count` independent copies of this session. The caller must close each."""
        response = await self._call("POST", "/fork", body={"count": count}, no_read_timeout=True)
        forks = Forks[S]()
        forks.skipped = [Loss.from_json(loss) for loss in response["skipped"]]
        for description in response["sessions"]:
            transport = self._transport.clone() if self._owns_transport else self._transport
            forks.append(
                cast(S, self._from_transport(transport, self._owns_transport)._bind(description))
            )
        return forks


class Session(Blocking, BaseSession["Session"]):
    """A jailed kernel with its own files and packages.

    ```python
    with cellblock.Session(limits={"memory_mb": 512}) as session:
        print(session.execute("1 + 1").text)
    ```

    It is created on the server at `url` or `CELLBLOCK_URL`, or else on a private server that exits
    with this process. Leaving the `with` block deletes it. It is thread-safe.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSession(Asynchronous, BaseSession["AsyncSession"]):
    """`Session` for asyncio and Trio. It is created when it is entered, awaited or first used.

    ```python
    async with cellblock.AsyncSession() as session:
        print((await session.execute("1 + 1")).text)
    ```
    """

    def __await__(self) -> Generator[Any, None, Self]:
        return self._open().__await__()

    async def __aenter__(self) -> Self:
        return await self._open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
