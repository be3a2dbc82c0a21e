"""Jupyter's messages, on the websocket."""

import json

import pytest
from harness import wait_until

ECHO = """
import comm
def opened(channel, _):
    channel.on_msg(lambda got: channel.send(got['content']['data'], buffers=got['buffers'][::-1]))
comm.get_comm_manager().register_target('echo', opened)
"""


def send_comm(client, message_type, buffers=(), **content):
    return client.collect(client.send(message_type, content, buffers=buffers), expect_reply=False)


@pytest.mark.parametrize("v1", [False, True])
def test_a_cell_produces_the_standard_message_sequence(connect_client, session, v1):
    client = connect_client(session.id, v1=v1)
    cell = client.run("print('数', end='')\n6 * 7", user_expressions={"twice": "2 * 2"})
    message_types = [message["header"]["msg_type"] for message in cell]
    assert message_types == [
        "status",
        "execute_input",
        "stream",
        "execute_result",
        "execute_reply",
        "status",
    ]
    assert (cell.get_text(), cell.value, cell.reply["execution_count"]) == ("数", "42", 1)
    assert cell.reply["user_expressions"]["twice"]["data"]["text/plain"] == "4"
    assert {message["header"]["session"] for message in cell} == {session.id}
    silent = client.run("1", silent=True)
    assert not silent.get_contents("execute_input") and silent.reply["execution_count"] == 1
    assert client.run("2").reply["execution_count"] == 2
    assert session.value("_") == "2"


@pytest.mark.parametrize("v1", [False, True])
def test_comms_carry_buffers_both_ways(connect_client, session, v1):
    client = connect_client(session.id, v1=v1)
    client.run(ECHO)
    send_comm(client, "comm_open", comm_id="c", target_name="echo", data={})
    buffers = [bytes(range(256)) * 4000, b"", b"\xff"]
    (echo,) = send_comm(client, "comm_msg", buffers, comm_id="c", data={"n": 2**70})[1:-1]
    assert echo["content"]["data"] == {"n": 2**70}
    assert [bytes(buffer) for buffer in echo["buffers"]] == buffers[::-1]
    assert client.request("comm_info_request").reply["comms"] == {"c": {"target_name": "echo"}}


def test_a_message_with_only_required_fields_runs(client):
    header = {"msg_id": "m", "msg_type": "execute_request", "date": ""}
    client.socket.send(json.dumps({"header": header, "content": {"code": "1 + 1"}}))
    cell = client.collect("m")
    assert cell.value == "2"
    assert cell[-2]["msg_type"] == "execute_reply"


def test_completion_inspection_and_help(client):
    client.run("def revenue(year):\n    'In euros.'")
    assert (
        "revenue" in client.request("complete_request", code="reve", cursor_pos=4).reply["matches"]
    )
    described = client.request("inspect_request", code="revenue", cursor_pos=3, detail_level=0)
    assert "In euros." in described.reply["data"]["text/plain"]
    assert client.request("is_complete_request", code="if 1:").reply["status"] == "incomplete"
    assert client.run("revenue?").reply["payload"][0]["source"] == "page"
    history = client.request(
        "history_request", hist_access_type="tail", n=5, raw=True, output=False
    )
    assert history.reply["status"] == "ok"


def test_input_request_goes_only_to_the_client_that_ran_the_cell(connect_client, session, client):
    other = connect_client(session.id)
    cell = client.start("print('before')\ninput('Name? ')", allow_stdin=True)
    assert client.receive_until("input_request")["content"]["prompt"] == "Name? "
    client.send("input_reply", {"value": "数"}, "stdin")
    assert client.collect(cell).value == "'数'"
    broadcast = other.collect(cell, expect_reply=False)
    assert broadcast.get_text() == "before\n"
    assert {message["channel"] for message in broadcast} == {"iopub"}

    cell = client.start("input()", allow_stdin=True)
    client.receive_until("input_request")
    assert client.request("interrupt_request", "control").reply["status"] == "ok"
    assert client.collect(cell).reply["ename"] == "KeyboardInterrupt"


def test_a_busy_kernel_describes_itself_and_stays_busy(server, connect_client, session, client):
    cell = client.start("print('on')\nwhile True: pass")
    client.receive_until("stream")
    late = connect_client(session.id)
    for channel in ("shell", "control"):
        info = late.request("kernel_info_request", channel).reply
        assert (info["status"], info["language_info"]["name"]) == ("ok", "python")
        assert late.receive()["content"] == {"execution_state": "busy"}
    assert server.http.get(f"/api/kernels/{session.id}").json()["execution_state"] == "busy"
    assert server.http.post(f"/api/kernels/{session.id}/interrupt").status_code == 204
    assert [error["ename"] for error in client.collect(cell).get_contents("error")] == [
        "KeyboardInterrupt"
    ]
    assert all(message["parent_header"]["msg_id"] == cell for message in client.received)


