"""Events between cells, and concurrent requests."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server, get_displays, get_notices, wait_until

WAIT_FOR_FILE = "import os, time; print(1)\nwhile not os.path.exists('go'): time.sleep(0.01)"
KILL_AFTER_DELAY = (
    "import os, subprocess; subprocess.Popen(f'sleep 0.5; kill -9 {os.getpid()}', shell=True)"
)


def define_load_hook(session, code):
    """Defines `x`, and a variable that runs `code` when it is unpickled."""
    session.run(f"class Hook:\n    def __reduce__(self): return exec, ({code!r},)")
    session.run("hook = Hook(); x = 1")


def test_a_threads_error_does_not_fail_a_later_cell(session):
    session.run(
        "import threading\nclass Bad:\n    def __repr__(self): raise ValueError('old')\n"
        "thread = threading.Timer(0.2, lambda: display(Bad())); thread.start()"
    )
    result = session.run("thread.join(); x = 1", keep="on_success")
    assert "ValueError" in result["stderr"]
    assert session.value("x") == "1"


def test_a_kernel_added_while_a_hibernation_waits_keeps_its_variables(session):
    session.json("POST", "/kernels")
    session.start(WAIT_FOR_FILE)
    with ThreadPoolExecutor(1) as background:
        hibernation = background.submit(session.json, "POST", "/hibernate")
        added = session.json("POST", "/kernels")["id"]
        session.run("y = 1", kernel_id=added)
        session.upload("go", b"")
        hibernation.result()
    assert session.value("y", kernel_id=added) == "1"


def test_a_loss_between_cells_is_reported_by_the_next_server(await_event):
    with Server(config="pool = 0\nenvironment.preload = []") as server:
        session = server.session(checkpoints=False)
        session.run(f"x = 1; {KILL_AFTER_DELAY}")
        await_event(session, "kernel_replaced")
        server.stop()
        server.start()
        result = session.execute("x")
        assert (result["variables"], "variables_lost" in get_notices(result)) == ("lost", True)


def test_prefaulting_between_cells_has_no_visible_effect(session):
    session.run(
        "seen = []; get_ipython().events.register('pre_execute', lambda: seen.append(1)); 7"
    )
    time.sleep(0.3)
    assert session.value("len(seen), _, len(In)") == "(1, 7, 3)"


def test_a_cell_cancelled_during_a_wake_does_not_run(session, await_event, hibernate_to_pickle):
    define_load_hook(session, f"open('waking', 'w').close(); {WAIT_FOR_FILE}")
    hibernate_to_pickle(session)
    execution = session.execute("x = 2", wait=False)["id"]
    wait_until(lambda: session.call("GET", "/files/waking").is_success)
    with ThreadPoolExecutor(1) as background:
        background.submit(session.json, "POST", f"/executions/{execution}/cancel")
        await_event(session, "cancelled")
        session.upload("go", b"")
    cancelled = session.result(execution)
    assert (cancelled["status"], cancelled["execution_count"]) == ("interrupted", None)
    result = session.run("x")
    assert (get_displays(result), result["variables"]) == (["1"], "restored")


@pytest.mark.parametrize(("source", "variables"), [("image", "kept"), ("pickle", "restored")])
def test_a_kernel_that_dies_just_after_a_wake_is_restored_again(
    server, await_event, hibernate_to_pickle, source, variables
):
    write_pid = "import os; open('pid', 'w').write(str(os.getpid()))"
    with server.session(checkpoints=False) as session:
        # An image keeps the PID. A pickle is loaded by a new process, in which the hook runs.
        session.run(write_pid)
        define_load_hook(session, write_pid)
        if source == "image":
            session.json("POST", "/hibernate")
        else:
            hibernate_to_pickle(session)
        session.json("GET", "/variables")
        assert session.json("POST", "/commands", command="kill -9 $(cat pid)")["status"] == "ok"
        await_event(session, "kernel_replaced")
        result = session.execute("x")
        assert (get_displays(result), result["variables"]) == (["1"], variables)


APPEND_ONCE = {
    "task": """
async def append_once():
    while not os.path.exists('go'): await asyncio.sleep(0.01)
    with open('log', 'a') as file: file.write('row;')
background = asyncio.ensure_future(append_once())
""",
    "thread": """
def append_once():
    while not os.path.exists('go'): time.sleep(0.01)
    with open('log', 'a') as file: file.write('row;')
    threading.Event().wait()
threading.Thread(target=append_once).start()
""",
}


@pytest.mark.parametrize("runner", APPEND_ONCE)
def test_a_rollback_does_not_repeat_what_ran_between_cells(session, crash, runner):
    session.run("import asyncio, os, threading, time" + APPEND_ONCE[runner])
    session.json("GET", "/variables")  # The response follows the checkpoint.
    session.upload("go", b"")
    wait_until(lambda: session.call("GET", "/files/log").content == b"row;")
    crash(session)
    session.run("await asyncio.sleep(0.2)")
    assert session.download("log") == b"row;"


def test_a_thread_that_crashes_every_thawed_kernel_is_ended_and_named(session, await_event):
    session.run(
        """
import ctypes, os, threading, time
def crash_on_request():
    while not os.path.exists('go'): time.sleep(0.01)
    ctypes.string_at(0)
crasher = threading.Thread(target=crash_on_request, name='crasher'); crasher.start()
numbers = (n for n in [1, 2])
"""
    )
    session.json("GET", "/variables")  # The response follows the checkpoint.
    session.upload("go", b"")
    await_event(session, "kernel_replaced")
    result = session.execute("crasher.join(20); next(numbers), crasher.is_alive()")
    assert (get_displays(result), result["variables"]) == (["(1, False)"], "kept"), result
    assert "thread crasher (it was ended" in get_notices(result)["not_restored"]
