"""The primitives that differ between blocking and asynchronous I/O."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, TypeVar

import httpx

from ._modes import iterate_blocking

T = TypeVar("T")

# The time limit for cleanup that is shielded from task cancellation.
CLEANUP_TIMEOUT_S = 30


class BlockingIO:
    def connect(self, **options: Any) -> httpx.Client:
        return httpx.Client(**options)

    async def disconnect(self, client: Any) -> None:
        client.close()

    async def send(self, client: Any, request: httpx.Request) -> httpx.Response:
        response: httpx.Response = client.send(request, stream=True)
        return response

    def wrap_body(self, chunks: AsyncGenerator[bytes, None]) -> Any:
        return iterate_blocking(chunks)

    async def iter_chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def read(self, response: httpx.Response) -> bytes:
        return response.read()

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    def create_lock(self) -> AbstractAsyncContextManager[Any]:
        """No lock is needed: a blocking session is opened before other threads can use it."""
        return nullcontext()

    def shield(self) -> AbstractContextManager[Any]:
        return nullcontext()


class AsyncIO:
    def __init__(self) -> None:
        import anyio.to_thread

        self._anyio = anyio

    def connect(self, **options: Any) -> httpx.AsyncClient:
        return httpx.AsyncClient(**options)

    async def disconnect(self, client: Any) -> None:
        await client.aclose()

    async def send(self, client: Any, request: httpx.Request) -> httpx.Response:
        response: httpx.Response = await client.send(request, stream=True)
        return response

    def wrap_body(self, chunks: AsyncGenerator[bytes, None]) -> Any:
        return chunks

    def iter_chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def read(self, response: httpx.Response) -> bytes:
        return await response.aread()

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await self._anyio.sleep(seconds)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)

    def create_lock(self) -> AbstractAsyncContextManager[Any]:
        return self._anyio.Lock()

    def shield(self) -> AbstractContextManager[Any]:
        return self._anyio.move_on_after(CLEANUP_TIMEOUT_S, shield=True)
