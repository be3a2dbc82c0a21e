"""Three servers on loopback, behind nginx doing round robin."""

import asyncio
import contextlib
import re
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from harness import ROOT, TOKEN, Server, get_error_message, read_events, requires_tool, wait_until

sys.path.insert(0, str(ROOT / "sdk/python/src"))

import cellblock

NGINX = """
daemon off; master_process off; pid {directory}/pid; error_log {directory}/log;
events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path {directory}; proxy_temp_path {directory}; fastcgi_temp_path {directory};
    uwsgi_temp_path {directory}; scgi_temp_path {directory};
    upstream cellblock {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://cellblock; proxy_http_version 1.1; proxy_buffering off;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;
        }}
    }}
}}
"""
LIVE_SESSIONS = 4


class Cluster(Server):
    """Presents the cluster as one `Server`, at nginx's address."""

    def __init__(self, url, nodes):
        self.url, self.token, self.nodes = url, TOKEN, nodes
        self.http = self.client(TOKEN)


def get_node_index(session_id):
    return int(session_id[-4:], 16)


@pytest.fixture(scope="module")
def running_cluster():
    requires_tool("nginx")
    with contextlib.ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
        port, *ports = (listener.getsockname()[1] for listener in listeners)
        urls = [f"http://127.0.0.1:{item}" for item in ports]
        config = (
            f"pool = 1\nenvironment.preload = []\ncapacity.live_sessions = {LIVE_SESSIONS}\n"
            f"http.peers = {urls}"
        )
        nodes = []
        for index, url in enumerate(urls):
            node = Server(
                config=config,
                env={"CELLBLOCK_NODE": str(index), "CELLBLOCK_SIGNING_KEY": "k" * 32},
            )
            node.url = url
            listeners[index + 1].close()
            nodes.append(stack.enter_context(node))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = " ".join(f"server 127.0.0.1:{item} max_fails=0;" for item in ports)
        (directory / "nginx.conf").write_text(
            NGINX.format(directory=directory, servers=servers, port=port)
        )
        listeners[0].close()
        nginx = stack.enter_context(
            subprocess.Popen(["nginx", "-e", "stderr", "-c", directory / "nginx.conf"])
        )
        stack.callback(nginx.terminate)
        wait_until((directory / "pid").exists, description="nginx's start")
        yield Cluster(f"http://127.0.0.1:{port}", nodes)


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    for item in running_cluster.http.get("/v1/sessions").json()["sessions"]:
        running_cluster.http.delete(f"/v1/sessions/{item['id']}")


@pytest.fixture
def sessions(cluster):
    """One session on each node, accessed through nginx."""
    sessions = [node.session() for node in cluster.nodes]
    assert [get_node_index(session.id) for session in sessions] == [0, 1, 2]
    for index, session in enumerate(sessions):
        session.server = cluster
        session.run(f"x = {index}")
        session.upload("f", b"%d" % index)
    return sessions


def test_the_sdk(cluster):
    with cellblock.Session(url=cluster.url, token=TOKEN) as session:
        session.execute("total = 0")
        for _ in range(6):
            session.execute("total += 1")
        assert session.execute("total").text == "6"


def test_streams_and_file_transfers_work_through_any_node(cluster, sessions):
    session, content = sessions[1], uuid.uuid4().bytes * 2**19
    for session.server in cluster.nodes:
        code = (
            "import os, time; print('begun', end='')\n"
            "while not os.path.exists('go'): time.sleep(0.01)\nos.remove('go')"
        )
        with session.stream("POST", "/execute", json={"code": code}) as stream:
            events = read_events(stream)
            assert [next(events)[1] for _ in range(2)] == ["started", "stdout"]
            session.upload("go", b"")
            assert list(events)[-1][2]["status"] == "ok"
        session.upload("销售 50%.bin", content)
        assert session.download("销售 50%.bin") == content
        assert (
            session.server.client(session.token).get("/api/kernels").json()[0]["id"] == session.id
        )
        get_error_message(session.server.client("wrong").get(session.path), 401)


