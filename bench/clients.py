"""A session through each of Cellblock's APIs, with their usual client libraries."""

import os
from typing import Any

import cellblock
import httpx
from harness import Server
from peers import NativeSession, StdoutCallback


def configure_clients(server: Server) -> None:
    """Sets the clients' environment. Without both URLs, E2B's SDK would call E2B's cloud."""
    os.environ.update(CELLBLOCK_URL=server.url, CELLBLOCK_TOKEN=server.token)
    os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY=server.token)


class SdkSession:
    def __init__(self, **settings: Any) -> None:
        self._session = cellblock.Session(**settings).__enter__()
        self.id = self._session.id

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        result = self._session.execute(code)
        assert result.status == "ok", result

    def close(self) -> None:
        self._session.close()


class EventStreamSession(NativeSession):
    """The native API, with the response as server-sent events."""

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        super().run(code, on_stdout or (lambda _: None))


class HttpxSession:
    """The native API on the SDK's own HTTP library."""

    def __init__(self, server: Server, **settings: Any) -> None:
        self._http: httpx.Client = server.client(server.token)
        self.id = self._http.post("/v1/sessions", json=settings).json()["id"]

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        result = self._http.post(f"/v1/sessions/{self.id}/execute", json={"code": code}).json()
        assert result["status"] == "ok", result

    def close(self) -> None:
        self._http.delete(f"/v1/sessions/{self.id}")


class McpSession(HttpxSession):
    """MCP's streamable HTTP transport, also on httpx."""

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        response = call_mcp(self._http, code, self.id)
        assert not response.get("isError"), response


def call_mcp(http: httpx.Client, code: str, session_id: str) -> Any:
    parameters = {"name": "run_code", "arguments": {"code": code, "session_id": session_id}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters}
    headers = {
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": "2025-06-18",
    }
    return http.post("/mcp", json=request, headers=headers).json()["result"]


class E2bSession:
    def __init__(self) -> None:
        assert (
            os.environ["E2B_API_URL"]
            == os.environ["E2B_SANDBOX_URL"]
            == os.environ["CELLBLOCK_URL"]
        )
        from e2b_code_interpreter import Sandbox

        self.sandbox = Sandbox.create(timeout=3600)

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        execution = self.sandbox.run_code(code)
        assert execution.error is None, execution.error

    def close(self) -> None:
        self.sandbox.kill()
