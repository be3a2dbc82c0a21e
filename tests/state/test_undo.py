"""Rolling back on request."""

import pytest
from harness import get_displays, get_error_message, get_notices


def test_undo_reverts_the_last_cell_once(session):
    first_id = session.run("rows = [1]")["id"]
    last_id = session.run("rows.append(2)")["id"]
    assert last_id in get_error_message(
        session.call("POST", "/undo", json={"execution_id": first_id}), 409
    )
    undone = session.json("POST", "/undo", execution_id=last_id)
    assert (undone["execution_id"], undone["variables"]) == (last_id, "rolled_back")
    assert "already undone" in get_error_message(session.call("POST", "/undo"), 409)
    assert session.value("rows") == "[1]"


def test_the_first_cell_can_be_undone(session):
    session.run("x = 1")
    session.json("POST", "/undo")
    assert session.value("'x' in dir()") == "False"


def test_undo_after_a_crash_does_not_revert_the_previous_cell(session, crash):
    session.run("x = 1")
    session.run("x = 2")
    crash(session)
    get_error_message(session.call("POST", "/undo"), 409)
    assert session.value("x") == "2"


def test_the_first_cell_after_waking_can_be_undone(session):
    session.run("x = 1")
    session.json("POST", "/hibernate")
    get_error_message(session.call("POST", "/undo"), 409)
    session.run("x = 2")
    session.json("POST", "/undo")
    assert session.value("x") == "1"


@pytest.mark.parametrize(
    ("keep", "ending", "variables", "rows"),
    [
        ("always", "1/0", "kept", "[1]"),
        ("on_success", "1/0", "rolled_back", "[]"),
        ("on_success", "pass", "kept", "[1]"),
        ("never", "pass", "rolled_back", "[]"),
    ],
)
def test_keep_selects_which_cells_are_rolled_back(session, keep, ending, variables, rows):
    session.run("rows = []")
    result = session.execute(f"rows.append(1); print('ran'); {ending}", keep=keep)
    assert (result["variables"], result["stdout"]) == (variables, "ran\n")
    assert session.value("rows") == rows


def test_a_rollback_keeps_settings_that_changed_since(session, crash):
    session.run("import os; x = 1")
    session.json("PATCH", env={"STAGE": "two"})
    crash(session)
    assert session.value("x, os.environ['STAGE']") == "(1, 'two')"


def test_without_checkpoints_a_rollback_request_is_rejected(server):
    with server.session(checkpoints=False) as session:
        cell = {"code": "x = 1", "keep": "on_success"}
        assert "keep" in get_error_message(session.call("POST", "/execute", json=cell), 400)
        assert "no checkpoints" in get_error_message(session.call("POST", "/undo"), 409)


def test_undo_is_exact_with_a_native_thread_and_a_variable_that_cannot_be_pickled(session):
    session.run(
        """
import ctypes, os
libc = ctypes.CDLL(None)
semaphore = (ctypes.c_long * 4)(); libc.sem_init(semaphore, 0, 0)
libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sem_wait, semaphore)
class ExitsWhenPickled:
    def __reduce__(self): os._exit(1)
unpicklable = ExitsWhenPickled(); numbers = (n for n in [1, 2])
thread_ids = set(os.listdir('/proc/self/task'))
"""
    )
    session.run("next(numbers)")
    undone = session.json("POST", "/undo")
    assert (undone["variables"], list(get_notices(undone))) == ("rolled_back", ["rolled_back"])
    result = session.run("next(numbers), thread_ids == set(os.listdir('/proc/self/task'))")
    assert (get_displays(result), result["variables"]) == (["(1, True)"], "kept")
