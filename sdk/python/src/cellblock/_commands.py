"""Session methods that run processes and terminals in the session's jail."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal, TypeAlias, Unpack

from ._handle import SessionHandle
from ._modes import operation, streaming
from ._options import CommandOptions
from ._paths import quote_segment
from ._responses import Command
from ._result import Event
from ._streams import EventStream

Signal: TypeAlias = Literal[
    "SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"
]


class Commands(SessionHandle):
    """A `command` is a bash command line, or an argument list that is run without a shell."""

    @operation
    async def run_command(
        self,
        command: str | Sequence[str],
        *,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> Command:
        """Runs a command until it exits with any code. Ctrl-C or task cancellation kills it."""
        path = await self._build_path("/commands")
        stream = EventStream(
            self._transport,
            "POST",
            path,
            body=_build_command_request(command, options),
            id_header="cellblock-command-id",
            build_resume_path=lambda id: f"{path}/{quote_segment(id)}",
        )
        final_event = await stream.watch(
            on_stdout,
            on_stderr,
            on_event,
            lambda id: self._call("DELETE", _build_command_route(id)),
        )
        return final_event.command

    @operation
    async def start_command(
        self, command: str | Sequence[str], **options: Unpack[CommandOptions]
    ) -> Command:
        """Starts a command in the background. The other command methods take its `id`."""
        body = {**_build_command_request(command, options), "wait": False}
        return Command.from_json(await self._call("POST", "/commands", body=body))

    @operation
    async def get_command(self, command_id: str, *, wait: bool = False) -> Command:
        """Returns a command's current state or, with `wait=True`, its final state."""
        query = {"wait": wait}
        response = await self._call(
            "GET", _build_command_route(command_id), query=query, no_read_timeout=wait
        )
        return Command.from_json(response)

    @streaming
    async def follow_command(
        self, command_id: str, *, after: int = 0
    ) -> AsyncGenerator[Event, None]:
        """Yields a command's events that have an ID greater than `after`, ending with `result`."""
        path = await self._build_path(_build_command_route(command_id))
        stream = EventStream(self._transport, "GET", path, headers={"last-event-id": str(after)})
        async with contextlib.aclosing(stream.events()) as events:
            async for event in events:
                yield event

    @operation
    async def list_commands(self) -> list[Command]:
        """Returns the running and recently finished commands, without their output."""
        response = await self._call("GET", "/commands")
        return [Command.from_json(entry) for entry in response["commands"]]

    @operation
    async def write_stdin(
        self, command_id: str, data: str | bytes = b"", *, close: bool = False
    ) -> None:
        """Writes `data` to a command that was started with `stdin=True` or a `terminal`."""
        route = f"{_build_command_route(command_id)}/stdin"
        await self._call("POST", route, content=data, query={"close": close}, no_read_timeout=True)

    @operation
    async def signal_command(self, command_id: str, signal: Signal) -> None:
        await self._call(
            "POST", f"{_build_command_route(command_id)}/signal", body={"signal": signal}
        )

    @operation
    async def resize_terminal(self, command_id: str, *, rows: int, cols: int) -> None:
        body = {"rows": rows, "cols": cols}
        await self._call(
            "POST", f"{_build_command_route(command_id)}/resize", body=body, idempotent=True
        )

    @operation
    async def kill_command(self, command_id: str) -> Command:
        """Kills a command and its descendants, and returns its final state."""
        return Command.from_json(await self._call("DELETE", _build_command_route(command_id)))


def _build_command_request(command: str | Sequence[str], options: CommandOptions) -> dict[str, Any]:
    program = {"command": command} if isinstance(command, str) else {"argv": list(command)}
    return {**program, **options}


def _build_command_route(command_id: str) -> str:
    return f"/commands/{quote_segment(command_id)}"
