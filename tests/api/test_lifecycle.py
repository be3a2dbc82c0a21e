"""A failed or interrupted operation leaves a session as it was, and is reported."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
from harness import Server, Session, get_error_message, get_notices, wait_until

CONFIG = "pool = 0\nenvironment.preload = []\n"
FULL_DISK = "capacity.disk_reserve_mb = 1_000_000_000\n"


@pytest.fixture(scope="module")
def server():
    with Server(config=CONFIG) as server:
        yield server


@pytest.fixture
def own_server():
    with Server(config=CONFIG) as server:
        yield server


def restart_server(server, extra_config="", how=signal.SIGTERM):
    server.stop(how)
    (server.directory / "config.toml").write_text(CONFIG + extra_config)
    server.start()


def get_directory(session):
    return session.server.data_dir / "sessions" / session.id


def list_session_ids(server):
    return [entry["id"] for entry in server.http.get("/v1/sessions").json()["sessions"]]


def fork_session(session):
    return Session(session.server, session.json("POST", "/fork")["sessions"][0])


def test_sigterm_saves_variables_into_the_disk_reserve(own_server):
    session = own_server.session()
    restart_server(own_server, FULL_DISK)
    session.run("x = 42")
    assert session.call("POST", "/hibernate").status_code == 507
    restart_server(own_server, FULL_DISK)
    assert session.value("x") == "42"


def test_a_failed_save_at_sigterm_is_logged_and_exits_non_zero(own_server):
    failing, healthy = own_server.session(), own_server.session()
    for session in (failing, healthy):
        session.run("x = 42")
    # An image cannot be created under a file, and rename(2) cannot replace a directory with a file.
    images = get_directory(failing) / "images"
    shutil.rmtree(images, ignore_errors=True)
    images.touch()
    (get_directory(failing) / "snapshots/main.variables").mkdir()
    own_server.stop(expected_code=1)
    assert failing.id in own_server.log and healthy.id not in own_server.log
    entries = [entry for entry in own_server.read_audit_log() if entry["event"] == "hibernated"]
    assert {entry["session"]: "save_error" in entry for entry in entries} == {
        failing.id: True,
        healthy.id: False,
    }
    own_server.start()
    assert healthy.value("x") == "42"


def test_a_change_whose_record_cannot_be_written_has_no_effect(session):
    def get_state():
        info = session.json("GET")
        kernels = session.json("GET", "/kernels")["kernels"]
        settings = [info[name] for name in ("limits", "env", "metadata", "timeout_s")]
        return settings, [kernel["id"] for kernel in kernels]

    added_id = session.json("POST", "/kernels")["id"]
    before = get_state()
    record = get_directory(session) / "session.json"
    record.unlink()
    record.mkdir()
    change = {
        "limits": {"memory_mb": 256, "disk_mb": 1},
        "env": {"A": "1"},
        "metadata": {"a": 1},
        "timeout_s": 7,
    }
    assert session.call("PATCH", json=change).status_code == 500
    assert session.call("POST", "/kernels").status_code == 500
    assert session.call("DELETE", f"/kernels/{added_id}").status_code == 500
    assert get_state() == before
    session.upload("large", bytes(2 << 20))
    code = "import os; len(b'x' * (300 << 20)), os.environ.get('A')"
    assert session.value(code) == f"({300 << 20}, None)"


def test_a_deadline_whose_hibernation_fails_is_retried(own_server):
    session = own_server.session()
    restart_server(own_server, FULL_DISK)
    session.run("x = 42")
    session.json("PATCH", deadline={"at": datetime.now(UTC).isoformat(), "then": "hibernate"})
    wait_until(lambda: own_server.log.count("cannot hibernate a session") >= 2)
    info = session.json("GET")
    assert (info["status"], info["deadline"]["then"]) == ("idle", "hibernate")
    # An empty kernel needs no snapshot, so the next attempt succeeds.
    assert session.call("POST", "/restart").is_success
    wait_until(lambda: session.json("GET")["status"] == "hibernated", timeout=60)
    assert session.json("GET")["deadline"] is None


def test_sigkill_during_a_fork_leaves_all_copies_or_none(own_server):
    # Without isolation, a fork loads a pickle instead of a process image.
    restart_server(own_server, 'isolation = "none"\n')
    parent = own_server.session()
    # Loading this value blocks each copy until the file `go` exists in its workspace.
    parent.run(
        "import os\n"
        "class Gate:\n"
        "    def __reduce__(self):\n"
        "        return os.system, ('until [ -e ~/go ]; do sleep 0.05; done',)\n"
        "gate = Gate()"
    )
    sessions_directory = own_server.data_dir / "sessions"
    with ThreadPoolExecutor() as pool:
        request = pool.submit(parent.call, "POST", "/fork", json={"count": 3})
        wait_until(lambda: len(list_session_ids(own_server)) == 4)
        first_copy = sessions_directory / list_session_ids(own_server)[1]
        (first_copy / "storage/home/go").touch()
        wait_until((first_copy / "session.json").exists)
        own_server.stop(signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            request.result()
    own_server.start()
    assert list_session_ids(own_server) == [parent.id]
    assert not first_copy.exists()

    parent.upload("go", b"")
    parent.run("x = 1")
    copy_ids = [entry["id"] for entry in parent.json("POST", "/fork", count=2)["sessions"]]
    restart_server(own_server, 'isolation = "none"\n', signal.SIGKILL)
    assert set(list_session_ids(own_server)) == {parent.id, *copy_ids}


def test_sessions_that_are_starting_count_against_capacity():
    with Server(config=CONFIG + "capacity.sessions = 2") as server, server.session() as parent:
        for count in (64, 2):
            response = parent.call("POST", "/fork", json={"count": count})
            assert "2 sessions" in get_error_message(response, 429)
        fork_session(parent).call("DELETE")
        with ThreadPoolExecutor(6) as pool:
            statuses = pool.map(lambda _: server.http.post("/v1/sessions").status_code, range(6))
        assert sorted(statuses) == [201, *[429] * 5]


def test_jupyter_clients_cannot_delete_a_copy_of_their_kernel(server):
    kernel_id = server.http.post("/api/kernels").json()["id"]
    kernel = Session(server, {"id": kernel_id, "token": None})
    assert kernel.json("GET")["metadata"] == {}
    snapshot_id = kernel.json("POST", "/snapshots")["id"]
    with (
        fork_session(kernel) as fork,
        server.session(snapshot=snapshot_id) as restored,
        server.session(metadata={"jupyter_kernel": True}) as labelled,
    ):
        for session in (fork, restored, labelled):
            assert server.http.delete(f"/api/kernels/{session.id}").status_code == 409
    kernel.json("PATCH", metadata={"a": 1})
    assert server.http.delete(f"/api/kernels/{kernel_id}").status_code == 204


def test_a_metadata_change_keeps_a_sandbox_and_its_notebooks(server):
    sandbox_id = server.http.post("/sandboxes", json={}).json()["sandboxID"]
    with Session(server, {"id": sandbox_id, "token": None}) as session:
        binding = {"path": "a.ipynb", "kernel": {"id": sandbox_id}}
        notebook_url = server.http.post("/api/sessions", json=binding).headers["location"]
        assert session.json("PATCH", metadata={"a": "b"})["metadata"] == {"a": "b"}
        assert server.http.get(f"/sandboxes/{sandbox_id}").json()["metadata"] == {"a": "b"}
        assert server.http.get(notebook_url).json()["path"] == "a.ipynb"
        with fork_session(session) as fork:
            assert server.http.delete(f"/sandboxes/{fork.id}").status_code == 404
        oversized = server.http.patch(notebook_url, json={"path": "x" * (65 << 10)})
        assert oversized.status_code == 413


def test_a_copy_of_a_session_that_lost_its_variables_says_so(own_server):
    parent = own_server.session()
    parent.run("x = 1")
    restart_server(own_server, how=signal.SIGKILL)
    snapshot_id = parent.json("POST", "/snapshots")["id"]
    for session in (fork_session(parent), own_server.session(snapshot=snapshot_id), parent):
        result = session.run("1")
        assert result["variables"] == "lost", json.dumps(result)
        assert "variables_lost" in get_notices(result)
        assert session.run("1")["variables"] == "kept"
    assert fork_session(parent).run("1")["variables"] == "kept"


def test_the_default_profile_replaces_the_strict_one():
    config = CONFIG + 'defaults = { profile = "strict", timeout_s = 9 }'
    with Server(config=config) as server:
        info = server.session(profile="default", limits={"cpus": 1}).created
        assert (info["profile"], info["timeout_s"], info["precheck"]) == ("default", 9, False)
        assert (info["limits"]["memory_mb"], info["limits"]["cpus"]) == (2048, 1)
        strict = server.session()
        response = strict.call("PATCH", json={"profile": "default"})
        assert "profile" in get_error_message(response, 400)
        assert strict.json("GET")["limits"]["memory_mb"] == 128
