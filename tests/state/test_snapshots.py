"""Hibernation, forks and named snapshots: from an image, and from the fallback pickle."""

import contextlib
import os

import psutil
import pytest
from harness import Server, Session, get_displays, get_error_message, get_notices

STATE = """
import os, random, numpy as np, pandas as pd, xml.dom.minidom
from dataclasses import dataclass
rate = 2
def scale(n): return n * rate
@dataclass
class Point:
    x: int
point = Point(1); points = [point]; alias = points
grid = np.arange(100_000.0); view = grid[10:]
frame = pd.DataFrame({'city': ['東京', 'Oslo'], 'n': [1, 2]})
numbers = (n for n in range(3))
os.makedirs('out'); os.chdir('out'); open('note.txt', 'w').write('kept')
os.environ['STAGE'] = 'two'
import sys; sys.path.insert(0, '/home/user/lib'); path = sys.path[:]
random.seed(5); np.random.seed(5)
"""
PICKLABLE_CHECK = """
rate = 3; assert scale(2) == 6
assert alias is points and points[0] is point and point == Point(1)
view[0] = -1; assert grid[10] == -1
assert frame.city.tolist() == ['東京', 'Oslo'] and xml.dom.minidom.parseString('<a/>')
assert os.getcwd() == '/home/user/out' and open('note.txt').read() == 'kept'
assert (os.environ['STAGE'], os.environ['GIVEN']) == ('two', 'yes')
assert random.random() == random.Random(5).random()
assert np.random.rand() == np.random.RandomState(5).rand()
"""
CHECK = PICKLABLE_CHECK + "assert next(numbers) == 0 and sys.path == path\n"


@pytest.fixture
def populated(server):
    with server.session(env={"GIVEN": "yes"}) as session:
        session.run(STATE)
        yield session


def get_skipped_names(response):
    return [loss["name"] for loss in response["skipped"]]


def get_session_directory(session):
    return session.server.data_dir / "sessions" / session.id


def test_hibernation_frees_everything_and_the_next_cell_wakes_it(populated):
    response = populated.json("POST", "/hibernate")
    assert (response["status"], response["usage"], response["skipped"]) == ("hibernated", None, [])
    assert populated.download("out/note.txt") == b"kept"
    result = populated.run(CHECK)
    assert (result["variables"], result["execution_count"]) == ("kept", 2)
    assert list(get_notices(result)) == ["woken"]


def test_without_its_image_a_session_is_rebuilt_from_the_pickle(populated, hibernate_to_pickle):
    populated.run(
        "import threading; threading.Thread(target=threading.Event().wait, name='poller').start()"
    )
    hibernate_to_pickle(populated)
    result = populated.run(
        PICKLABLE_CHECK + "assert 'numbers' not in dir() and sys.path == list(dict.fromkeys(path))"
    )
    assert (result["variables"], result["execution_count"]) == ("restored", 3)
    notices = get_notices(result)
    assert list(notices) == ["woken", "restored", "not_restored"]
    assert "may differ" in notices["restored"]
    assert "generator" in notices["not_restored"] and "thread poller" in notices["not_restored"]
    assert populated.run("1")["variables"] == "kept"


def test_many_dicts_and_an_exception_that_cannot_be_unpickled_survive(session):
    session.run(
        """
class RowError(Exception):
    def __init__(self, row, column): super().__init__(f'{row}:{column}')
rows = [{'index': index} for index in range(450_000)]; error = RowError(1, 2)
"""
    )
    assert session.json("POST", "/hibernate")["skipped"] == []
    result = session.run("len(rows), rows[-1], str(error)")
    assert get_displays(result) == ["(450000, {'index': 449999}, '1:2')"]
    assert (result["variables"], list(get_notices(result))) == ("kept", ["woken"])


def test_forks_are_independent_and_outlive_their_parent(populated, fork):
    (first, second), skipped = fork(populated, 2)
    assert skipped == {}
    assert populated.value("next(numbers)") == "0"
    populated.call("DELETE")
    first.run(CHECK + "grid[:] = 0; open('note.txt', 'w').write('changed')")
    assert second.value("float(grid[-1])") == "99999.0"
    second.run(CHECK)
    pid_namespace = "os.readlink('/proc/self/ns/pid')"
    assert first.value(pid_namespace) != second.value(pid_namespace)


def test_a_hibernated_session_is_forked_without_waking(populated, fork):
    populated.json("POST", "/hibernate")
    (copy,), skipped = fork(populated)
    assert skipped == {} and populated.json("GET")["status"] == "hibernated"
    copy.run(CHECK)


def test_a_named_snapshot_starts_sessions_until_it_is_deleted(server, populated):
    snapshot = populated.json("POST", "/snapshots", name="清洗后")
    assert snapshot["skipped"] == []
    populated.call("DELETE")
    for key in (snapshot["id"], "清洗后"):
        with server.session(snapshot=key) as session:
            assert "skipped" not in session.created
            session.run(CHECK)
    with server.session(snapshot=snapshot["id"]) as session:
        assert server.http.delete(f"/v1/snapshots/{snapshot['id']}").is_success
        session.json("POST", "/hibernate")
        session.run(CHECK)
    get_error_message(server.http.post("/v1/sessions", json={"snapshot": snapshot["id"]}), 404)


