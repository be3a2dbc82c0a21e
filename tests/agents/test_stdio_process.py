"""`cellblock mcp` as a subprocess: its standard output and its cleanup."""

import contextlib
import json
import signal
import subprocess

import psutil
import pytest
from harness import BINARY, wait_until

CLIENT = {"name": "test", "version": "1"}


@contextlib.contextmanager
def start_mcp_process(data_directory, *flags):
    command = [BINARY, "mcp", "--data-dir", data_directory, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            parameters = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": CLIENT}
            assert (
                send_request(process, "initialize", **parameters)["serverInfo"]["name"]
                == "cellblock"
            )
            yield process
        finally:
            process.kill()


def send_request(process, method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    process.stdin.write(json.dumps(message).encode() + b"\n")
    process.stdin.flush()
    return json.loads(process.stdout.readline())["result"]


def run_code(process, code):
    return send_request(process, "tools/call", name="run_code", arguments={"code": code})


def wait_for_exit(processes):
    def has_exited(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_until(
        lambda: all(map(has_exited, processes)), description="the end of every process"
    )


@pytest.mark.parametrize("stop_signal", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_file_remains_after_exit(tmp_path, stop_signal):
    with start_mcp_process(tmp_path) as process:
        code = "import subprocess; subprocess.Popen(['sleep', '100']); print('not protocol')"
        assert run_code(process, code)["content"][0]["text"].endswith("not protocol")
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert "sleep" in [descendant.name() for descendant in descendants]
        process.stdin.close() if stop_signal is None else process.send_signal(stop_signal)
        assert process.wait(60) == {None: 0, signal.SIGTERM: 143, signal.SIGKILL: -9}[stop_signal]
        assert process.stdout.read() == b""
    wait_for_exit(descendants)
    if stop_signal == signal.SIGKILL:
        assert any(tmp_path.iterdir())
        (tmp_path / "private-notes").mkdir()
        subprocess.run([BINARY, "mcp", "--data-dir", tmp_path], input=b"", check=True)
        (tmp_path / "private-notes").rmdir()
    assert not any(tmp_path.iterdir())


def test_it_responds_and_can_be_stopped_during_the_first_build(tmp_path):
    # An interpreter that hangs blocks the build at its first step.
    python, data_directory = tmp_path / "python", tmp_path / "data"
    python.write_text("#!/bin/sh\nexec sleep 100\n")
    python.chmod(0o755)
    with start_mcp_process(data_directory, "--python", python) as process:
        assert len(send_request(process, "tools/list")["tools"]) == 9
        build_processes = wait_until(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    wait_for_exit(build_processes)
    assert not any(data_directory.iterdir())


def test_every_call_returns_the_startup_error(tmp_path):
    with start_mcp_process(tmp_path, "--python", "/no/such/python") as process:
        result = run_code(process, "1")
        assert result["isError"]
        assert "/no/such/python" in result["content"][0]["text"]
        process.stdin.close()
        assert process.wait(60) == 1
