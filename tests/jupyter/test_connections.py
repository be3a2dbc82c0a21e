"""Websocket connections: reconnects, slow readers, malformed frames and kernel shutdown."""

import json
import struct

import psutil
import pytest
from harness import wait_until
from websockets.exceptions import ConnectionClosed, InvalidStatus


def receive_close_frame(client):
    """Reads until the socket closes, and returns the server's close frame."""
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            client.receive()
    return closed.value.rcvd


def count_connections(server, kernel):
    return server.http.get(f"/api/kernels/{kernel}").json()["connections"]


def test_a_reconnecting_client_receives_missed_messages(server, connect_client, session):
    first = connect_client(session.id, name="tab")
    cell = first.start(
        "import os, time\nprint('seen', end='')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nprint('missed')"
    )
    first.receive_until("stream")
    first.socket.close()
    wait_until(lambda: count_connections(server, session.id) == 0)
    session.upload("go", b"")
    session.run("pass")

    other_client = connect_client(session.id, name="another tab")
    assert other_client.request("kernel_info_request") == other_client.received
    replayed = connect_client(session.id, name="tab").collect(cell)
    assert (replayed.get_text(), replayed.reply["status"]) == ("missed\n", "ok")


def test_a_second_connection_with_one_name_replaces_the_first(connect_client, session):
    first, second = connect_client(session.id, name="tab"), connect_client(session.id, name="tab")
    assert "connected again" in receive_close_frame(first).reason
    assert second.run("1").value == "1"


def test_a_slow_client_loses_output_but_receives_the_reply(connect_client, session):
    client = connect_client(session.id, max_queue=1, ping_interval=None)
    cell = client.start(
        "import comm\nbox = comm.create_comm('t')\n"
        "for _ in range(100): box.send(buffers=[bytes(2**20)])"
    )
    wait_until(lambda: session.json("GET", "/executions")["executions"])
    session.run("pass")
    cell = client.collect(cell)
    assert 64 <= len(cell.get_contents("comm_msg")) < 100
    assert "Some output was left out" in cell.get_text("stderr")
    assert cell.reply["status"] == "ok"
    assert client.run("print('all again')").get_text() == "all again\n"


def test_disconnected_clients_leak_no_sockets(server, connect_client, session):
    process = psutil.Process(server.process.pid)
    port = int(server.url.rpartition(":")[2])

    def list_peer_addresses():
        return {c.raddr for c in process.net_connections("tcp") if c.laddr.port == port}

    before = len(list_peer_addresses())
    for index in range(80):
        client = connect_client(session.id, name=str(index))
        client.request("kernel_info_request")
        client.socket.close() if index % 2 else client.socket.close_socket()
    wait_until(
        lambda: count_connections(server, session.id) == 0 and len(list_peer_addresses()) <= before
    )

    for _ in range(64):
        connect_client(session.id)
    with pytest.raises(InvalidStatus, match="429"):
        connect_client(session.id)


def test_a_socket_outlives_hibernation_and_restart(server, connect_client, session, client):
    client.run("kept = 7")
    session.json("POST", "/hibernate")
    assert client.request("kernel_info_request", "control").reply["status"] == "ok"
    session.json("POST", "/hibernate")
    assert connect_client(session.id).request("kernel_info_request").reply["status"] == "ok"
    assert server.http.get(f"/api/kernels/{session.id}").json()["execution_state"] == "idle"
    assert session.json("GET")["status"] == "hibernated"
    woken = client.run("kept")
    assert woken.value == "7"
    assert "hibernated" in woken.get_text("stderr")

    running = client.start("print('on')\nwhile True: pass")
    client.receive_until("stream")
    assert server.http.post(f"/api/kernels/{session.id}/restart").json()["id"] == session.id
    assert "restarted" in client.collect(running).reply["evalue"]
    after = client.run("kept = 8; kept")
    assert after.reply["execution_count"] == 1
    assert client.request("shutdown_request", "control", restart=True).reply["restart"]
    assert client.run("kept").reply["ename"] == "NameError"


