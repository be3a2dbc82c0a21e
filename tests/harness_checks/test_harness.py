"""The harness detects panics and unexpected exits, and skips tests whose tool is missing."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, Server, ServerFailure, requires_tool

INNER_TESTS = """
import pytest
from harness import requires_tool

@pytest.fixture(scope="module")
def missing_tool():
    return requires_tool("cellblock-missing-tool")

def test_before_panic(server):
    server.http.get("/")

def test_panic(server):
    server.http.get("/panic")

def test_after_panic(server):
    server.http.get("/")

def test_exit(server):
    server.http.get("/exit")
    server.process.wait(20)

def test_missing_tool():
    requires_tool("cellblock-missing-tool")

def test_missing_tool_in_fixture(missing_tool):
    pass

def test_installed_tool():
    assert requires_tool("sh").endswith("/sh")
"""


@pytest.fixture(scope="module")
def fake_binary(tmp_path_factory):
    binary = tmp_path_factory.mktemp("fake-server") / "server"
    source = Path(__file__).with_name("fake_server.rs")
    subprocess.run([requires_tool("rustc"), "--edition=2024", source, "-o", binary], check=True)
    return binary


def test_a_panic_fails_the_context_manager_and_the_directory_is_removed(fake_binary):
    with (
        pytest.raises(ServerFailure, match=r"panicked at .*\nrequested panic"),
        Server(binary=fake_binary) as server,
    ):
        server.http.get("/panic")
    assert not server.directory.exists()


def test_a_panic_is_detected_in_each_process_across_restarts(fake_binary):
    with Server(binary=fake_binary) as server:
        server.http.get("/panic")
        server.process.terminate()
        server.process.wait(20)
        with pytest.raises(ServerFailure, match="requested panic"):
            server.start()
        server.start().http.get("/panic")
        with pytest.raises(ServerFailure, match="requested panic"):
            server.stop(signal.SIGKILL)


def test_stop_checks_the_exit_code(fake_binary):
    with Server("--fail-on-sigterm", binary=fake_binary) as server:
        with pytest.raises(ServerFailure, match="code 1, expected 0"):
            server.stop()
        server.start().stop(expected_code=1)
        server.start().stop(signal.SIGKILL)
        server.start().http.get("/exit")
        server.process.wait(20)
        with pytest.raises(ServerFailure, match="code 3, expected -9"):
            server.stop(signal.SIGKILL)


def test_pytest_attributes_each_failure_and_skip_to_its_test(fake_binary, tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_inner.py").write_text(INNER_TESTS)
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "--verbose"],
        cwd=tmp_path,
        env={
            "PATH": os.environ["PATH"],
            "PYTHONPATH": ROOT / "tests",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CELLBLOCK_BINARY": fake_binary,
        },
        capture_output=True,
        text=True,
    ).stdout
    assert re.findall(r"^test_inner.py::(\w+) ([A-Z]+)", output, re.MULTILINE) == [
        ("test_before_panic", "PASSED"),
        ("test_panic", "FAILED"),
        ("test_after_panic", "PASSED"),
        ("test_exit", "FAILED"),
        ("test_missing_tool", "SKIPPED"),
        ("test_missing_tool_in_fixture", "SKIPPED"),
        ("test_installed_tool", "PASSED"),
    ], output
