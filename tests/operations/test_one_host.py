"""Metrics, logs, named keys, TLS and the drain."""

import hashlib
import json
import signal
import socket
import ssl
import subprocess

import httpx
import pytest
import trustme
from harness import BINARY, Server, get_error_message, wait_until
from prometheus_client.openmetrics.parser import text_string_to_metric_families

MINIMAL_CONFIG = "pool = 0\nenvironment.preload = []\n"


def format_key_config(name, **quotas):
    fields = {"sha256": f'"{hashlib.sha256(f"key-of-{name}".encode()).hexdigest()}"', **quotas}
    return "".join(f"keys.{name}.{field} = {value}\n" for field, value in fields.items())


@pytest.fixture(scope="module")
def server():
    keys = (
        format_key_config("sales", sessions=2, live_sessions=1)
        + format_key_config("research", snapshots_mb=1)
        + format_key_config("support")
    )
    with Server(config=f"{MINIMAL_CONFIG}log.format = 'json'\n{keys}") as server:
        yield server


def test_metrics_count_sessions_executions_rollbacks_and_errors(server):
    def read_metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (item.name, *sorted(item.labels.values())): item.value
            for family in families
            for item in family.samples
        }

    with server.session() as session:
        session.run("x = 1")
        session.execute("import os; os.abort()")
        session.call("POST", "/execute", json={})
        server.http.delete(f"/v1/snapshots/{session.json('POST', '/snapshots')['id']}")
        metrics = read_metrics()
    assert metrics["cellblock_events_total", "snapshot_deleted"] == 1
    assert metrics["cellblock_sessions", "idle"] == 1
    assert metrics["cellblock_pool_sessions",] == 0
    assert metrics["cellblock_session_memory_bytes",] > 2**20
    assert metrics["cellblock_executions_total", "crashed", "rolled_back"] == 1
    assert metrics["cellblock_execution_seconds_count", "ok"] >= 1
    assert metrics["cellblock_session_start_seconds_count", "new"] >= 1
    assert metrics["cellblock_requests_total", "/v1/sessions/{id}/execute", "400"] == 1
    assert read_metrics()["cellblock_sessions", "idle"] == 0
    get_error_message(server.client("key-of-support").get("/metrics"), 403)


def test_each_request_has_an_id_and_a_line_of_json_without_its_token(server):
    assert (
        server.http.get(
            f"/api/kernels?token={server.token}", headers={"X-Request-Id": "mine"}
        ).headers["X-Request-Id"]
        == "mine"
    )
    generated_id = server.http.get("/nowhere", headers={"X-Request-Id": "x" * 500}).headers[
        "X-Request-Id"
    ]
    lines = {
        line["span"]["id"]: line
        for line in (json.loads(line) for line in server.log.splitlines() if line[0] == "{")
        if "span" in line
    }
    assert (lines["mine"]["route"], lines["mine"]["status"]) == ("/api/kernels", 200)
    assert (len(generated_id), lines[generated_id]["status"]) == (32, 404)
    assert server.token not in server.log


def test_a_key_accesses_only_its_own_sessions_in_every_api(server):
    owner, other = server.client("key-of-support"), server.client("key-of-research")
    session_id = owner.post("/sandboxes", json={"templateID": "base"}).json()["sandboxID"]
    snapshot = owner.post(f"/v1/sessions/{session_id}/snapshots", json={"name": "ours"}).json()[
        "id"
    ]
    fork = owner.post(f"/sandboxes/{session_id}/fork").json()[0]["sandbox"]["sandboxID"]
    mcp = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "list_files", "arguments": {"session_id": session_id}},
    }
    for client, has_access in ((owner, True), (server.http, True), (other, False)):
        for path in ("/v1/sessions", "/api/kernels", "/v2/sandboxes"):
            assert (session_id in client.get(path).text, fork in client.get(path).text) == (
                has_access,
                has_access,
            ), path
            assert client.get(f"{path.removeprefix('/v2')}/{session_id}").status_code == (
                200 if has_access else 404
            )
        assert (snapshot in client.get("/v1/snapshots").text) == has_access
        response = client.post(
            "/mcp", json=mcp, headers={"Accept": "application/json, text/event-stream"}
        )
        assert response.json()["result"].get("isError", False) != has_access
    for name in (snapshot, "ours"):
        get_error_message(other.post("/v1/sessions", json={"snapshot": name}), 404)
    assert {line["caller"] for line in server.read_audit_log() if line.get("session") == fork} >= {
        "support"
    }
    for item in (session_id, fork):
        assert owner.delete(f"/v1/sessions/{item}").status_code == 204