def test_a_deleted_session_sends_dead_and_closes(session, client):
    cell = client.start("print('on')\nwhile True: pass")
    client.receive_until("stream")
    session.call("DELETE")
    assert "deleted" in client.collect(cell).reply["evalue"]
    assert receive_close_frame(client).code == 1000
    assert client.received[-1]["content"] == {"execution_state": "dead"}


def test_shutdown_request_ends_only_a_kernel_that_jupyter_started(
    server, connect_client, kernel, client
):
    assert "delete its files" in client.request("shutdown_request", "control").reply["evalue"]
    kernel_client = connect_client(kernel)
    assert (
        kernel_client.request("shutdown_request", "control", restart=False).reply["status"] == "ok"
    )
    assert receive_close_frame(kernel_client).code == 1000
    assert server.http.get(f"/api/kernels/{kernel}").status_code == 404


def test_a_read_only_token_watches_but_cannot_run(server, connect_client, session):
    writer = connect_client(session.id, session.token, name="tab")
    token = session.json("POST", "/tokens", read_only=True)["token"]
    read_only_client = connect_client(session.id, token, name="tab")
    assert read_only_client.request("kernel_info_request").reply["status"] == "ok"
    cell = writer.start("input()", allow_stdin=True)
    writer.receive_until("input_request")
    for message_type in ("execute", "complete", "interrupt", "shutdown"):
        assert (
            "read-only"
            in read_only_client.request(f"{message_type}_request", code="1").reply["evalue"]
        )
    read_only_client.collect(
        read_only_client.send("input_reply", {"value": "watcher"}, "stdin"), expect_reply=False
    )
    for route in ("interrupt", "restart"):
        assert server.client(token).post(f"/api/kernels/{session.id}/{route}").status_code == 403
    writer.send("input_reply", {"value": "writer"}, "stdin")
    assert read_only_client.collect(cell, expect_reply=False).value == "'writer'"


def test_a_socket_needs_a_token_for_its_session_and_ends_with_it(
    server, connect_client, session, kernel
):
    with pytest.raises(InvalidStatus, match="401"):
        connect_client(session.id, "wrong")
    with pytest.raises(InvalidStatus, match="403"):
        connect_client(kernel, session.token)
    expiring_client = connect_client(
        session.id, session.json("POST", "/tokens", expires_in_s=2)["token"]
    )
    assert receive_close_frame(expiring_client).reason == "the token has expired"


MALFORMED = {
    "not JSON": (False, "{", "malformed"),
    "no type": (False, '{"header": {}}', "msg_type"),
    "a huge header": (False, json.dumps({"header": {"msg_id": "x" * 5000}}), "4096"),
    "an empty frame": (False, b"", "offsets"),
    "offsets past the end": (False, struct.pack("!III", 2, 12, 99), "offsets"),
    "a huge count": (True, struct.pack("<Q", 2**63), "offsets"),
    "offsets in reverse": (True, struct.pack("<QQQ", 2, 24, 8), "offsets"),
    "too few parts": (True, struct.pack("<QQQ", 2, 24, 24), "too few"),
}


def test_a_malformed_message_closes_its_socket_with_the_cause(connect_client, session, client):
    for case, (v1, frame, cause) in MALFORMED.items():
        sender = connect_client(session.id, v1=v1)
        sender.socket.send(frame)
        close = receive_close_frame(sender)
        assert (close.code, cause in close.reason) == (1007, True), case
    sender = connect_client(session.id)
    # Send only the header of a masked binary frame, which declares its length.
    sender.socket.socket.sendall(struct.pack("!BBQI", 0x82, 0xFF, 64 * 2**20 + 1, 0))
    assert str(64 * 2**20) in receive_close_frame(sender).reason
    assert client.run("1").value == "1"
