"""Both transports, through the official `mcp` package and through `fastmcp`."""

import asyncio
import contextlib
import os
import re

import fastmcp
import httpx2
import mcp
import pytest
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from harness import BINARY, get_error_message, wait_until
from mcp.client.streamable_http import streamable_http_client

TOOLS = ["run_code", "install_packages", "upload_file", "read_file", "list_files"]
TOOLS += ["list_variables", "undo", "fork_session", "close_session"]
SPIN = """
import time
print('spinning', flush=True)
try:
    time.sleep(100)
except KeyboardInterrupt:
    ending = 'interrupted'
"""


@contextlib.asynccontextmanager
async def connect_with_mcp(target, mode="auto"):
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(target, list):
            transport = mcp.StdioServerParameters(
                command=str(BINARY), args=target, env=dict(os.environ)
            )
        else:
            url, token = target
            headers = {"Authorization": f"Bearer {token}"}
            http = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
            transport = streamable_http_client(
                url, http_client=await stack.enter_async_context(http)
            )
        client = await stack.enter_async_context(mcp.Client(transport, mode=mode))

        async def call(name, on_progress=None, **arguments):
            return await client.call_tool(name, arguments, progress_callback=on_progress)

        yield (await client.list_tools()).tools, call


@contextlib.asynccontextmanager
async def connect_with_fastmcp(target, mode="auto"):
    if isinstance(target, list):
        transport = StdioTransport(str(BINARY), target, env=dict(os.environ), keep_alive=False)
    else:
        transport = StreamableHttpTransport(target[0], auth=target[1])
    async with fastmcp.Client(transport, mode=mode) as client:

        async def call(name, on_progress=None, **arguments):
            return await client.call_tool_mcp(name, arguments, progress_handler=on_progress)

        yield await client.list_tools(), call


def get_text(result, is_error=False):
    assert bool(result.is_error) == is_error, result.content[0].text
    return result.content[0].text


def get_session_id(result):
    return re.match(r"session_id: (\S+)\n", get_text(result))[1]


async def run_analysis(tools, call):
    assert [tool.name for tool in tools] == TOOLS
    session_argument = {
        "session_id": get_session_id(await call("upload_file", path="a.csv", content="n\n1\n2\n"))
    }
    code = "import pandas as pd\nframe = pd.read_csv('a.csv')\nframe.plot()\nint(frame.n.sum())"
    charted = await call("run_code", code=code, **session_argument)
    assert "\n3\n" in get_text(charted)
    assert [block.mime_type for block in charted.content[1:]] == ["image/png"]
    assert charted.structured_content is None
    assert "ZeroDivisionError" in get_text(
        await call("run_code", code="1/0", **session_argument), is_error=True
    )
    assert "missing field `code`" in get_text(
        await call("run_code", **session_argument), is_error=True
    )

    progress_received, reports = asyncio.Event(), []

    async def on_progress(progress, _total, message):
        reports.append(progress)
        if message == "spinning":
            progress_received.set()

    spinning = asyncio.create_task(call("run_code", on_progress, code=SPIN, **session_argument))
    await asyncio.wait_for(progress_received.wait(), 60)
    assert reports == sorted(set(reports))
    spinning.cancel()
    assert get_text(await call("run_code", code="ending", **session_argument)).endswith(
        "'interrupted'"
    )
    get_text(await call("close_session", **session_argument))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("connect", [connect_with_mcp, connect_with_fastmcp])
def test_http_serves_an_analysis_with_progress_and_cancellation(server, connect, mode):
    async def main():
        async with connect((f"{server.url}/mcp", server.token), mode) as (tools, call):
            await run_analysis(tools, call)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("connect", "mode"), [(connect_with_mcp, "auto"), (connect_with_fastmcp, "legacy")]
)
def test_stdio_serves_an_analysis_and_mounts_a_directory_read_only(tmp_path, connect, mode):
    shared, data = tmp_path / "销售 2026", tmp_path / "data"
    shared.mkdir()
    (shared / "big.csv").write_text("n\n7\n")

    async def main():
        command = ["mcp", "--data-dir", str(data), "--mount", str(shared)]
        async with connect(command, mode) as (tools, call):
            assert "/data/销售 2026" in tools[0].description
            await run_analysis(tools, call)
            read = await call("run_code", code="open('/data/销售 2026/big.csv').read()")
            assert get_text(read).endswith(r"'n\n7\n'")
            written = await call("run_code", code="open('/data/销售 2026/new', 'w')")
            assert "Read-only file system" in get_text(written, is_error=True)

    asyncio.run(main())
    wait_until(lambda: not any(data.iterdir()), description="the removal of the private directory")


def test_token_permissions_are_checked_on_every_call(server, session):
    read_only_token = session.json("POST", "/tokens", read_only=True)["token"]

    async def main(other):
        async with connect_with_mcp((f"{server.url}/mcp", session.token)) as (_, call):
            assert get_session_id(await call("run_code", code="x = 1")) == session.id
            rejected = await call("run_code", code="1", session_id=other.id)
            assert "another session" in get_text(rejected, is_error=True)
            rejected = await call("fork_session", session_id=session.id)
            assert "cannot create sessions" in get_text(rejected, is_error=True)
        async with connect_with_mcp((f"{server.url}/mcp", read_only_token)) as (_, call):
            assert get_text(await call("list_variables", session_id=session.id)) == "x (int): 1"
            for name, arguments in {
                "run_code": {"code": "x = 2"},
                "install_packages": {"packages": ["six"]},
                "upload_file": {"path": "a", "content": ""},
                "undo": {},
                "close_session": {},
            }.items():
                rejected = await call(name, session_id=session.id, **arguments)
                assert "read-only" in get_text(rejected, is_error=True)

    with server.session() as other:
        asyncio.run(main(other))
    assert "not valid" in get_error_message(server.client("wrong").post("/mcp", json={}), 401)


def test_a_call_ends_when_its_token_expires(server, session):
    session.run("import time")
    token = session.json("POST", "/tokens", expires_in_s=3)["token"]
    call = {"name": "run_code", "arguments": {"code": "time.sleep(100)"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    headers = {"Accept": "application/json, text/event-stream"}
    response = server.client(token).post("/mcp", json=message, headers=headers).json()
    assert response["result"]["content"][0]["text"] == "The call was cancelled."


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_each_older_version_initializes_and_gets_plain_json(server, session, version):
    headers = {"Accept": "application/json, text/event-stream"}

    def send(method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = server.http.post("/mcp", json=message, headers=headers)
        assert response.headers["content-type"] == "application/json"
        return response.json()

    client = {"name": "test", "version": "1"}
    handshake = send("initialize", protocolVersion=version, capabilities={}, clientInfo=client)
    assert handshake["result"]["protocolVersion"] == version
    headers["MCP-Protocol-Version"] = version
    # Larger than the protocol library's own limit.
    upload = {"session_id": session.id, "path": "large", "content": "x" * 5_000_000}
    response = send("tools/call", name="upload_file", arguments=upload)
    assert "Wrote 5000000 bytes" in response["result"]["content"][0]["text"]
    assert "the tools are run_code" in send("tools/call", name="nothing")["error"]["message"]
