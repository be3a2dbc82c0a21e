"""Scripts with no server URL, for which the SDK starts a private server."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import wait_until


@pytest.fixture
def start_script(script_env):
    scripts = []

    def start_script(code, **environment):
        # A shell's background job ignores SIGINT, and child processes inherit that disposition.
        code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}"
        scripts.append(
            subprocess.Popen(
                [sys.executable, "-W", "error::ResourceWarning", "-u", "-c", code],
                env={**script_env, **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return scripts[-1]

    yield start_script
    for script in scripts:
        with script:
            script.kill()


@pytest.fixture
def list_temporary_files(script_env):
    return lambda: list(Path(script_env["TMPDIR"]).iterdir())


def assert_next_line(script, line):
    assert script.stdout.readline() == line + "\n", script.communicate()


def have_exited(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def write_fake_binary(directory, commands):
    (binary := directory / "cellblock").write_text(f"#!/bin/sh\n{commands}\n")
    binary.chmod(0o755)
    return str(binary)


LIFECYCLE_SCRIPT = """
import asyncio, os, sys
from concurrent.futures import ThreadPoolExecutor
import cellblock

with ThreadPoolExecutor(3) as threads:
    session, *others = threads.map(lambda _: cellblock.Session(), range(3))
assert {other.url for other in others} == {session.url}
for other in others:
    other.close()

async def main():
    async with cellblock.AsyncSession() as other:
        assert other.url == session.url
asyncio.run(main())

if (child := os.fork()) == 0:
    with session:
        session.execute("x = 42")
    sys.exit()
assert os.waitpid(child, 0)[1] == 0

try:
    session.execute("print(end='started')\\nwhile True: pass", on_stdout=print)
except KeyboardInterrupt:
    print(session.list_executions()[-1].status, session.execute("x").text)
"""


def test_one_server_survives_threads_fork_and_sigint_and_exits_with_the_script(
    start_script, list_temporary_files
):
    script = start_script(LIFECYCLE_SCRIPT)
    assert_next_line(script, "started")
    assert len(list_temporary_files()) == 1
    processes = psutil.Process(script.pid).children(recursive=True)
    audit = (list_temporary_files()[0] / "data/audit.jsonl").open()
    os.killpg(script.pid, signal.SIGINT)
    output, errors = script.communicate()
    assert (output, script.returncode) == ("interrupted 42\n", 0), errors
    with audit:
        events = [json.loads(line)["event"] for line in audit]
    assert events.count("deleted") == 4 and "hibernated" not in events
    assert have_exited(processes) and list_temporary_files() == []


def test_a_killed_script_leaves_no_process_or_file(start_script, list_temporary_files):
    script = start_script(
        "import cellblock; s = cellblock.Session(); print(s.execute('7')); input()"
    )
    assert_next_line(script, "7")
    processes = psutil.Process(script.pid).children(recursive=True)
    script.kill()
    wait_until(lambda: have_exited(processes), 120, "server exit")
    assert list_temporary_files() == []


def test_a_slow_start_shows_progress_and_stops_on_sigint(
    start_script, list_temporary_files, tmp_path
):
    binary = write_fake_binary(tmp_path, "echo Building the environment >&2; sleep 600")
    script = start_script("import cellblock; cellblock.Session()", CELLBLOCK_BINARY=binary)
    assert script.stderr.readline() == "Building the environment\n"
    processes = psutil.Process(script.pid).children(recursive=True)
    os.killpg(script.pid, signal.SIGINT)
    assert script.communicate()[1].endswith("KeyboardInterrupt\n")
    assert have_exited(processes) and list_temporary_files() == []


def test_a_startup_failure_reports_its_cause(start_script, list_temporary_files, tmp_path):
    (tmp_path / "config.toml").write_text("poool = 1")
    code = "import cellblock; cellblock.Session()"
    errors = start_script(code, CELLBLOCK_CONFIG=str(tmp_path / "config.toml")).communicate()[1]
    assert "poool" in errors.partition("LocalServerError")[2] and list_temporary_files() == []


def test_a_missing_binary_is_reported_and_path_is_searched(start_script, tmp_path):
    code, no_binary = "import cellblock; cellblock.Session()", {"CELLBLOCK_BINARY": ""}
    assert (
        "not an executable" in start_script(code, CELLBLOCK_BINARY=str(tmp_path)).communicate()[1]
    )
    assert (
        "cellblock-server wheel"
        in start_script(code, PATH=str(tmp_path), **no_binary).communicate()[1]
    )
    write_fake_binary(tmp_path, "echo found on PATH >&2")
    assert (
        "found on PATH" in start_script(code, PATH=f"{tmp_path}:/bin", **no_binary).communicate()[1]
    )
