"""Sends HTTP requests, retries them, and converts failures to this package's exceptions.

This module imports httpx, so it is not imported until a client is created.
"""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx

from ._endpoint import Endpoint
from ._errors import APIError, CellblockError, TransportError, build_api_error
from ._io import AsyncIO, BlockingIO
from ._retry import compute_retry_delay, parse_retry_after

MAX_EXCERPT_LENGTH = 200


class RetryState:
    """Counts one call's failures since its last progress."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.failure_count = 0

    async def sleep_or_raise(self, error: CellblockError, idempotent: bool) -> None:
        delay = compute_retry_delay(error, self.failure_count, idempotent)
        if delay is None or self.failure_count >= self._transport.endpoint.retries:
            raise error
        self.failure_count += 1
        await self._transport.io.sleep(delay)


class Transport:
    """A connection pool for one server.

    If `endpoint` has no URL, the first request calls `locate_server` for a URL and a token.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        is_blocking: bool,
        locate_server: Callable[[], tuple[str, str]] | None = None,
    ) -> None:
        self._locate_server = locate_server
        self.endpoint = endpoint
        self.io = BlockingIO() if is_blocking else AsyncIO()
        self.is_closed = False
        # Keyed by PID: a forked child must not share a connection with its parent.
        self._clients: dict[int, httpx.Client | httpx.AsyncClient] = {}

    def clone(self) -> Transport:
        """Returns a transport to the same server with a separate connection pool."""
        return Transport(self.endpoint, isinstance(self.io, BlockingIO), self._locate_server)

    def create_retry_state(self) -> RetryState:
        return RetryState(self)

    async def close(self) -> None:
        self.is_closed = True
        if (client := self._clients.pop(os.getpid(), None)) is not None:
            await self.io.disconnect(client)

    async def _get_client(self) -> httpx.Client | httpx.AsyncClient:
        if self.is_closed:
            raise RuntimeError("this Cellblock session or client has been closed")
        if not self.endpoint.url and self._locate_server is not None:
            self.endpoint.set_server(*await self.io.offload(self._locate_server))
        if (client := self._clients.get(os.getpid())) is None:
            client = self.io.connect(**self.endpoint.client_options)
            client = self._clients.setdefault(os.getpid(), client)
        return client

    @asynccontextmanager
    async def open_response(
        self,
        method: str,
        path: str,
        *,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        no_read_timeout: bool = False,
        **request: Any,
    ) -> AsyncIterator[httpx.Response]:
        """Sends the request once, and yields a successful response with its body unread.

        `no_read_timeout` is for requests that receive no data while they wait behind running cells.
        """
        client = await self._get_client()
        if body is not None:
            request["content"] = json.dumps(body, default=_convert_mapping, allow_nan=False)
            headers = {"content-type": "application/json", **(headers or {})}
        if query:
            request["params"] = {name: value for name, value in query.items() if value is not None}
        if no_read_timeout:
            request["timeout"] = self.endpoint.build_timeout(None)
        http_request = client.build_request(
            method, self.endpoint.url + path, headers=headers, **request
        )
        try:
            response = await self.io.send(client, http_request)
            try:
                if not response.is_success:
                    await self.io.read(response)
                    raise _parse_error_response(response)
                yield response
            finally:
                await self.io.release(response)
        except httpx.TransportError as error:
            url = http_request.url.copy_with(userinfo=b"", query=None)
            cause = str(error) or type(error).__name__
            raise TransportError(f"{method} {url} failed: {cause}") from error

    async def fetch(
        self,
        method: str,
        path: str,
        *,
        idempotent: bool | None = None,
        is_deletion: bool = False,
        **request: Any,
    ) -> bytes:
        """Returns the response body, with retries. `idempotent` defaults to true except for POST.

        With `is_deletion`, a 404 on the retry of a request that may have run counts as success.
        """
        retry_state = self.create_retry_state()
        may_have_acted = False
        while True:
            try:
                async with self.open_response(method, path, **request) as response:
                    return await self.io.read(response)
            except (APIError, TransportError) as error:
                if is_deletion and may_have_acted and getattr(error, "code", None) == "not_found":
                    return b""
                may_have_acted |= isinstance(error, TransportError) or error.may_have_acted
                await retry_state.sleep_or_raise(
                    error, method != "POST" if idempotent is None else idempotent
                )

    async def call(self, method: str, path: str, **request: Any) -> Any:
        """Returns the response's JSON, or None if the body is empty."""
        content = await self.fetch(method, path, **request)
        try:
            return json.loads(content) if content else None
        except ValueError:
            excerpt = content[:MAX_EXCERPT_LENGTH]
            raise APIError(f"expected JSON from a Cellblock server, got {excerpt!r}", 200) from None

    async def fetch_all_pages(self, path: str, key: str, **query: Any) -> list[Any]:
        """Returns the entries under `key` from every page."""
        entries, after = [], None
        while True:
            page = await self.call("GET", path, query={**query, "after": after})
            entries += page[key]
            if (after := page.get("next")) is None:
                return entries


def _convert_mapping(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")


def _parse_error_response(response: httpx.Response) -> APIError:
    try:
        details = response.json()["error"]
        details = {**details, "message": details["message"]}
    except (ValueError, LookupError, TypeError):
        excerpt = response.text[:MAX_EXCERPT_LENGTH].strip()
        details = {"message": f"{response.status_code} {response.reason_phrase} {excerpt}".strip()}
    error = build_api_error(details, response.status_code, parse_retry_after(response))
    error.may_have_acted |= response.headers.get("cellblock-outcome") == "unknown"
    return error
