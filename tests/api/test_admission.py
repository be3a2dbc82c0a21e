"""The server rejects work beyond its capacity, and disconnects stalled clients."""

import socket

import pytest
from harness import Server, get_error_message, wait_until


@pytest.fixture(scope="module")
def server():
    config = """
        pool = 0
        environment.preload = []
        capacity = { live_sessions = 2, sessions = 3, queued_cells = 2, memory_mb = 300 }
    """
    with Server(config=config) as server:
        yield server


def get_capacity_error(response):
    assert int(response.headers["Retry-After"]) > 0
    return get_error_message(response, 429)


def test_live_and_total_session_limits(server):
    with server.session() as first, server.session() as second:
        assert "2 live sessions" in get_capacity_error(server.http.post("/v1/sessions"))
        get_capacity_error(server.http.post("/v1/execute", json={"code": "1"}))
        get_capacity_error(second.call("POST", "/fork"))
        first.run("x = 1")
        first.json("POST", "/hibernate")
        with server.session() as third:
            get_capacity_error(first.call("POST", "/execute", json={"code": "x"}))
            third.json("POST", "/hibernate")
            assert "3 sessions" in get_capacity_error(server.http.post("/v1/sessions"))
            assert first.value("x") == "1"


def test_queued_cell_limit(session):
    running = session.start("import time; print(1); time.sleep(60)")
    queued = [session.execute("1", wait=False)["id"] for _ in range(2)]
    assert "waiting" in get_capacity_error(session.call("POST", "/execute", json={"code": "1"}))
    session.json("POST", f"/executions/{running}/cancel")
    assert [session.result(each)["status"] for each in queued] == ["ok", "ok"]


def test_total_memory_limit(server):
    def create_and_delete_session():
        response = server.http.post("/v1/sessions")
        if response.is_success:
            server.http.delete(f"/v1/sessions/{response.json()['id']}")
        return response

    with server.session() as session:
        assert create_and_delete_session().status_code == 201
        session.run("held = bytearray(b'x') * (400 << 20)")
        wait_until(lambda: create_and_delete_session().status_code == 429)
        assert "300 MiB" in get_capacity_error(create_and_delete_session())
        assert session.value("len(held) >> 20") == "400"
    wait_until(lambda: create_and_delete_session().status_code == 201)


def test_stalled_clients_are_disconnected(server, session):
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    request_head = (
        f"PUT {session.path}/files/f HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {session.token}\r\n"
    )
    stalled = [socket.create_connection(address, timeout=90) for _ in range(3)]
    stalled[1].sendall(request_head.encode())
    stalled[2].sendall(f"{request_head}Content-Length: 100\r\n\r\nhalf".encode())
    assert session.value("1+1") == "2"
    for client in stalled:
        with client, client.makefile("rb") as response:
            assert response.read()[:10] in (b"", b"HTTP/1.1 4")
    assert session.json("GET", "/files")["files"] == []
