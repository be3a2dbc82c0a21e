"""The client classes: server-wide calls for sessions, snapshots, tools and one-shot cells."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, Unpack

from ._handle import SessionHandle, create_transport
from ._modes import Asynchronous, Blocking, operation
from ._options import ConnectionOptions, Format, Settings, split_options
from ._paths import quote_segment
from ._responses import SessionInfo, Snapshot, ToolAnswer
from ._result import Result
from ._session import AsyncSession, Session

S = TypeVar("S", bound=SessionHandle)


class OneShotSettings(Settings, total=False):
    args: Sequence[str]
    """The value of `sys.argv[1:]` in the cell."""
    files: Mapping[str, str | bytes]
    """Input files by path."""
    return_files: bool
    """Whether to return the files that the cell wrote, in `file_contents`."""
    format: Format


class OneShotOptions(OneShotSettings, ConnectionOptions, total=False):
    pass


class BaseClient(Generic[S]):
    _is_blocking: ClassVar[bool]
    _session_class: type[S]

    def __init__(self, **options: Unpack[ConnectionOptions]) -> None:
        self._transport = create_transport(options, self._is_blocking)

    @property
    def url(self) -> str:
        """The server's URL. For a private server it is empty until the first call."""
        return self._transport.endpoint.url

    @operation
    async def close(self) -> None:
        """Closes the connections. Sessions stay on the server."""
        with self._transport.io.shield():
            await self._transport.close()

    @operation
    async def create_session(self, **settings: Unpack[Settings]) -> S:
        """Creates a session that shares this client's connections."""
        return await self._session_class._from_transport(
            self._transport, False, settings=settings
        )._open()

    @operation
    async def connect(self, id: str) -> S:
        """Connects to an existing session. Closing the returned object does not delete it."""
        return await self._session_class._from_transport(self._transport, False, id=id)._open()

    @operation
    async def list_sessions(
        self, *, metadata: Mapping[str, Any] | None = None
    ) -> list[SessionInfo]:
        """Returns the sessions whose metadata includes `metadata`, or all, oldest first."""
        metadata_json = None if metadata is None else json.dumps(dict(metadata))
        entries = await self._transport.fetch_all_pages(
            "/v1/sessions", "sessions", metadata=metadata_json
        )
        return [SessionInfo.from_json(entry) for entry in entries]

    @operation
    async def delete_session(self, id: str) -> None:
        await self._transport.call("DELETE", f"/v1/sessions/{quote_segment(id)}", is_deletion=True)

    @operation
    async def execute(self, code: str, **options: Unpack[OneShotSettings]) -> Result:
        """Runs one cell in a temporary session, which is then deleted."""
        files = {
            path: data if isinstance(data, str) else {"base64": base64.b64encode(data).decode()}
            for path, data in options.get("files", {}).items()
        }
        body = {**options, "code": code, "files": files}
        response = await self._transport.call(
            "POST", "/v1/execute", body=body, no_read_timeout=True
        )
        result = Result.from_json(response)
        contents = response.get("file_contents", {}).items()
        result.file_contents = {path: base64.b64decode(data) for path, data in contents}
        return result

    @operation
    async def list_snapshots(self) -> list[Snapshot]:
        entries = await self._transport.fetch_all_pages("/v1/snapshots", "snapshots")
        return [Snapshot.from_json(entry) for entry in entries]

    @operation
    async def get_snapshot(self, id_or_name: str) -> Snapshot:
        path = f"/v1/snapshots/{quote_segment(id_or_name)}"
        return Snapshot.from_json(await self._transport.call("GET", path))

    @operation
    async def delete_snapshot(self, id_or_name: str) -> None:
        # Snapshots can share a name, so a retry could delete a second snapshot.
        path = f"/v1/snapshots/{quote_segment(id_or_name)}"
        await self._transport.call("DELETE", path, idempotent=False)

    @operation
    async def list_tools(
        self, format: Literal["openai", "openai_responses", "anthropic"] = "openai"
    ) -> list[dict[str, Any]]:
        """Returns function-calling schemas for the `tools` parameter of the model API `format`."""
        return await self._transport.fetch_all_pages("/v1/tools", "tools", format=format)

    @operation
    async def call_tool(self, name: str, arguments: Mapping[str, Any] | str) -> ToolAnswer:
        """Calls a tool. `arguments` is a mapping or the JSON text that a model produced."""
        body = json.loads(arguments) if isinstance(arguments, str) else arguments
        path = f"/v1/tools/{quote_segment(name)}"
        return ToolAnswer.from_json(
            await self._transport.call("POST", path, body=body, no_read_timeout=True)
        )

    @operation
    async def health(self) -> dict[str, Any]:
        """Returns the server's `status` and `version`. Raises if it cannot create sessions."""
        return dict(await self._transport.call("GET", "/health"))

    @operation
    async def metrics(self) -> str:
        """Returns the server's metrics in the Prometheus text format."""
        return (await self._transport.fetch("GET", "/metrics")).decode()

    @operation
    async def request(self, method: str, path: str, body: Any = None) -> Any:
        """Sends a JSON request to any route, such as `GET /openapi.json`, and returns its JSON."""
        if not path.startswith("/"):
            raise ValueError(f"path must start with '/', got {path!r}")
        return await self._transport.call(method.upper(), path, body=body)


class Client(Blocking, BaseClient[Session]):
    """A connection pool for one server, shared by many sessions."""

    _session_class = Session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Asynchronous, BaseClient[AsyncSession]):
    """`Client` for asyncio and Trio."""

    _session_class = AsyncSession

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def execute(code: str, **options: Unpack[OneShotOptions]) -> Result:
    """Runs one cell in a temporary session, which is then deleted."""
    connection, execute_options = split_options(options)
    with Client(**connection) as client:
        return client.execute(code, **execute_options)
