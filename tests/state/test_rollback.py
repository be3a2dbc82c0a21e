"""When a cell kills its kernel, only the changes of that cell are lost."""

import psutil
import pytest
from harness import Server, get_displays, get_notices, wait_until

STATE = """
import random, sqlite3, numpy as np
numbers = (n for n in range(100)); next(numbers)
open('lines.txt', 'w').write(''.join(f'{n}\\n' for n in range(100_000)))
lines = open('lines.txt', 'rb', buffering=0); lines.read(2)
db = sqlite3.connect(':memory:'); db.execute('create table t(a)')
db.execute('insert into t values (1)')
items = [1]; alias = items
random.seed(1); np.random.seed(1)
"""
MUTATION = """
next(numbers); lines.read(5000); db.execute('insert into t values (2)'); items.append(2)
random.random(); np.random.rand(); extra = 1
"""
CHECK = """
assert next(numbers) == 1 and lines.read(2) == b'1\\n'
assert db.execute('select * from t').fetchall() == [(1,)]
assert alias is items and items == [1] and 'extra' not in dir()
assert random.random() == random.Random(1).random()
assert np.random.rand() == np.random.RandomState(1).rand()
"""
# Checkpoints are the only other processes that lead a group in the jail.
CHECKPOINT_HELPERS = """
import os, psutil, threading, time
def list_checkpoints():
    return [p for p in psutil.pids() if p not in (1, os.getpid())
            and os.getpgid(p) == p and psutil.Process(p).status() != 'zombie']
def kill_checkpoints():
    for pid in list_checkpoints(): os.kill(pid, 9)
    while list_checkpoints(): time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("ending", "status", "timeout_s"),
    [
        ("import ctypes; ctypes.string_at(0)", "crashed", 60),
        ("import os; os._exit(3)", "crashed", 60),
        ("import os; os.killpg(0, 9)", "crashed", 60),
        ("arrays = []\nwhile True: arrays.append(np.ones(4_000_000))", "out_of_memory", 60),
        ("sum(range(10**13))", "timeout", 1),
    ],
)
def test_variables_are_exactly_as_the_previous_cell_left_them(server, ending, status, timeout_s):
    with server.session(limits={"memory_mb": 256}) as session:
        session.run(STATE)
        result = session.execute(MUTATION + ending, timeout_s=timeout_s)
        assert (result["status"], result["variables"]) == (status, "rolled_back")
        assert list(get_notices(result)) == ["rolled_back"]
        assert session.run(CHECK)["variables"] == "kept"


def test_files_are_kept_and_listed(session, crash):
    result = crash(session, "open('half.csv', 'w').write('a,b')")
    assert [file["path"] for file in result["files"]] == ["half.csv"]
    assert session.download("half.csv") == b"a,b"


def test_queued_cells_each_start_from_the_last_successful_cell(session):
    session.run("import os; done = []")
    cells = [f"done.append({n})" + ("; os.abort()" if n % 3 else "") for n in range(12)]
    queued = [session.execute(cell, wait=False)["id"] for cell in cells]
    results = [session.result(each) for each in queued]
    assert [result["variables"] for result in results] == ["kept", "rolled_back", "rolled_back"] * 4
    assert [result["execution_count"] for result in results] == list(range(2, 14))
    assert session.value("done") == "[0, 3, 6, 9]"


def test_a_hundred_rollbacks_leave_no_process_thread_descriptor_or_memory(own_server, crash):
    session = own_server.session()
    session.run("import os, sys, inspect; count = 0")

    def measure_resources():
        counts = "[len(os.listdir(f'/proc/self/{each}')) for each in ('fd', 'task')]"
        kernel_state = session.value(f"{counts}, len(inspect.stack(0)), os.listdir('/run')")
        # The kernel's RSS, because the session's usage depends on how many checkpoints exist.
        rss_kib = int(
            session.value("int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0])")
        )
        descriptor_count = psutil.Process(own_server.process.pid).num_fds()
        return kernel_state, len(own_server.list_descendants()), descriptor_count, rss_kib

    for index in range(110):
        session.run("count += 1")
        crash(session, "count = -1")
        if index == 9:
            before = measure_resources()
    after = measure_resources()
    assert session.value("count") == "110"
    assert after[0] == before[0]
    # A checkpoint may be starting or exiting.
    assert after[1] <= before[1] + 2 and after[2] <= before[2] + 2
    assert after[3] <= before[3] + 2048


def test_without_checkpoints_the_loss_is_reported(server, crash):
    with server.session(checkpoints=False) as session:
        session.run("x = 1")
        assert "variables_lost" in get_notices(crash(session, variables="lost"))
        assert session.value("'x' in dir()") == "False"


def test_a_kernel_killed_between_cells_keeps_its_variables(session, await_event):
    session.run("import os; x = (n for n in [1, 2])")
    session.run("os.system(f'(until [ -e go ]; do sleep 0.02; done; kill -9 {os.getpid()}) &')")
    session.json("GET", "/variables")  # The response follows the checkpoint.
    session.upload("go", b"")
    await_event(session, "kernel_replaced")
    result = session.run("next(x)")
    assert (get_displays(result), result["variables"]) == (["1"], "kept")
    assert "SIGKILL" in get_notices(result)["kernel_replaced"]


def test_a_kernel_that_dies_before_its_checkpoint_reports_that_the_last_cell_is_lost(session):
    session.run("import os, sys; x = 1")
    # Listing the descriptors is the first step of a checkpoint.
    session.run(
        "x = 2; sys.addaudithook(lambda _, args: args == ('/proc/self/fd',) and os.abort())"
    )
    result = session.run("x")
    assert (get_displays(result), result["variables"]) == (["1"], "restored")
    assert "what that cell did to variables is gone" in get_notices(result)["kernel_replaced"]
    assert session.run("x")["variables"] == "kept"


def test_a_cell_that_kills_its_checkpoint(session, crash):
    session.run(CHECKPOINT_HELPERS + "x = 1")
    result = session.execute("x = 2; kill_checkpoints(); time.sleep(0.2); 1/0", keep="on_success")
    assert result["variables"] == "kept" and "not_rolled_back" in get_notices(result)
    session.run("x = 3; kill_checkpoints()")
    assert session.call("POST", "/undo").status_code == 409
    crash(session, "x = 4")
    assert session.value("x") == "3"
    crash(session, "kill_checkpoints()", variables="lost")
    assert session.value("'x' in dir()") == "False"


def test_a_checkpoint_killed_between_cells_is_taken_again(session, crash):
    session.run(CHECKPOINT_HELPERS)
    session.run(
        "def kill_on_request():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    kill_checkpoints(); open('done', 'w').close()\n"
        "x = 1; threading.Thread(target=kill_on_request).start()"
    )
    session.json("GET", "/variables")
    session.upload("go", b"")
    wait_until(lambda: session.call("GET", "/files/done").is_success)
    crash(session, "x = 2")
    assert session.value("x") == "1"


def test_signals_neither_thaw_nor_kill_a_checkpoint(session, crash):
    session.run(CHECKPOINT_HELPERS + "import signal; x = 1")
    session.run(
        """
