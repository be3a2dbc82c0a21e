import json
import shutil

import pytest
from harness import Server, Session, wait_until

EXTRA_PACKAGES = ["polars", "duckdb", "gevent", "sqlalchemy"]


@pytest.fixture
def crash():
    """Runs the code `before`, then a segmentation fault, and asserts the result's `variables`."""

    def crash(session, before="", variables="rolled_back", **options):
        result = session.execute(f"{before}\nimport ctypes; ctypes.string_at(0)", **options)
        assert (result["status"], result["variables"]) == ("crashed", variables), json.dumps(result)
        return result

    return crash


@pytest.fixture
def await_event():
    """Waits until the audit log has `event` for the session."""

    def await_event(session, event):
        def list_events():
            records = session.server.read_audit_log()
            return [(record["event"], record.get("session")) for record in records]

        wait_until(lambda: (event, session.id) in list_events(), description=event)

    return await_event


@pytest.fixture
def fork(server):
    """Returns `count` forks and the reason for each skipped name. Deletes the forks afterwards."""
    all_forks = []

    def fork(session, count=1):
        response = session.json("POST", "/fork", count=count)
        forks = [Session(server, created) for created in response["sessions"]]
        all_forks.extend(forks)
        return forks, {loss["name"]: loss["reason"] for loss in response["skipped"]}

    yield fork
    for each in all_forks:
        each.call("DELETE")


@pytest.fixture
def hibernate_to_pickle():
    """Hibernates the session and deletes its image, so that the next wake loads the pickle."""

    def hibernate_to_pickle(session):
        session.json("POST", "/hibernate")
        shutil.rmtree(session.server.data_dir / "sessions" / session.id / "images/main.image")

    return hibernate_to_pickle


@pytest.fixture(scope="session")
def with_dataframe_libraries(server):
    """The id of a snapshot on the shared server in which `EXTRA_PACKAGES` are installed."""
    with server.session() as session:
        result = session.json("POST", "/packages", packages=EXTRA_PACKAGES)
        assert result["status"] == "ok", result
        snapshot = session.json("POST", "/snapshots")["id"]
    yield snapshot
    server.http.delete(f"/v1/snapshots/{snapshot}")


@pytest.fixture
def own_server():
    """A server that the test may stop."""
    with Server("--pool", "0", config="drain_s = 0") as server:
        yield server