def test_a_quota_applies_only_to_its_key(server):
    sales = server.client("key-of-sales")
    paths = []
    for _ in range(2):
        paths.append(f"/v1/sessions/{sales.post('/v1/sessions').json()['id']}")
        assert "live sessions" in get_error_message(sales.post("/v1/sessions"), 429)
        sales.post(f"{paths[-1]}/hibernate").raise_for_status()
    assert "quota of 2 sessions" in get_error_message(sales.post("/v1/sessions"), 429)
    sales.post(f"{paths[0]}/execute", json={"code": "1"}).raise_for_status()
    get_error_message(sales.post(f"{paths[1]}/execute", json={"code": "1"}), 429)

    research = server.client("key-of-research")
    paths.append(f"/v1/sessions/{research.post('/v1/sessions').json()['id']}")
    assert research.post(f"{paths[-1]}/snapshots").status_code == 201
    research.put(f"{paths[-1]}/files/f", content=b"x" * 2**21)
    assert "research" in get_error_message(research.post(f"{paths[-1]}/snapshots"), 507)
    for path in paths:
        server.http.delete(path)


def test_a_drain_lets_a_cell_finish_and_rejects_new_requests():
    with Server(config=f"{MINIMAL_CONFIG}drain_s = 60") as server:
        session = server.session()
        running = session.start(
            "import os, time; print(1)\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
            "x = 'finished'"
        )
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        get_error_message(server.http.post("/v1/sessions"), 503)
        get_error_message(session.call("POST", "/execute", json={"code": "1"}), 503)
        session.upload("go", b"")
        assert server.process.wait(60) == 0

        server.start()
        assert session.result(running)["status"] == "ok"
        assert session.value("x") == "'finished'"


@pytest.mark.parametrize("mutual", [False, True], ids=["server certificate", "client certificates"])
def test_tls(tmp_path, mutual):
    authority, untrusted_authority = trustme.CA(), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "certificate")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    authority.cert_pem.write_to_path(tmp_path / "client_ca")
    names = ["certificate", "key", *["client_ca"] * mutual]
    config = MINIMAL_CONFIG + "".join(f"http.tls.{name} = '{tmp_path / name}'\n" for name in names)

    def execute_over_tls(issuer):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        if issuer:
            issuer.issue_cert("client").configure_cert(context)
        with httpx.Client(
            verify=context, headers=server.http.headers, trust_env=False, timeout=60
        ) as client:
            return client.post(f"{server.url}/v1/execute", json={"code": "print(1)"}).json()[
                "stdout"
            ]

    with (
        Server(config=config) as server,
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))),
    ):
        assert server.url.startswith("https://")
        assert execute_over_tls(authority if mutual else None) == "1\n"
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http") + "/health", trust_env=False)
        for issuer in (None, untrusted_authority) * mutual:
            with pytest.raises(httpx.TransportError):
                execute_over_tls(issuer)


@pytest.mark.parametrize("mutual", [False, True], ids=["server certificate", "client certificates"])
def test_the_sessions_command_trusts_the_certificate_in_the_settings(tmp_path, mutual):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "client_ca")
    names = ["certificate", "key", *["client_ca"] * mutual]
    config = MINIMAL_CONFIG + "".join(f"http.tls.{name} = '{tmp_path / name}'\n" for name in names)

    def issue_certificate():
        certificate = authority.issue_cert("cells.example.com")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "certificate")
        certificate.private_key_pem.write_to_path(tmp_path / "key")

    def run_sessions_command():
        flags = ["--json", "--config", tmp_path / "config", "--data-dir", server.data_dir]
        return subprocess.run(
            [BINARY, "sessions", *flags], capture_output=True, text=True, timeout=60
        )

    issue_certificate()
    with Server(config=config, token=None) as server:
        (tmp_path / "config").write_text(f"listen = '{server.url.partition('://')[2]}'\n{config}")
        process = run_sessions_command()
        assert process.stdout == '{"sessions":[]}\n', process.stderr
        issue_certificate()
        assert "not the one in http.tls.certificate" in run_sessions_command().stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("http.tls = { certificate = '/dev/null', key = '/dev/null' }", "no PEM certificate"),
        ("keys.sales.sha256 = 'a-key-in-plain-text'", "64 hex digits"),
        ("http.peers = ['http://127.0.0.1:1']", "CELLBLOCK_SIGNING_KEY"),
    ],
)
def test_an_invalid_setting_prevents_startup(tmp_path, config, cause):
    (tmp_path / "config").write_text(config)
    command = [
        BINARY,
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--data-dir",
        tmp_path,
        "--config",
        tmp_path / "config",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, cause in process.stderr) == (1, True), process.stderr
