"""Reads server-sent events, and resumes after a broken connection."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Container
from typing import TYPE_CHECKING, Any

from ._errors import APIError, CellblockError, TransportError
from ._modes import invoke_callback
from ._result import Event

if TYPE_CHECKING:
    from ._transport import Transport


class EventParser:
    """Parses bytes, because `str.splitlines` also splits at U+2028 and similar characters."""

    def __init__(self) -> None:
        self._pending_chunks: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> list[dict[bytes, bytes]]:
        """Returns the fields of each event that `chunk` completes. A keep-alive has no `data`."""
        self._pending_chunks.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, remainder = b"".join(self._pending_chunks).split(b"\n")
        self._pending_chunks, events = [remainder], []
        for line in lines:
            if line:
                name, _, value = line.partition(b":")
                self._fields[name] = value.removeprefix(b" ")
            else:
                events.append(self._fields)
                self._fields = {}
        return events


class EventStream:
    """A request whose response is a stream of events.

    With `build_resume_path`, a broken stream is resumed by a GET of the path that it returns for
    the ID in the header `id_header`. Once that ID is known, the first request is never repeated.
    """

    def __init__(
        self,
        transport: Transport,
        method: str,
        path: str,
        *,
        headers: dict[str, str] | None = None,
        id_header: str = "cellblock-execution-id",
        build_resume_path: Callable[[str], str] | None = None,
        final_events: Container[str] = ("result",),
        **request: Any,
    ) -> None:
        self._transport, self._method, self._path, self._request = transport, method, path, request
        self._headers = {"accept": "text/event-stream", **(headers or {})}
        self._id_header = id_header
        self._build_resume_path = build_resume_path
        self._final_events = final_events
        self._id: str | None = None
        self._is_finished = False

    async def events(
        self, event_names: Container[str] | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yields the events in `event_names` (by default all), and then the final event.

        If `final_events` is empty, iteration ends when the server closes the stream.
        """
        transport, retry_state = self._transport, self._transport.create_retry_state()
        while True:
            parser, final_event = EventParser(), None
            try:
                async with transport.open_response(
                    self._method, self._path, headers=self._headers, **self._request
                ) as response:
                    self._record_id(response.headers.get(self._id_header))
                    # Read to EOF so that the connection can be reused.
                    async for chunk in transport.io.iter_chunks(response):
                        for fields in parser.feed(chunk):
                            name = fields.get(b"event", b"").decode()
                            # A command's stream repeats this each time it is resumed.
                            if name != "started":
                                retry_state.failure_count = 0
                            if name in self._final_events:
                                final_event = _parse_event(name, fields)
                                continue
                            if b"id" in fields:
                                self._headers["last-event-id"] = fields[b"id"].decode()
                            if name and (event_names is None or name in event_names):
                                yield _parse_event(name, fields)
                if not self._final_events:
                    return
                if final_event is None:
                    raise TransportError("the server's stream ended before its result")
            except (APIError, TransportError) as error:
                if final_event is None:
                    if isinstance(error, TransportError):
                        error.id = self._id
                    await retry_state.sleep_or_raise(error, self._is_idempotent())
                    continue
            self._is_finished = True
            yield final_event
            return

    async def watch(
        self,
        on_stdout: Callable[[str], object] | None,
        on_stderr: Callable[[str], object] | None,
        on_event: Callable[[Event], object] | None,
        abort: Callable[[str], Awaitable[object]],
    ) -> Event:
        """Returns the final event. If the caller stops waiting, calls `abort` with the ID."""
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        event_names = [name for name, callback in callbacks.items() if callback is not None]
        try:
            async with contextlib.aclosing(
                self.events(None if on_event else event_names)
            ) as events:
                async for event in events:
                    await invoke_callback(callbacks.get(event.name), event.text)
                    await invoke_callback(on_event, event)
        except BaseException as error:
            if self._id is not None and not (
                self._is_finished or isinstance(error, TransportError)
            ):
                with self._transport.io.shield(), contextlib.suppress(CellblockError):
                    await abort(self._id)
            raise
        return event

    def _record_id(self, started_id: str | None) -> None:
        if started_id is not None and self._build_resume_path is not None:
            self._id = started_id
            self._method, self._path, self._request = "GET", self._build_resume_path(started_id), {}

    def _is_idempotent(self) -> bool:
        return self._method == "GET" or "idempotency-key" in self._headers


def _parse_event(name: str, fields: dict[bytes, bytes]) -> Event:
    event_id = fields.get(b"id")
    return Event(name, json.loads(fields[b"data"]), None if event_id is None else int(event_id))