@pytest.mark.parametrize(("stop", "status"), [(True, "aborted"), (False, "ok")])
def test_stop_on_error(client, stop, status):
    failing = client.start("input(); 1 / 0", allow_stdin=True, stop_on_error=stop)
    following = client.start("1")
    client.receive_until("input_request")
    client.send("input_reply", {"value": ""}, "stdin")
    assert client.collect(failing).reply["ename"] == "ZeroDivisionError"
    assert client.collect(following).reply["status"] == status
    assert client.run("2").value == "2"


def test_a_rollback_is_reported_in_the_cell_and_preserves_comms(client):
    client.run(ECHO + "kept = 7")
    crash = client.run("import os\nkept = 8\nprint('last words')\nos.abort()")
    assert crash.reply["ename"] == crash.get_contents("error")[0]["ename"] == "KernelCrashed"
    assert crash.get_text() == "last words\n"
    assert "as they were when the previous cell ended" in crash.get_text("stderr")
    after = client.run("kept")
    assert (after.value, after.reply["execution_count"]) == ("7", 3)
    send_comm(client, "comm_open", comm_id="c", target_name="echo", data={})
    assert send_comm(client, "comm_msg", comm_id="c", data={}).get_contents("comm_msg")


def test_an_open_comm_works_after_hibernation(client, session):
    client.run(ECHO)
    send_comm(client, "comm_open", comm_id="c", target_name="echo", data={})
    session.json("POST", "/hibernate")
    client.run("1")
    assert send_comm(client, "comm_msg", comm_id="c", data={}).get_contents("comm_msg")


def test_an_output_widget_is_sent_its_prints(client):
    cell = client.run(
        "import ipywidgets\nout = ipywidgets.Output()\nprint('a', end='')\n"
        "with out: print('b', end='')\nprint('c', end='')"
    )
    sequence = [
        message["content"].get("text") or bool(message["content"]["data"]["state"]["msg_id"])
        for message in cell
        if message["msg_type"] in ("stream", "comm_msg")
    ]
    assert sequence == ["a", True, "b", False, "c"]

    # A reloaded page requests the widget states through this comm.
    control = {"comm_id": "control", "target_name": "jupyter.widget.control", "data": {}}
    header = {"msg_id": "open", "msg_type": "comm_open"}
    open_message = {"header": header, "metadata": {"version": "1.0.0"}, "content": control}
    client.socket.send(json.dumps(open_message))
    (response,) = send_comm(
        client, "comm_msg", comm_id="control", data={"method": "request_states"}
    ).get_contents("comm_msg")
    assert "OutputModel" in {state["model_name"] for state in response["data"]["states"].values()}


def test_a_thread_prints_under_the_last_cell(session, client):
    cell = client.start(
        "import os, threading, time\n"
        "def late():\n    while not os.path.exists('go'): time.sleep(0.01)\n    print('late')\n"
        "threading.Thread(target=late).start()"
    )
    client.collect(cell)
    client.request("is_complete_request", code="1")
    session.json("GET", "/variables")
    session.upload("go", b"")
    assert client.receive_until("stream")["parent_header"]["msg_id"] == cell


def test_cells_from_other_apis_are_broadcast_and_frontend_cells_are_audited(
    server, session, client
):
    session.run("'from an agent'")
    assert client.receive_until("execute_input")["content"]["code"] == "'from an agent'"
    client.run("'from a notebook'")

    def count_finished_executions():
        entries = [entry for entry in server.read_audit_log() if entry.get("session") == session.id]
        return sum(entry["event"] == "execution_finished" for entry in entries)

    wait_until(lambda: count_finished_executions() == 2)


def test_an_invalid_request_gets_an_error_reply(server, connect_client):
    with server.session(profile="strict") as session:
        client = connect_client(session.id)
        assert "code_kb" in client.run("1\n" * 3000).reply["evalue"]
        assert client.run("import subprocess").reply["ename"] == "forbidden"
        assert "code" in client.request("execute_request").reply["evalue"]
        assert "control" in client.request("execute_request", "control", code="1").reply["evalue"]
        assert "debug_request" in client.request("debug_request", "control").reply["evalue"]
        nested = json.loads("[" * 200 + "]" * 200)
        assert (
            "malformed"
            in send_comm(client, "comm_msg", data=nested).get_contents("error")[0]["evalue"]
        )
        assert client.run("1").value == "1"


def test_a_widgets_message_reaches_a_cell_that_awaits_and_waits_for_one_that_does_not(client):
    client.run(
        "import asyncio, comm\ngot = asyncio.Queue()\nbox = comm.create_comm('t', comm_id='c')\n"
        "box.on_msg(lambda message: got.put_nowait(message['content']['data']['n']))"
    )
    awaiting = client.start("sum([await got.get() for _ in range(300)])")
    for _ in range(300):
        send_comm(client, "comm_msg", comm_id="c", data={"n": 1})
    assert client.collect(awaiting).value == "300"

    blocked = client.start("input(); got.qsize()", allow_stdin=True)
    client.receive_until("input_request")
    client.send("comm_msg", {"comm_id": "c", "data": {"n": 1}})
    client.send("input_reply", {"value": ""}, "stdin")
    assert client.collect(blocked).value == "0"
    assert client.run("await asyncio.sleep(0); got.qsize()").value == "1"