def test_mcp(cluster):
    from fastmcp import Client

    async def call_tools():
        async with Client(f"{cluster.url}/mcp", auth=TOKEN) as client:
            await client.call_tool("run_code", {"code": "total = 0"})
            [session] = cluster.http.get("/v1/sessions").json()["sessions"]
            for _ in range(6):
                result = await client.call_tool(
                    "run_code", {"code": "total += 7; total", "session_id": session["id"]}
                )
            return result.content[0].text

    assert "42" in asyncio.run(call_tools()).split()


def test_jupyter(cluster, sessions):
    from jupyter_kernel_client import JupyterKernelClient

    for node in (cluster, *cluster.nodes):
        client = JupyterKernelClient(server_url=node.url, token=TOKEN, kernel_id=sessions[2].id)
        client.start()
        assert client.execute("print(x, end='')")["outputs"][0]["text"] == "2"
        client.stop(shutdown_kernel=False)
    assert [kernel["id"] for kernel in cluster.http.get("/api/kernels").json()] == [
        item.id for item in sessions
    ]


def test_a_notebooks_session_is_found_through_any_node(cluster):
    session_id = cluster.nodes[1].http.post("/api/sessions", json={"path": "a.ipynb"}).json()["id"]
    for node in cluster.nodes:
        assert node.http.get(f"/api/sessions/{session_id}").json()["path"] == "a.ipynb"
        assert node.http.post("/api/sessions", json={"path": "a.ipynb"}).json()["id"] == session_id


def test_a_session_id_in_a_body_is_routed_to_its_owner(cluster, sessions):
    session_id = sessions[2].id
    for index, node in enumerate(cluster.nodes):
        arguments = {"session_id": session_id}
        response = node.http.post("/v1/tools/list_variables", json=arguments)
        assert response.json()["text"] == "x (int): 2"
        notebook = {"path": f"{index}.ipynb", "kernel": {"id": session_id}}
        assert node.http.post("/api/sessions", json=notebook).json()["kernel"]["id"] == session_id


def test_an_idempotency_key_creates_one_sandbox_through_any_node(cluster):
    sandbox_ids = [
        node.http.post("/v2/sandboxes", headers={"Idempotency-Key": "once"}).json()["sandboxID"]
        for node in cluster.nodes
    ]
    assert len(set(sandbox_ids)) == 1


def test_a_sign_in_link_works_once_through_any_node(cluster):
    code = wait_until(lambda: re.search(r"#code=(\S+)", cluster.nodes[2].log))[1]
    responses = [node.http.post("/page/sign-in", json={"code": code}) for node in cluster.nodes]
    assert [result.status_code for result in responses] == [200, 403, 403]


