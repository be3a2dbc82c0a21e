"""The sandbox lifecycle, through E2B's SDK."""

import threading
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import SandboxQuery, SandboxState
from e2b_code_interpreter import Sandbox
from harness import wait_until


def list_sandbox_ids(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


def test_create_describe_connect_and_kill():
    sandbox = Sandbox.create(timeout=600, metadata={"a": "b"}, envs={"A": "1"}, memory_mb=512)
    info = sandbox.get_info()
    assert (info.metadata, info.state, info.memory_mb) == ({"a": "b"}, "running", 512)
    assert abs(info.end_at - info.started_at - timedelta(seconds=600)) < timedelta(seconds=60)
    sandbox.run_code("import os; x = os.environ['A']")
    assert Sandbox.connect(sandbox.sandbox_id, timeout=5).run_code("x").text == "1"
    assert sandbox.get_info().end_at == info.end_at
    (metrics,) = sandbox.get_metrics()
    assert 0 < metrics.mem_used < metrics.mem_total == 512 << 20
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    for call in (sandbox.run_code, sandbox.commands.run, sandbox.files.read, sandbox.files.list):
        with pytest.raises(e2b.TimeoutException, match="was not found"):
            call("x")


def test_a_list_filters_and_pages(session):
    label = {"team & 名": "a=b 100%+"}
    with Sandbox.create(metadata=label) as first, e2b.Sandbox.create(metadata=label) as second:
        pages = Sandbox.list(SandboxQuery(metadata=label), limit=1)
        assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [
            second.sandbox_id,
            first.sandbox_id,
        ]
        assert not pages.has_next
        oldest = Sandbox.list(SandboxQuery(metadata=label), order="asc").next_items()[0]
        assert oldest.sandbox_id == first.sandbox_id
        assert list_sandbox_ids(metadata=label, template="base") == [second.sandbox_id]
        assert list_sandbox_ids(started_after=datetime.now(UTC)) == []
        assert session.id not in list_sandbox_ids()
        assert not Sandbox.kill(session.id)


@pytest.mark.parametrize("run", ["code", "command"])
def test_a_call_fails_if_its_sandbox_is_killed(sandbox, run):
    def expire_sandbox(_):
        threading.Thread(target=sandbox.set_timeout, args=(0,)).start()

    with pytest.raises(e2b.TimeoutException, match="killed"):
        if run == "code":
            sandbox.run_code("print(1); import time; time.sleep(500)", on_stdout=expire_sandbox)
        else:
            sandbox.commands.run("echo 1; sleep 500", on_stdout=expire_sandbox)


def test_pause_and_resume(sandbox):
    context = sandbox.create_code_context()
    sandbox.run_code("x = 1; open('a', 'w').write('text')")
    sandbox.run_code("x = 2", context=context)
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert sandbox.sandbox_id in list_sandbox_ids(state=[SandboxState.PAUSED])
    assert sandbox.get_info().paused_expires_at > datetime.now(UTC)
    sandbox.connect()
    assert sandbox.get_info().state == "running"
    execution = sandbox.run_code("x")
    assert (execution.text, execution.logs.stderr) == ("1", [])
    assert sandbox.run_code("x", context=context).text == "2"
    sandbox.pause(mode="filesystem")
    assert sandbox.connect().run_code("x").error.name == "NameError"
    assert sandbox.files.read("a") == "text"


def test_pausing_at_the_timeout_and_resuming_on_use():
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.run_code("x = 7")
        sandbox.set_timeout(0)
        wait_until(lambda: sandbox.get_info().state == "paused")
        assert sandbox.run_code("x").text == "7"
        assert sandbox.get_info().state == "running"


def test_forks_and_snapshots(sandbox):
    sandbox.run_code("x = [1]; open('a', 'w').write('text')")
    for fork in sandbox.fork(count=2):
        with fork:
            assert fork.run_code("x.append(2); x").text == "[1, 2]"
    snapshot = sandbox.create_snapshot(name="prepared")
    assert sandbox.list_snapshots().next_items() == [snapshot]
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert (copy.run_code("x").text, copy.files.read("a")) == ("[1]", "text")
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_an_idempotency_key_creates_one_sandbox():
    with Sandbox.create(idempotency_key="once") as first:
        assert Sandbox.create(idempotency_key="once").sandbox_id == first.sandbox_id


def test_without_internet_access_there_is_no_package_index():
    with Sandbox.create(allow_internet_access=False) as sandbox:
        assert sandbox.commands.run("echo $PIP_NO_INDEX$PIP_INDEX_URL").stdout == "1\n"


def test_tokens_are_checked(server, sandbox):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="wrong")
    with Sandbox.create() as other:
        for token, status in [(sandbox, 200), (other, 403), (None, 401)]:
            headers = {"E2b-Sandbox-Id": sandbox.sandbox_id}
            headers["X-Access-Token"] = token.traffic_access_token if token else "wrong"
            assert server.client("none").get("/contexts", headers=headers).status_code == status


def test_unsupported_features_raise_an_explicit_error(sandbox):
    for call in [
        lambda: Sandbox.create("my-template"),
        lambda: Sandbox.create(network={"allow_public_traffic": True}),
        lambda: Sandbox.create(volume_mounts={"/mnt/v": "v"}),
        lambda: e2b.Template.build(e2b.Template().from_base_image(), "mine"),
        lambda: e2b.Volume.create("v"),
        lambda: sandbox.update_network({"allow_internet_access": True}),
        lambda: sandbox.commands.run("id", user="root"),
        lambda: sandbox.files.write("a", "", user="root"),
        lambda: sandbox.files.list(".", user="root"),
        lambda: sandbox.files.write("/etc/a", ""),
        lambda: sandbox.files.write("a", "", metadata={"a": "b"}),
        lambda: sandbox.run_code("1", language="java"),
    ]:
        with pytest.raises(Exception, match="Cellblock does not support"):
            call()
    assert sandbox.get_host(3000).endswith("no-public-ports.invalid")
