"""The resources that a session is granted: datasets, secrets and allowed hosts."""

import json

import pytest
from harness import Server, get_error_message

FETCH_CODE = """
import http.client, os
def fetch_through_proxy(target):
    proxy = http.client.HTTPConnection(os.environ["HTTP_PROXY"].removeprefix("http://"))
    proxy.request("GET", f"http://{target}/page")
    response = proxy.getresponse()
    return response.status, response.read()
"""


def test_a_dataset_is_mounted_only_on_request(server):
    with server.session(datasets=["sales"]) as session:
        assert (
            session.value("import pandas; int(pandas.read_csv('/data/sales/q1.csv').b[0])") == "2"
        )
    with server.session() as session:
        assert session.value("import os; os.listdir('/data')") == "[]"


def test_a_secret_is_never_listed_logged_or_stored(server):
    secret = "hunter2-is-the-password"
    with server.session(secrets={"KEY": secret}, env={"PLAIN": "in-plain-sight"}) as session:
        assert session.run("import os; print(os.environ['KEY'])")["stdout"] == "[secret]\n"
        snapshot = session.json("POST", "/snapshots")["id"]
        session.json("POST", "/hibernate")
        responses = json.dumps(
            [session.created, session.json("GET"), server.http.get("/v1/sessions").json()]
        )
        assert "in-plain-sight" in responses and server.find_files_containing("in-plain-sight")
        assert secret not in responses and server.find_files_containing(secret) == []
        assert server.find_files_containing(session.token) == []
        assert session.value("len(os.environ['KEY'])") == str(len(secret))
        with server.session(snapshot=snapshot) as restored:
            assert restored.value("'KEY' in os.environ") == "False"


def test_an_allowed_host_is_reachable_by_proxy_and_tcp(server, echo_port):
    allowed_host = f"localhost:{echo_port}"
    with server.session(network={"allow_hosts": [allowed_host]}) as session:
        session.run(FETCH_CODE)
        assert (
            session.value(f"fetch_through_proxy({allowed_host!r})")
            == "(200, b'GET /page HTTP/1.1')"
        )
        tcp = (
            f"import socket; s = socket.create_connection(('localhost', {echo_port})); "
            "s.send(b'hi'); s.recv(99)[-2:]"
        )
        assert session.value(tcp) == "b'hi'"
        assert session.value(f"fetch_through_proxy('127.0.0.1:{echo_port}')[0]") == "403"
        assert (
            session.value(f"fetch_through_proxy({server.url.removeprefix('http://')!r})[0]")
            == "403"
        )


def test_a_session_cannot_request_a_host_outside_the_allowlist(server, echo_port):
    request = {"network": {"allow_hosts": [f"127.0.0.1:{echo_port}"]}}
    assert "allow_hosts" in get_error_message(server.http.post("/v1/sessions", json=request), 403)


@pytest.mark.parametrize(
    "config", ["", "network.allow_hosts = ['*']"], ids=["by default", "with any host allowed"]
)
def test_loopback_is_denied_unless_in_private_ranges(config, echo_port):
    allowed_host = f"localhost:{echo_port}"
    with Server(config=f"pool = 0\nenvironment.preload = []\n{config}") as server:
        if not config:
            get_error_message(
                server.http.post("/v1/sessions", json={"network": {"allow_hosts": [allowed_host]}}),
                403,
            )
            return
        response = server.session(network={"allow_hosts": [allowed_host]}).value(
            f"{FETCH_CODE}fetch_through_proxy({allowed_host!r})"
        )
        assert response.startswith("(403") and "loopback" in response
