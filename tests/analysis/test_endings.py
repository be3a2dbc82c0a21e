"""The result reports how a cell ended, and the state of its variables."""

import time

import pytest
from harness import get_displays, read_events, wait_until

LIST_SLEEP_PROCESSES = (
    "import psutil\n"
    "[p.name() for p in psutil.process_iter() if p.name() == 'sleep' and p.status() != 'zombie']"
)


def start_and_interrupt(session, code):
    execution = session.start(code)
    session.json("POST", "/interrupt")
    return session.result(execution)


def test_a_timeout_keeps_the_variables_and_the_output(session):
    result = session.execute("keep=7\nprint('a')\nwhile True: pass", timeout_s=1)
    assert (result["status"], result["variables"], result["stdout"]) == ("timeout", "kept", "a\n")
    assert "while True: pass" in "\n".join(result["error"]["traceback"])
    assert session.value("keep") == "7"


@pytest.mark.parametrize(
    "code",
    [
        "sum(range(10**13))",
        "import time\nwhile True:\n try: time.sleep(9)\n except: pass",
        "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(500)",
    ],
)
def test_a_cell_that_ignores_the_interrupt_is_killed_and_rolled_back(session, code):
    session.run("before = 1")
    result = session.execute(f"during = 2\n{code}", timeout_s=1)
    assert (result["status"], result["variables"]) == ("timeout", "rolled_back")
    assert session.value("before, 'during' in dir()") == "(1, False)"


@pytest.mark.parametrize("stream", ["io.TextIOWrapper(sys.stdout.buffer)", "Tee()"])
def test_a_timeout_keeps_a_commands_output_when_stdout_is_replaced(session, stream):
    session.run(
        "import io, sys\n"
        "class Tee(io.TextIOBase):\n"
        "    def write(self, text): return sys.__stdout__.write(text)\n"
        f"sys.stdout = {stream}"
    )
    result = session.execute("!echo a; sleep 30", timeout_s=1)
    assert (result["status"], result["stdout"]) == ("timeout", "a\n")


def test_without_checkpoints_a_killed_cell_loses_the_variables(server):
    with server.session(checkpoints=False) as session:
        session.run("before = 1")
        assert session.execute("sum(range(10**13))", timeout_s=1)["variables"] == "lost"
        assert session.value("'before' in dir()") == "False"


def test_top_level_await_works_and_can_be_start_and_interrupt(session):
    assert session.value("import asyncio\nawait asyncio.sleep(0, 5)") == "5"
    result = start_and_interrupt(session, "x = 1\nprint('a')\nawait asyncio.Event().wait()")
    assert (result["status"], result["variables"]) == ("interrupted", "kept")
    assert session.value("await asyncio.sleep(0, x)") == "1"


@pytest.mark.parametrize(
    "code",
    [
        "import os\nos.system('echo a; sleep 500; sleep 500')",
        "%%bash\necho a; sleep 500; sleep 500",
        "!echo a; sleep 500; sleep 500",
        "import subprocess\nsubprocess.run('nohup sleep 500 & echo a; sleep 500', shell=True)",
    ],
)
def test_an_interrupt_ends_a_cells_commands(session, code):
    assert start_and_interrupt(session, code)["status"] == "interrupted"
    wait_until(
        lambda: session.value(LIST_SLEEP_PROCESSES) == "[]", description="the end of every sleep"
    )


def test_an_interrupt_deep_in_libraries_keeps_the_variables(session):
    session.run(
        "import pandas as pd, time\n"
        "def descend(depth):\n"
        "    if depth == 0:\n"
        "        print('bottom')\n"
        "        time.sleep(500)\n"
        "    pd.DataFrame({'a': [1]}).groupby('a').apply(lambda _: descend(depth - 1))"
    )
    result = start_and_interrupt(session, "during = 2\ndescend(100)")
    assert (result["status"], result["variables"]) == ("interrupted", "kept")


@pytest.mark.parametrize(
    "code",
    ["input()", "breakpoint()", "import getpass; getpass.getpass()", "import pdb; pdb.run('1')"],
)
def test_an_input_request_fails_immediately(session, code):
    result = session.execute(code)
    assert result["status"] in ("error", "ok") and result["variables"] == "kept"
    if "pdb" not in code:
        assert result["error"]["name"] == "StdinNotImplementedError"


@pytest.mark.parametrize("code", ["!cat", "import sys; sys.stdin.read()", "%%bash\nread x || true"])
def test_standard_input_is_empty(session, code):
    assert session.run(code)["stdout"] == ""


def test_running_out_of_memory_names_the_limit_and_runs_the_queued_cell(server):
    with server.session(limits={"memory_mb": 256}) as session:
        session.run("before = 1")
        allocating = session.execute("b = []\nwhile True: b.append(b'x' * 2**25)", wait=False)["id"]
        queued = session.execute("before", wait=False)["id"]
        result = session.result(allocating)
        assert result["status"] == "out_of_memory"
        assert "memory_mb is 256" in result["error"]["value"]
        assert get_displays(session.result(queued)) == ["1"]


@pytest.mark.parametrize(
    ("crash", "signal"), [("os.abort()", "SIGABRT"), ("ctypes.string_at(0)", "SIGSEGV")]
)
def test_a_crash_has_the_prints_the_signal_and_the_stack(session, crash, signal):
    result = session.execute(
        f"import os, ctypes\ndef crash_here(): {crash}\nprint('step 3'); crash_here()"
    )
    assert (result["status"], result["stdout"]) == ("crashed", "step 3\n")
    assert signal in result["error"]["value"]
    assert "in crash_here" in "\n".join(result["error"]["traceback"])


@pytest.mark.parametrize(
    ("code", "status"),
    [("exit()", "ok"), ("quit()", "ok"), ("sys.exit(0)", "ok"), ("sys.exit(2)", "error")],
)
def test_exit_ends_only_the_cell(session, code, status):
    result = session.execute(f"import sys\nx = 1\n{code}\nx = 2")
    assert (result["status"], result["variables"], result["stderr"]) == (status, "kept", "")
    assert session.value("x") == "1"


def test_spinning_children_do_not_block_other_calls(server):
    with server.session(limits={"cpus": 0.5}) as session:
        session.upload("a.txt", b"a")
        session.start(
            "!for i in $(seq 16); do (while :; do :; done) & done; echo a; wait", timeout_s=60
        )
        assert session.json("GET")["status"] == "busy"
        assert session.download("a.txt") == b"a"
        assert session.call("DELETE").status_code == 204


def test_a_cell_outlives_its_client(session):
    code = "import os, time\nprint('a')\nwhile not os.path.exists('go'): time.sleep(0.01)\n6 * 7"
    with session.stream("POST", "/execute", json={"code": code}) as response:
        execution = next(read_events(response))[2]["id"]
    session.upload("go", b"")
    assert get_displays(session.result(execution)) == ["42"]


def test_the_idle_timer_does_not_run_during_a_cell_or_an_upload(server):
    def generate_chunks_slowly():
        for _ in range(5):
            time.sleep(0.5)
            yield b"x"

    with server.session(idle_timeout_s=2, retention_s=0) as session:
        session.run("import time; x = 1; time.sleep(5)")
        session.upload("slow", generate_chunks_slowly())
        assert session.value("x, open('slow').read()") == "(1, 'xxxxx')"
