"""`Origin`, `Host` and CORS. Host names appear only in headers; all requests go to loopback."""

import httpx
import pytest
from harness import Server, get_error_message
from websockets.exceptions import InvalidStatus

ALLOWED_ORIGIN = "https://app.example.com"
CONFIG = f"""
[http]
allowed_origins = ["{ALLOWED_ORIGIN}"]
allowed_hosts = ["cells.example.com", "*.cells.example.net"]
"""
PREFLIGHT = {
    "Access-Control-Request-Method": "PUT",
    "Access-Control-Request-Headers": "authorization",
}


@pytest.fixture(scope="module")
def configured_server():
    with Server("--pool", "0", config=CONFIG) as server:
        yield server


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", ALLOWED_ORIGIN]
)
def test_other_origins_are_rejected_by_default(server, connect_client, session, origin):
    headers = {"Origin": origin}
    for route in (f"{session.path}/execute", "/api/kernels", "/mcp", "/v2/sandboxes"):
        assert origin in get_error_message(server.http.post(route, headers=headers), 403)
    assert server.http.options("/v1/sessions", headers=headers | PREFLIGHT).status_code == 403
    assert "access-control-allow-origin" not in session.call("GET", headers=headers).headers
    with pytest.raises(InvalidStatus, match="403"):
        connect_client(session.id, origin=origin)


def test_the_servers_own_origin_is_allowed(connect_client, server, session):
    assert connect_client(session.id, origin=server.url).run("1").value == "1"
    proxied = {"Origin": "https://cells.example.org", "X-Forwarded-Host": "cells.example.org"}
    for headers in ({"Origin": server.url}, proxied):
        assert session.call("POST", "/interrupt", headers=headers).is_success


def test_a_listed_origin_gets_cors(configured_server, connect_client):
    headers = {"Origin": ALLOWED_ORIGIN}
    preflight = httpx.options(
        f"{configured_server.url}/api/kernels", headers=headers | PREFLIGHT, trust_env=False
    )
    assert preflight.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-credentials" not in preflight.headers
    created = configured_server.http.post("/api/kernels", headers=headers)
    missing = configured_server.http.get("/api/kernels/none", headers=headers)
    for response in (created, missing):
        assert response.headers["access-control-allow-origin"] == ALLOWED_ORIGIN
    assert (
        connect_client(created.json()["id"], server=configured_server, origin=ALLOWED_ORIGIN)
        .run("1")
        .value
        == "1"
    )
    for origin in (
        ALLOWED_ORIGIN + ".other.example",
        ALLOWED_ORIGIN + ":8443",
        "http://app.example.com",
    ):
        assert (
            configured_server.http.post("/api/kernels", headers={"Origin": origin}).status_code
            == 403
        )
        read = configured_server.http.get("/api/kernels", headers={"Origin": origin})
        assert "access-control-allow-origin" not in read.headers


def test_private_host_names_are_allowed_by_default(server):
    names = ["localhost:1", "[::1]:8700", "192.0.2.7", "cellblock:8700", "cellblock.tools.svc"]
    for host in [*names, "cellblock.tools.svc.cluster.local.", "HOST.docker.internal"]:
        assert server.http.get("/v1/sessions", headers={"Host": host}).status_code == 200, host


def test_a_public_name_must_be_listed(server, configured_server):
    for host in ("rebound.example", "localhost.rebound.example", "127.0.0.1.rebound.example:8700"):
        for route in ("/", "/v1/sessions", "/api/kernels", "/mcp"):
            assert host in get_error_message(server.http.get(route, headers={"Host": host}), 403)
    assert server.http.get("/health", headers={"Host": "rebound.example"}).status_code == 200
    statuses = {"cells.example.com:443": 200, "a.cells.example.net": 200, "acells.example.net": 403}
    for host, status in statuses.items():
        assert (
            configured_server.http.get("/v1/sessions", headers={"Host": host}).status_code == status
        )


def test_a_proxied_request_with_a_valid_token_may_use_any_host(server):
    headers = {"Host": "cells.example.org", "X-Forwarded-For": "192.0.2.7"}
    assert server.http.get("/v1/sessions", headers=headers).status_code == 200
    page = server.client("guessed")
    assert page.get("/api/kernels", headers=headers, params={"token": server.token}).is_success
    assert "Host cells.example.org is not allowed" in get_error_message(
        page.get("/", headers=headers), 403
    )
