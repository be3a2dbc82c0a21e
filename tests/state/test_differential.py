"""A rolled back, hibernated, forked or restarted session behaves like an undisturbed one."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import Server, get_displays, get_notices
from state.states import GEVENT_STATES, IMPORTS, STATES

TABLES = {"plain": STATES, "gevent": GEVENT_STATES}
PROBE_TIMEOUT_S = 30


@contextlib.contextmanager
def create_session(server, snapshot, states):
    with server.session(snapshot=snapshot) as session:
        session.run(IMPORTS)
        for state in states.values():
            session.run(state.setup)
        yield session


def run_probes(session, states):
    """Returns, by state, everything that the result of its probe tells the caller."""
    outcomes = {}
    for name, state in states.items():
        result = session.execute(state.probe, timeout_s=PROBE_TIMEOUT_S)
        notices = get_notices(result)
        notices.pop("woken", None)
        outcomes[name] = {
            "status": result["status"],
            "value": result["error"]["value"] if result["error"] else get_displays(result)[-1],
            "variables": result["variables"],
            "notices": notices,
        }
    return outcomes


@pytest.fixture(scope="module", params=TABLES)
def states(request):
    return TABLES[request.param]


@pytest.fixture(scope="module")
def assert_undisturbed(server, with_dataframe_libraries, states):
    with create_session(server, with_dataframe_libraries, states) as session:
        expected = run_probes(session, states)
    for name, outcome in expected.items():
        assert (outcome["status"], outcome["notices"]) == ("ok", {}), (name, outcome)

    def assert_undisturbed(session):
        actual = run_probes(session, states)
        differences = [
            f"{name}: expected {expected[name]}, got {actual[name]}"
            for name in states
            if actual[name] != expected[name]
        ]
        assert not differences, "\n".join(differences)

    return assert_undisturbed


@pytest.fixture
def populated(server, with_dataframe_libraries, states):
    with create_session(server, with_dataframe_libraries, states) as session:
        yield session


@pytest.mark.parametrize(
    ("ending", "status", "keep"),
    [("ctypes.string_at(0)", "crashed", "always"), ("misspelled_name", "error", "on_success")],
    ids=["crash", "on_success"],
)
def test_rollback(populated, states, assert_undisturbed, ending, status, keep):
    # The probes consume the states, so the rollback has changes to revert.
    probes = [state.probe for state in states.values() if not state.writes_outside]
    result = populated.execute(
        "\n".join([*probes, "print('probed', flush=True)", ending]), keep=keep
    )
    assert (result["status"], result["stdout"]) == (status, "probed\n"), result["error"]
    notices = get_notices(result)
    assert result["variables"] == "rolled_back", notices
    assert_undisturbed(populated)
    # The failed cell may have written to these, so they are always named.
    shared = re.findall(r"(\w+) \(it maps a file", notices.get("restored_differently", ""))
    assert sorted(shared) == (["mapped", "segment", "shared_map"] if states is STATES else [])
    assert notices.pop("restored_differently", "").count(" (") == len(shared)
    assert list(notices) == ["rolled_back"], notices


def test_hibernation(populated, assert_undisturbed):
    response = populated.json("POST", "/hibernate")
    assert_undisturbed(populated)
    assert (response["status"], response["skipped"]) == ("hibernated", [])


def test_fork_and_named_snapshot(server, populated, fork, assert_undisturbed):
    (copy,), skipped = fork(populated)
    snapshot = populated.json("POST", "/snapshots")
    assert_undisturbed(populated)
    populated.call("DELETE")
    assert_undisturbed(copy)
    with server.session(snapshot=snapshot["id"]) as started:
        assert server.http.delete(f"/v1/snapshots/{snapshot['id']}").is_success
        assert_undisturbed(started)
    assert (skipped, snapshot["skipped"]) == ({}, [])


def test_server_restart(server, with_dataframe_libraries, states, assert_undisturbed):
    restarted = Server("--pool", "0", config="drain_s = 0")
    # Linking the snapshot's files is quicker than a second installation.
    snapshot = Path("snapshots", with_dataframe_libraries)
    shutil.copytree(
        server.data_dir / snapshot,
        restarted.data_dir / snapshot,
        symlinks=True,
        copy_function=os.link,
    )
    shutil.copy(server.data_dir / "format", restarted.data_dir)
    with restarted, create_session(restarted, with_dataframe_libraries, states) as session:
        restarted.stop()
        restarted.start()
        assert_undisturbed(session)
