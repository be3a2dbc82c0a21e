import os
import pickle
import re
import subprocess
import sys
import uuid

import cellblock
import httpx
import nbformat
import pytest
from harness import ROOT


def test_only_the_creator_of_a_session_deletes_it_by_closing(connection_options, client):
    metadata = {"test": uuid.uuid4().hex}
    with cellblock.Session(
        metadata=metadata, limits={"memory_mb": 512}, **connection_options
    ) as created:
        created.execute("x = 41")
        with cellblock.Session.connect(created.id, url=created.url, token=created.token) as other:
            assert other.execute("x + 1").text == "42"
        [listed] = client.list_sessions(metadata=metadata)
        assert (listed.id, listed.limits.memory_mb) == (created.id, 512)
    assert client.list_sessions(metadata=metadata) == []
    with pytest.raises(RuntimeError, match="closed"):
        created.execute("1")

    with client.create_session() as kept:
        kept.detach()
    client.connect(kept.id).delete()
    with pytest.raises(cellblock.NotFoundError):
        client.connect(kept.id)


def test_environment_variables_select_the_server(server, monkeypatch):
    monkeypatch.setenv("CELLBLOCK_URL", server.url + "/")
    monkeypatch.delenv("CELLBLOCK_TOKEN", raising=False)
    with pytest.raises(ValueError, match="CELLBLOCK_TOKEN"):
        cellblock.Session()
    monkeypatch.setenv("CELLBLOCK_TOKEN", server.token)
    with cellblock.Session() as session:
        assert session.url == server.url and session.token not in repr(session)


def test_error_responses_have_their_class_and_cause(connection_options, session):
    with pytest.raises(cellblock.InvalidRequestError, match="memory"):
        cellblock.Session(memory=3, **connection_options)
    with pytest.raises(cellblock.UnauthorizedError):
        cellblock.Session(url=connection_options["url"], token="wrong")
    with pytest.raises(cellblock.ConflictError):
        session.undo()
    with pytest.raises(cellblock.TooLargeError, match="hint: upload") as raised:
        session.execute("#" * 1_100_000)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.status, copy.code, str(copy)) == (413, "too_large", str(raised.value))
    token = session.create_token(read_only=True, expires_in_s=600).token
    with cellblock.Session.connect(session.id, url=session.url, token=token) as reader:
        assert reader.info().status == "idle"
        with pytest.raises(cellblock.ForbiddenError):
            reader.execute("1")


def test_undo_fork_snapshot_and_hibernate(session, client):
    session.execute("x = 1; numbers = (n for n in range(3))")
    last = session.execute("x = 2")
    assert session.undo(last.id).variables == "rolled_back"
    session.execute("import subprocess; child = subprocess.Popen(['sleep', '600'])")
    forks = session.fork(2)
    assert [loss.name for loss in forks.skipped] == ["child"]
    snapshot = session.snapshot(name := uuid.uuid4().hex)
    assert session.hibernate().status == "hibernated"
    session.close()
    with forks[0] as first, forks[1] as second:
        first.execute("x = 5")
        result = second.execute("x, list(numbers)")
        assert (result.results[0].data, result.variables) == ("(1, [0, 1, 2])", "kept")
    assert client.get_snapshot(name) == snapshot and snapshot in client.list_snapshots()
    with client.create_session(snapshot=snapshot.id) as restored:
        assert restored.execute("x").results[0].data == "1"
    client.delete_snapshot(snapshot.id)
    assert snapshot not in client.list_snapshots()


def test_kernels_variables_and_history(session):
    session.execute("import pandas as pd; frame = pd.DataFrame({'n': range(5)})")
    assert [variable.name for variable in session.list_variables()] == ["frame"]
    table = session.get_variable("frame", offset=1, limit=2)
    assert ([row[-1] for row in table.rows], table.total_rows) == ([1, 2], 5)
    nbformat.validate(session.notebook())
    other = session.add_kernel()
    assert session.execute("frame", kernel_id=other.id).error.name == "NameError"
    session.remove_kernel(other.id)
    assert len(session.list_kernels()) == 1
    session.restart()
    assert session.list_variables() == []
    assert session.update(retention_s=None, env={"A": "b"}).retention_s is None


def test_the_event_stream_ends_with_the_session(session, client):
    events = session.events()
    assert next(events).data["id"] == session.id
    result = session.execute("1")
    client.delete_session(session.id)
    assert [event.result.id for event in events if event.name == "result"] == [result.id]


def test_packages(session):
    log = []
    installed = session.install("iniconfig", on_log=log.append).raise_for_status()
    assert [package.name for package in installed.installed] == ["iniconfig"] and log
    assert session.execute("import iniconfig").ok
    with pytest.raises(cellblock.ExecutionError, match="iniconfig"):
        session.install(["iniconfig==0.0.0.1"]).raise_for_status()


def test_tools(client, session):
    assert "run_code" in [tool["name"] for tool in client.list_tools("anthropic")]
    response = client.call_tool("run_code", f'{{"code": "6 * 7", "session_id": "{session.id}"}}')
    assert "42" in response.text and not response.is_error
    assert client.health()["version"] == cellblock.__version__


def test_links_need_no_token(session):
    session.write_file("a b.txt", "text")
    assert httpx.get(session.create_link("a b.txt").url, trust_env=False).text == "text"


def test_the_models_have_every_field_that_the_api_describes(client):
    schemas = client.request("GET", "/openapi.json")["components"]["schemas"]

    def collect_fields(schema):
        schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        return set(schema.get("properties", ())).union(
            *map(collect_fields, schema.get("allOf", ()))
        )

    models = {
        "Execution": cellblock.Result,
        "Session": cellblock.SessionInfo,
        "Snapshot": cellblock.Snapshot,
        "Installation": cellblock.Installation,
        "Command": cellblock.Command,
        "ToolAnswer": cellblock.ToolAnswer,
        "SettingsRequest": cellblock.Settings,
    }
    for name, model in models.items():
        described = collect_fields(schemas[name])
        assert described and described <= {*model.__annotations__, *dir(model)}, name


def test_importing_does_not_load_the_http_library(script_env):
    code = "import cellblock, sys; assert not {'httpx', 'anyio', 'asyncio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=script_env, check=True)


USAGE = """
import cellblock

with cellblock.Session(limits={"cpus": 1}) as session:
    reveal_type(session.execute("1", timeout_s=3))  # cellblock._result.Result
    reveal_type(session.fork()[0])  # cellblock._session.Session
    reveal_type(next(session.stream("1")))  # cellblock._result.Event
    session.execute("1", keep="sometimes")  # [arg-type]
reveal_type(cellblock.Client().create_session())  # cellblock._session.Session

async def main() -> None:
    session = await cellblock.AsyncSession.connect("id")
    reveal_type((await session.fork())[0])  # cellblock._session.AsyncSession
    reveal_type(await anext(session.stream("1")))  # cellblock._result.Event
    session.execute("1")  # [unused-coroutine]
"""


def test_a_type_checker_distinguishes_blocking_from_asynchronous(tmp_path):
    (tmp_path / "usage.py").write_text(USAGE)
    mypy_run = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--strict",
            "--no-site-packages",
            "--follow-imports=silent",
            "usage.py",
        ],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT / "sdk/python/src")},
        capture_output=True,
        text=True,
    )
    found = re.findall(r'Revealed type is "(.*)"|error: .*  (\[.*\])', mypy_run.stdout)
    assert ["".join(pair) for pair in found] == re.findall(r"  # (.*)", USAGE), mypy_run.stdout