x = 2
assert list_checkpoints()
for pid in list_checkpoints():
    for number in set(range(1, signal.NSIG)) - {signal.SIGKILL, signal.SIGSTOP}:
        os.kill(pid, number)
"""
    )
    assert session.json("POST", "/undo")["variables"] == "rolled_back"
    crash(session, "x = 3")
    assert session.value("x") == "1"


def test_a_stopped_checkpoint_can_still_be_thawed(session):
    session.run(CHECKPOINT_HELPERS + "import signal; x = 1")
    session.run("x = 2\nfor pid in list_checkpoints(): os.kill(pid, signal.SIGSTOP)")
    assert session.json("POST", "/undo")["variables"] == "rolled_back"
    assert session.value("x") == "1"


def test_a_checkpoint_runs_no_fork_hook_and_no_reducer(session, crash):
    session.run(
        """
import os
def record_call(*_): open('called', 'w').close()
os.register_at_fork(before=record_call, after_in_parent=record_call, after_in_child=record_call)
class Recorder:
    __reduce__ = record_call
recorder = Recorder()
"""
    )
    crash(session)
    assert session.value("os.path.exists('called')") == "False"


@pytest.mark.parametrize("disturbance", ["rollback", "fork"])
def test_copies_of_a_kernel_draw_different_random_bytes(session, fork, disturbance):
    session.run("import ssl; ssl.RAND_bytes(16)")
    draw = "ssl.RAND_bytes(16)"
    if disturbance == "fork":
        values = [each.value(draw) for each in (*fork(session, 2)[0], session)]
    else:
        values = [session.value(draw, keep="never") for _ in range(3)]
    assert len(set(values)) == 3


def test_a_threads_event_loop_continues_where_the_pid_changes(crash):
    with Server("--pool", "0", "--isolation", "none") as server, server.session() as session:
        session.run(
            "import asyncio, threading; loop = asyncio.new_event_loop()\n"
            "threading.Thread(target=loop.run_forever).start()\n"
            "def sleep_in_loop():\n"
            "    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, 5), loop).result(20)\n"
            "sleep_in_loop()"
        )
        assert "os.getpid() (" in get_notices(crash(session))["restored_differently"]
        assert session.value("sleep_in_loop()") == "5"


def test_waiting_for_any_child_does_not_see_checkpoints(session):
    session.run("import os")
    session.run(
        """
started = {os.spawnlp(os.P_NOWAIT, 'true', 'true') for _ in range(3)}
reaped = set()
try:
    while True: reaped.add(os.wait()[0])
except ChildProcessError:
    assert reaped == started
""",
        timeout_s=20,
    )


def test_each_kernel_of_a_session_has_its_own_checkpoints(session, crash):
    other = {"kernel_id": session.json("POST", "/kernels")["id"]}
    session.run("x = 'main'")
    session.run("x = 'other'", **other)
    crash(session, "x = 0", **other)
    crash(session, "x = 0")
    assert (session.value("x"), session.value("x", **other)) == ("'main'", "'other'")
    session.json("POST", "/hibernate")
    assert (session.value("x", **other), session.value("x")) == ("'other'", "'main'")
