"""Commands and terminals through E2B's SDK, and its async API."""

import asyncio

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox
from harness import wait_until


def test_foreground(sandbox):
    received = []
    line = "echo $A $PWD $(whoami) $E2B_SANDBOX_ID; echo bad >&2"
    result = sandbox.commands.run(line, envs={"A": "数"}, cwd="/tmp", on_stderr=received.append)
    assert (result.stdout, received) == (f"数 /tmp user {sandbox.sandbox_id}\n", ["bad\n"])
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo out; exit 3", user="user")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "out\n")
    assert sandbox.commands.run("seq 1000000").stdout.count("\n") == 1_000_000
    with pytest.raises(e2b.InvalidArgumentException, match="nowhere"):
        sandbox.commands.run("true", cwd="nowhere")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 500", timeout=0.5)
    wait_until(lambda: not sandbox.commands.list())


def test_a_cell_can_import_a_package_that_pip_installed(sandbox):
    info = "tiny-1.dist-info"
    wheel = {
        "tiny.py": "answer = 42",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    sandbox.files.write_files([{"path": f"w/{name}", "data": text} for name, text in wheel.items()])
    name = "/tmp/tiny-1-py3-none-any.whl"
    sandbox.commands.run(f"python3 -m zipfile -c {name} * && pip install {name}", cwd="w")
    assert sandbox.run_code("import tiny; tiny.answer").text == "42"


def test_background_input_and_reconnecting(sandbox):
    commands = sandbox.commands
    first = commands.run("cat", background=True, stdin=True, envs={"A": "1"})
    first.disconnect()
    (listed,) = commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (first.pid, "cat", {"A": "1"})
    reconnected = commands.connect(first.pid)
    commands.send_stdin(first.pid, "a")
    commands.stream_input(first.pid, ["b", b"c"])
    reconnected.close_stdin()
    assert reconnected.wait().stdout == "abc"
    sleeper = commands.run("sleep 500", background=True, timeout=0)
    assert sleeper.kill()
    assert not sleeper.kill()
    with pytest.raises(e2b.CommandExitException):
        sleeper.wait()
    with pytest.raises(e2b.NotFoundException):
        commands.connect(sleeper.pid)


def test_a_cell_can_reach_a_background_server(sandbox):
    sandbox.files.write("index.html", "hello")
    server = sandbox.commands.run("python -m http.server 3000 -b 127.0.0.1", background=True)
    assert any("Serving" in (stdout or "") for stdout, _, _ in server)
    code = "import urllib.request as r; r.urlopen('http://127.0.0.1:3000').read().decode()"
    assert sandbox.run_code(code).text == "hello"


def test_a_terminal(sandbox):
    terminal, screen = sandbox.pty.create(e2b.PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"echo $TERM $(stty size); exit\n")
    assert terminal.wait(on_pty=screen.append).exit_code == 0
    assert b"xterm-256color 30 101\r\n" in b"".join(screen)


def test_the_async_sdk():
    async def run_program():
        async with await AsyncSandbox.create() as sandbox:
            events, printed = asyncio.Queue(), asyncio.Queue()
            watcher = await sandbox.files.watch_dir("/home/user", events.put)
            await sandbox.files.write("a", "text")
            assert (await events.get()).name == "a"
            await watcher.stop()
            context = await sandbox.create_code_context()
            waiting = "import os, time\nprint('up')\nwhile not os.path.exists('b'): time.sleep(.02)"
            cell = asyncio.create_task(sandbox.run_code(waiting, on_stdout=printed.put))
            assert (await printed.get()).line.startswith("up")
            assert (await sandbox.run_code("1 + 1", context=context)).text == "2"
            command = await sandbox.commands.run("cat a - > b", background=True, stdin=True)
            await command.send_stdin("!")
            await command.close_stdin()
            await command.wait()
            assert (await cell).error is None
            assert await sandbox.files.read("b") == "text!"
            with pytest.raises(e2b.TimeoutException):
                await sandbox.run_code("time.sleep(500)", timeout=0.5)
            assert (await sandbox.run_code("3")).text == "3"
            assert await sandbox.pause()
        assert not await sandbox.is_running()

    asyncio.run(asyncio.wait_for(run_program(), 120))


def test_a_command_stream_reports_token_expiry(server, sandbox):
    issued = server.http.post(f"/v1/sessions/{sandbox.sandbox_id}/tokens", json={"expires_in_s": 2})
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": issued.json()["token"]}
    message = b'{"process": {"cmd": "sleep", "args": ["60"]}}'
    response = server.http.post(
        "/process.Process/Start", headers=headers, content=len(message).to_bytes(5) + message
    )
    assert b'"pid"' in response.content and b'"unauthenticated"' in response.content