def test_forks_share_numeric_and_arrow_buffers(session, fork):
    session.run(
        "import numpy as np, pandas as pd, pyarrow as pa\n"
        "frame = pd.DataFrame(np.ones((3_000_000, 4)))\n"
        "table = pa.table({'a': np.ones(12_000_000)})"
    )
    forks, _ = fork(session, 3)
    for each in forks:
        total = "float(frame.values.sum() + table['a'].chunk(0).to_numpy().sum())"
        assert each.value(total) == "24000000.0"
        assert each.json("GET")["usage"]["memory_mb"] < 80


def test_a_background_process_is_named_and_ended(server, session):
    session.run("import os; os.system('sleep 6543 &')")
    (name,) = get_skipped_names(session.json("POST", "/hibernate"))
    assert name.startswith("process ") and name.endswith(" sleep")
    for process in server.list_descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "6543" not in process.cmdline()
    assert name in get_notices(session.run("1"))["not_restored"]


def test_a_variable_that_crashes_the_pickler_is_missing_only_from_the_pickle(
    session, hibernate_to_pickle
):
    session.run(
        "import os\nclass Aborting:\n    def __reduce__(self): os.abort()\n"
        "before = 1; aborting = Aborting(); after = 2"
    )
    assert session.json("POST", "/hibernate")["skipped"] == []
    result = session.run("type(aborting).__name__")
    assert (get_displays(result), list(get_notices(result))) == (["'Aborting'"], ["woken"])
    hibernate_to_pickle(session)
    result = session.run("before, after")
    assert get_displays(result) == ["(1, 2)"]
    assert "aborting (" in get_notices(result)["not_restored"]


def test_an_unchanged_session_is_not_saved_again(session):
    directory = get_session_directory(session)

    def get_modification_times():
        paths = ("images/main.image", "snapshots/main.variables")
        return [(directory / path).stat().st_mtime_ns for path in paths]

    session.run("x = 1")
    session.json("POST", "/hibernate")
    expected = get_modification_times()
    assert session.json("GET", "/variables")["variables"][0]["name"] == "x"
    session.json("POST", "/hibernate")
    assert get_modification_times() == expected
    session.run("x = 2")
    session.json("POST", "/hibernate")
    assert session.value("x") == "2" and os.listdir(directory / "snapshots") == ["main.stale"]


def load_backup_pickle(session, result):
    session.run(get_notices(result)["snapshot_set_aside"].partition("run: ")[2])


def test_what_no_longer_unpickles_is_named_and_not_overwritten(session, hibernate_to_pickle):
    session.upload("shapes.py", b"class Square: pass")
    session.run("from shapes import Square; square = Square(); other = 1")
    hibernate_to_pickle(session)
    session.call("DELETE", "/files/shapes.py")
    result = session.run("other")
    assert (get_displays(result), result["variables"]) == (["1"], "restored")
    assert "square (no longer loads" in get_notices(result)["not_restored"]
    session.json("POST", "/hibernate")
    session.upload("shapes.py", b"class Square: pass")
    load_backup_pickle(session, result)
    assert session.value("type(square).__name__") == "'Square'"


def test_a_snapshot_that_exceeds_the_memory_limit_is_kept_as_a_backup(session):
    session.run("text = 'x' * 200_000_000")
    session.json("POST", "/hibernate")
    session.json("PATCH", limits={"memory_mb": 128})
    result = session.run("'text' in dir()")
    assert (get_displays(result), result["variables"]) == (["False"], "lost")
    assert "memory_mb of 128" in get_notices(result)["variables_lost"]
    session.json("POST", "/hibernate")
    session.json("PATCH", limits={"memory_mb": 1024})
    load_backup_pickle(session, result)
    assert session.value("len(text)") == "200000000"


def test_a_restart_clears_the_snapshot_too(session):
    session.run("x = 1")
    session.json("POST", "/hibernate")
    session.json("POST", "/restart")
    session.json("POST", "/hibernate")
    assert session.value("'x' in dir()") == "False"


def test_a_fork_has_every_kernel(session, fork):
    other = {"kernel_id": session.json("POST", "/kernels")["id"]}
    session.run("x = 'other'", **other)
    (copy,), _ = fork(session)
    assert (copy.value("x", **other), copy.value("'x' in dir()")) == ("'other'", "False")


@pytest.mark.parametrize("count", [0, 65])
def test_the_number_of_forks_is_limited(session, count):
    assert "count" in get_error_message(session.call("POST", "/fork", json={"count": count}), 400)


def test_a_fork_without_isolation_writes_to_its_own_workspace():
    with Server("--isolation", "none", "--pool", "0") as server:
        parent = server.session()
        parent.run("import os; os.mkdir('out'); os.chdir('out')")
        child = Session(server, parent.json("POST", "/fork")["sessions"][0])
        child.run("open('note.txt', 'w').write('child')")
        assert child.download("out/note.txt") == b"child"
        assert parent.call("GET", "/files/out/note.txt").status_code == 404
