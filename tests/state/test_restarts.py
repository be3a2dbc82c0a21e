"""Sessions outlive the server process."""

import re
import signal
import time
from pathlib import Path

import httpx
import psutil
import pytest
from harness import Server, get_displays, get_error_message, get_notices, wait_until

SECRET = "the-value-of-a-secret"
# A pickle cannot hold a generator, so only an image brings this one back.
COUNTER_CODE = "counter = (number for number in range(100)); next(counter)"
SLOW_WRITE_CONFIG = """
pool = 0
environment.preload = []
capacity.idle_write_mb_per_s = 1
"""


def stop_and_check_cleanup(server, signal_number):
    """Stops `server`, and asserts that none of its processes and mounts remain."""
    processes = server.list_descendants()
    server.stop(signal_number)

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, processes)), description="the exit of every process")
    assert str(server.data_dir) not in Path("/proc/self/mountinfo").read_text()


def get_images_path(session):
    return session.server.data_dir / "sessions" / session.id / "images"


def read_image_files(session):
    """The content of each file of the session's finished images, except the template's layer."""
    paths = get_images_path(session).glob("main.*/*")
    return {path.name: path.read_bytes() for path in paths if path.suffix != ".base"}


def list_lost_executions(result):
    """The (execution count, ID) of each execution that the `stale_snapshot` notice names."""
    pairs = re.findall(r"(\d+) \(([\w-]+)\)", get_notices(result)["stale_snapshot"])
    return [(int(count), execution_id) for count, execution_id in pairs]


def test_a_graceful_stop_hibernates_every_session(own_server):
    idle = own_server.session(secrets={"KEY": SECRET}, metadata={"user": "7"})
    busy, unused = own_server.session(), own_server.session()
    expired = own_server.session(idle_timeout_s=0.1, retention_s=0)
    first_id = idle.run(
        f"import os; x = len(os.environ['KEY']); print(os.environ['KEY']); {COUNTER_CODE}"
    )["id"]
    idle.json("POST", "/snapshots", name="base")
    running_id = busy.start(f"import time; {COUNTER_CODE}; print('running'); time.sleep(600)")
    wait_until(lambda: expired.call("GET").status_code == 410)
    stop_and_check_cleanup(own_server, signal.SIGTERM)
    assert own_server.find_files_containing(SECRET) == []

    own_server.start()
    description = own_server.client(idle.token).get(idle.path).json()
    assert (description["status"], description["metadata"]) == ("hibernated", {"user": "7"})
    result = idle.run("next(counter), 'KEY' in os.environ")
    assert (get_displays(result), result["variables"]) == (["(1, False)"], "kept")
    assert list(get_notices(result)) == ["woken", "secrets_lost"]
    assert idle.result(first_id)["status"] == "ok" and result["execution_count"] == 2
    assert (busy.result(running_id)["status"], busy.value("next(counter)")) == ("interrupted", "1")
    assert unused.run("1")["variables"] == "kept"
    assert own_server.session(snapshot="base").value("x") == str(len(SECRET))
    get_error_message(expired.call("GET"), 410)


def test_after_a_kill_idle_sessions_are_exact_and_lost_executions_are_named(own_server):
    idle, changed = own_server.session(), own_server.session()
    for session in (idle, changed):
        session.run(COUNTER_CODE)
    for session in (idle, changed):
        wait_until((get_images_path(session) / "main.image").exists, description="the idle image")
    lost_results = [changed.run(f"next(counter); open('a', 'w').write('{n}')") for n in (1, 2)]
    stop_and_check_cleanup(own_server, signal.SIGKILL)
    # The notices must survive a server that stops before it has delivered them.
    own_server.start().stop()
    own_server.start()

    result = idle.run("next(counter)")
    assert (get_displays(result), result["variables"]) == (["1"], "kept")
    assert list(get_notices(result)) == ["woken"]
    result = changed.run("next(counter)")
    assert (get_displays(result), result["variables"]) == (["1"], "restored")
    assert list_lost_executions(result) == [
        (lost["execution_count"], lost["id"]) for lost in lost_results
    ]
    assert changed.download("a") == b"2"


def test_after_a_kill_sessions_have_their_files_and_their_last_saved_state(own_server):
    hibernated, hibernating, unsaved = (own_server.session() for _ in range(3))
    for session in (hibernated, hibernating):
        session.run(COUNTER_CODE)
        session.json("POST", "/hibernate")
    lost_id = hibernating.run(
        "import time\nclass Slow:\n"
        "    def __reduce__(self): open('pickling', 'w').close(); time.sleep(600)\n"
        "next(counter); x = bytes(5_000_000); slow = Slow()"
    )["id"]
    unsaved.run("x = 2; open('a', 'w').write('latest')")
    with pytest.raises(httpx.ReadTimeout):
        hibernating.call("POST", "/hibernate", timeout=0.2)
    wait_until(lambda: hibernating.call("GET", "/files/pickling").is_success)
    stop_and_check_cleanup(own_server, signal.SIGKILL)
    own_server.start()

    result = hibernating.run("next(counter)")
    assert (get_displays(result), result["variables"]) == (["1"], "restored")
    assert list_lost_executions(result) == [(2, lost_id)]
    assert list(get_notices(hibernated.run("assert next(counter) == 1"))) == ["woken"]
    assert unsaved.run("1")["variables"] == "lost"
    assert unsaved.download("a") == b"latest"
    assert list(own_server.data_dir.glob("sessions/*/snapshots/.tmp*")) == []