def test_e2b(cluster, monkeypatch):
    for name, value in {
        "E2B_API_URL": cluster.url,
        "E2B_SANDBOX_URL": cluster.url,
        "E2B_API_KEY": TOKEN,
    }.items():
        monkeypatch.setenv(name, value)
    from e2b_code_interpreter import Sandbox

    earlier = [
        node.http.post("/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
        for node in cluster.nodes
    ]
    with Sandbox.create() as sandbox:
        sandbox.files.write("a.txt", "written")
        assert sandbox.run_code("open('a.txt').read()").text == "written"
        assert sandbox.commands.run("cat a.txt").stdout == "written"
        assert all(sandbox.is_running() for _ in cluster.nodes)
        for _ in cluster.nodes:
            httpx.post(
                sandbox.upload_url("b.txt"), files={"file": b"signed"}, trust_env=False
            ).raise_for_status()
            assert httpx.get(sandbox.download_url("b.txt"), trust_env=False).text == "signed"
        pages, listed = Sandbox.list(limit=3), []
        while pages.has_next:
            listed += [item.sandbox_id for item in pages.next_items()]
        assert listed == [sandbox.sandbox_id, *reversed(earlier)]


def test_lists_are_merged_and_snapshots_are_found(cluster, sessions):
    first = cluster.http.get("/v1/sessions?limit=2").json()
    second = cluster.http.get(f"/v1/sessions?limit=2&after={first['next']}").json()
    assert [item["id"] for item in first["sessions"] + second["sessions"]] == [
        item.id for item in sessions
    ]
    assert second["next"] is None

    snapshot = sessions[2].json("POST", "/snapshots", name="nightly")["id"]
    for node, name in zip(cluster.nodes, (snapshot, "nightly", "nightly"), strict=True):
        assert [item["id"] for item in node.http.get("/v1/snapshots").json()["snapshots"]] == [
            snapshot
        ]
        assert node.session(snapshot=name).value("x") == "2"
    assert cluster.nodes[0].http.delete("/v1/snapshots/nightly").status_code == 204
    get_error_message(cluster.http.post("/v1/sessions", json={"snapshot": "nightly"}), 404)


@pytest.mark.parametrize("name", ["销售 50%", "base", "7d444840-9dc0-41d1-b245-5ffdce74fad2"])
def test_a_snapshots_name_means_the_newest_on_any_node(cluster, sessions, name):
    route = f"/v1/snapshots/{quote(name)}"
    older, newer = (sessions[n].json("POST", "/snapshots", name=name)["id"] for n in (2, 1))
    for node in cluster.nodes:
        assert node.http.get(route).json()["id"] == newer
        assert node.session(snapshot=name).value("x") == "1"
    assert cluster.nodes[2].http.delete(route).status_code == 204
    assert cluster.http.get(route).json()["id"] == older
    assert cluster.http.delete(f"/templates/{quote(name)}").status_code == 204
    get_error_message(cluster.http.get(route), 404)


def test_a_full_server_forwards_a_create(cluster):
    entry_node = cluster.nodes[0]
    owners = [get_node_index(entry_node.session().id) for _ in range(3 * LIVE_SESSIONS)]
    assert owners == sorted([0, 1, 2] * LIVE_SESSIONS)
    get_error_message(entry_node.http.post("/v1/sessions"), 429)


def test_a_rolling_restart_loses_no_variable_or_file(cluster, sessions):
    for node in cluster.nodes:
        node.stop()
        node.start()
        for session in sessions:
            session.run("x += 10")
    assert [(item.value("x"), item.download("f")) for item in sessions] == [
        ("30", b"0"),
        ("31", b"1"),
        ("32", b"2"),
    ]


def test_a_killed_servers_sessions_return_503_and_others_are_unaffected(cluster, sessions):
    lost = sessions.pop(1)
    snapshot = sessions[0].json("POST", "/snapshots", name="kept")["id"]
    cluster.nodes[1].stop(signal.SIGKILL)
    for _ in range(6):
        response = lost.call("POST", "/execute", json={"code": "x"})
        assert "node 1" in get_error_message(response, 503) and "Retry-After" in response.headers
        assert [item.value("x") for item in sessions] == ["0", "2"]
        cluster.session().call("DELETE")
    listed = cluster.http.get("/v1/sessions")
    assert (len(listed.json()["sessions"]), listed.headers["Cellblock-Unreachable"]) == (2, "1")
    found = cluster.http.get("/v1/snapshots/kept")
    assert (found.json()["id"], found.headers["Cellblock-Unreachable"]) == (snapshot, "1")
    assert "node 1" in get_error_message(cluster.http.get("/v1/snapshots/elsewhere"), 503)
    assert "node 1" in get_error_message(cluster.http.delete("/v1/snapshots/kept"), 503)
    assert cluster.http.delete(f"/v1/snapshots/{snapshot}").status_code == 204
    assert cluster.http.post("/api/sessions", json={"path": "a.ipynb"}).status_code == 201

    cluster.nodes[1].start()
    assert lost.download("f") == b"1"
    assert lost.execute("x")["variables"] == "lost"


def test_the_sdk_does_not_repeat_what_a_killed_server_had_begun(cluster):
    entry_node, owner, _ = cluster.nodes
    session = owner.session()
    with cellblock.Client(url=entry_node.url, token=TOKEN) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(
            client.request, "POST", f"{session.path}/commands", {"command": "sleep 60"}
        )
        wait_until(lambda: session.json("GET", "/commands")["commands"])
        owner.stop(signal.SIGKILL)
        failure = call.exception()
    owner.start()
    assert isinstance(failure, cellblock.UnavailableError) and failure.may_have_acted
