"""Session methods that execute cells and fetch their results."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, Callable
from typing import Any, Unpack

from ._handle import SessionHandle
from ._modes import operation, streaming
from ._options import CellOptions, Format
from ._paths import quote_segment
from ._result import Event, Result
from ._streams import EventStream

RESULT_ONLY_HEADERS = {"prefer": "return=minimal"}


class Cells(SessionHandle):
    @operation
    async def execute(
        self,
        code: str,
        *,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CellOptions],
    ) -> Result:
        """Runs a cell and returns its result, even if the cell fails.

        The callbacks receive output as it arrives. A broken connection is resumed and never runs
        the cell twice. Ctrl-C, task cancellation or an exception in a callback interrupts the cell.
        """
        has_callbacks = (on_stdout, on_stderr, on_event) != (None, None, None)
        stream = await self._create_cell_stream(
            code, options, {} if has_callbacks else RESULT_ONLY_HEADERS
        )
        return (await stream.watch(on_stdout, on_stderr, on_event, self._cancel)).result

    @streaming
    async def stream(
        self, code: str, **options: Unpack[CellOptions]
    ) -> AsyncGenerator[Event, None]:
        """Runs a cell and yields its events. The last event is `result`.

        The cell is sent when iteration starts, and keeps running if iteration stops early.
        """
        stream = await self._create_cell_stream(code, options, {})
        async with contextlib.aclosing(stream.events()) as events:
            async for event in events:
                yield event

    @operation
    async def submit(self, code: str, **options: Unpack[CellOptions]) -> Result:
        """Queues a cell and returns at once. Pass the `id` to `result`, `follow` or `cancel`."""
        body, headers = _build_cell_request(code, options)
        body["wait"] = False
        return Result.from_json(
            await self._call("POST", "/execute", body=body, headers=headers, idempotent=True)
        )

    @operation
    async def result(
        self, execution_id: str, *, wait: bool = True, format: Format = "summary"
    ) -> Result:
        """Waits for an execution's result or, with `wait=False`, returns its current state."""
        path = _build_execution_path(await self._build_path(), execution_id, format)
        if wait:
            stream = EventStream(self._transport, "GET", path, headers=RESULT_ONLY_HEADERS)
            async for _ in stream.events(()):
                pass
        return Result.from_json(await self._transport.call("GET", path))

    @streaming
    async def follow(
        self, execution_id: str, *, after: int = 0, format: Format = "summary"
    ) -> AsyncGenerator[Event, None]:
        """Yields an execution's events that have an ID greater than `after`."""
        path = _build_execution_path(await self._build_path(), execution_id, format)
        stream = EventStream(self._transport, "GET", path, headers={"last-event-id": str(after)})
        async with contextlib.aclosing(stream.events()) as events:
            async for event in events:
                yield event

    @operation
    async def cancel(self, execution_id: str) -> Result:
        """Dequeues or interrupts a cell, and returns its result when it has ended."""
        return Result.from_json(await self._cancel(execution_id))

    @operation
    async def list_executions(self, *, format: Format = "summary") -> list[Result]:
        """Returns the finished, running and queued executions, in submission order."""
        path = await self._build_path("/executions")
        entries = await self._transport.fetch_all_pages(path, "executions", format=format)
        return [Result.from_json(entry) for entry in entries]

    async def _cancel(self, execution_id: str) -> Any:
        route = f"/executions/{quote_segment(execution_id)}/cancel"
        return await self._call("POST", route, idempotent=True)

    async def _create_cell_stream(
        self, code: str, options: CellOptions, extra_headers: dict[str, str]
    ) -> EventStream:
        session_path, (body, headers) = await self._build_path(), _build_cell_request(code, options)
        return EventStream(
            self._transport,
            "POST",
            f"{session_path}/execute",
            body=body,
            headers=headers | extra_headers,
            build_resume_path=lambda id: _build_execution_path(
                session_path, id, options.get("format", "summary")
            ),
        )


def _build_cell_request(code: str, options: CellOptions) -> tuple[dict[str, Any], dict[str, str]]:
    body: dict[str, Any] = {"code": code, **options}
    key = body.pop("idempotency_key", None) or os.urandom(16).hex()
    return body, {"idempotency-key": quote_segment(key)}


def _build_execution_path(session_path: str, execution_id: str, format: Format) -> str:
    return f"{session_path}/executions/{quote_segment(execution_id)}?format={quote_segment(format)}"