def test_an_unfinished_image_delays_no_cell_and_leaves_the_previous_image_intact():
    with Server(config=SLOW_WRITE_CONFIG) as server:
        sessions = killed, interrupted = server.session(), server.session()
        for session in sessions:
            session.run(COUNTER_CODE)
            session.json("POST", "/hibernate")
        previous_files = [read_image_files(session) for session in sessions]
        # Random bytes do not compress, so each write would take at least 60 s.
        code = "import os; data = os.urandom(60 << 20); next(counter)"
        lost_ids = [session.run(code)["id"] for session in sessions]

        def is_writing_image(session):
            layers = get_images_path(session).glob(".tmp*/unfinished")
            return any(path.stat().st_size > 0 for path in layers)

        wait_until(lambda: all(map(is_writing_image, sessions)), 60, "the start of both writes")
        start_time = time.monotonic()
        assert interrupted.value("next(counter), len(data) >> 20") == "(2, 60)"
        assert time.monotonic() - start_time < 2
        assert is_writing_image(killed)
        server.stop(signal.SIGKILL)
        server.start()

        assert [read_image_files(session) for session in sessions] == previous_files
        assert list(server.data_dir.glob("sessions/*/images/.tmp*")) == []
        for session, lost_id in zip(sessions, lost_ids, strict=True):
            result = session.run("next(counter), 'data' in globals()")
            assert get_displays(result) == ["(1, False)"]
            assert list_lost_executions(result)[0] == (2, lost_id)


def test_after_a_kill_no_cell_runs_twice_and_no_execution_count_repeats(own_server):
    session = own_server.session()

    def send_cell(key, last_statement, **options):
        code = f"open('runs', 'a').write({key!r}); print(1); {last_statement}"
        headers = {"Idempotency-Key": key}
        return session.call("POST", "/execute", json={"code": code, **options}, headers=headers)

    cells = {"a": "pass", "b": "import time; time.sleep(600)", "c": "pass"}
    session.run("pass")
    ids = [send_cell(key, statement, wait=False).json()["id"] for key, statement in cells.items()]
    wait_until(lambda: session.json("GET", f"/executions/{ids[1]}")["stdout"])
    own_server.stop(signal.SIGKILL)
    own_server.start()

    retried = [send_cell(key, statement, timeout_s=1).json() for key, statement in cells.items()]
    assert [result["id"] for result in retried] == ids
    assert [result["status"] for result in retried] == ["ok", "crashed", "crashed"]
    assert retried[1]["error"]["name"] == "ServerStopped"
    assert session.download("runs") == b"ab"
    assert [entry["id"] for entry in session.json("GET", "/executions")["executions"][1:]] == ids
    assert session.run("pass")["execution_count"] == 4


def test_the_history_keeps_its_order_when_only_some_cells_have_keys(own_server):
    session = own_server.session()
    blocking_code = "import os, time\nwhile not os.path.exists('release'): time.sleep(0.01)"
    body = {"code": blocking_code, "wait": False}
    ids = [
        session.call("POST", "/execute", json=body, headers=headers).json()["id"]
        for headers in ({}, {"Idempotency-Key": "a"}, {}, {"Idempotency-Key": "b"})
    ]
    session.upload("release", b"")
    session.result(ids[-1])
    own_server.stop()
    own_server.start()
    assert [entry["id"] for entry in session.json("GET", "/executions")["executions"]] == ids


def test_a_full_disk_leaves_the_previous_image_intact(own_server):
    session = own_server.session()
    session.run(COUNTER_CODE)
    own_server.stop()
    previous_files = read_image_files(session)
    config_path = own_server.directory / "config.toml"
    config_path.write_text("[capacity]\ndisk_reserve_mb = 1_000_000_000\n")
    own_server.start()
    lost_id = session.run("next(counter)")["id"]
    wait_until(lambda: "cannot write the image of an idle kernel" in own_server.log)
    for route in ("/hibernate", "/snapshots"):
        assert "no room" in get_error_message(session.call("POST", route), 507)
    assert session.value("next(counter)") == "2"
    assert [path.name for path in get_images_path(session).iterdir()] == ["main.stale"]
    assert read_image_files(session) == previous_files
    # After SIGTERM the server would use the reserve to save the session.
    own_server.stop(signal.SIGKILL)

    config_path.write_text("")
    own_server.start()
    result = session.run("next(counter)")
    assert get_displays(result) == ["1"] and list_lost_executions(result)[0] == (2, lost_id)
    assert own_server.http.get("/v1/snapshots").json()["snapshots"] == []


def test_a_graceful_stop_saves_sessions_into_the_disk_reserve(own_server):
    session = own_server.session()
    session.run(COUNTER_CODE)
    own_server.stop()
    (own_server.directory / "config.toml").write_text("capacity.disk_reserve_mb = 1_000_000_000")
    own_server.start()
    session.run("next(counter)")
    own_server.stop()
    own_server.start()
    result = session.run("next(counter)")
    assert (get_displays(result), result["variables"]) == (["2"], "kept")
