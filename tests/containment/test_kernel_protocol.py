"""A kernel that violates the protocol fails one cell, and server memory stays bounded."""

import psutil
import pytest

PRELUDE = """
import json, os, signal, socket, struct, time
kernel = get_ipython().kernel
x = 1

def send_message(content, signature=None, extra=(), kind="stream"):
    header = kernel.session.msg_header(kind)
    parent = kernel.get_parent()["header"]
    parts = [json.dumps(header).encode(), json.dumps(parent).encode(), b"{}", content]
    signature = signature or kernel.session.sign(parts)
    kernel.iopub_socket.send_multipart([b"<IDS|MSG>", signature, *parts, *extra])

def write_raw(data):
    with open(kernel.iopub_socket.fileno(), "wb", closefd=False) as iopub:
        iopub.write(data)

duplicate_socket = lambda: socket.socket(fileno=os.dup(kernel.iopub_socket.fileno()))
TEXT = b'{"name": "stdout", "text": "received"}'
build_nested_json = lambda closed: TEXT[:-1] + b', "x": ' + b"[" * 100_000 + b"]" * closed + b"}"
"""

VIOLATIONS = {
    "a bad signature": ("send_message(TEXT, b'0' * 64)", "signature", "send_message(TEXT)"),
    "content that is not JSON": ("send_message(b'{\"name\": ')", "JSON", "send_message(TEXT)"),
    "unterminated nested JSON": (
        "send_message(build_nested_json(0))",
        "JSON",
        "send_message(build_nested_json(100_000))",
    ),
    "an oversized message": (
        "send_message(TEXT, extra=[bytes(100 << 20)])",
        "bytes",
        "send_message(TEXT, extra=[bytes(1 << 20)])",
    ),
    "too many parts": (
        "send_message(TEXT, extra=[b''] * 100_000)",
        "parts",
        "send_message(TEXT, extra=[b''] * 100)",
    ),
    "no delimiter": (
        "kernel.iopub_socket.send_multipart([b'a', b'b'])",
        "protocol",
        "send_message(TEXT)",
    ),
    "a frame that declares a tebibyte": (
        "write_raw(b'\\x02' + struct.pack('>Q', 1 << 40))",
        "bytes",
        "write_raw(b''); send_message(TEXT)",
    ),
    "too many empty frames": (
        "write_raw(b'\\x01\\x00' * 10_000_000)",
        "parts",
        "write_raw(b''); send_message(TEXT)",
    ),
    "a closed socket": (
        "duplicate_socket().shutdown(socket.SHUT_RDWR)",
        "",
        "duplicate_socket().close(); send_message(TEXT)",
    ),
}


@pytest.fixture(scope="module")
def session(server):
    with server.session() as session:
        session.run(PRELUDE)
        yield session


@pytest.fixture(autouse=True)
def check_server_memory(server):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    yield
    assert process.memory_info().rss - before < 200 * 2**20


@pytest.mark.parametrize("name", VIOLATIONS)
def test_a_protocol_violation_terminates_the_kernel(session, name):
    violation, expected_message, valid_code = VIOLATIONS[name]
    result = session.execute(f"x = 2\ntry: {violation}\nexcept OSError: pass\ntime.sleep(20)")
    assert (result["status"], result["variables"]) == ("crashed", "rolled_back")
    assert expected_message in result["error"]["value"]
    assert session.run(f"assert x == 1; {valid_code}")["stdout"] == "received"


def test_a_flood_of_messages_is_bounded(session):
    display = """b'{"data": {"text/plain": "' + b'y' * 10_000 + b'"}, "metadata": {}}'"""
    flood = (
        "until = time.time() + {}\nwhile time.time() < until: send_message({}, kind='display_data')"
    )
    result = session.execute(flood.format(30, display), timeout_s=3)
    assert result["status"] == "timeout"
    assert 0 < len(result["results"]) <= 1000
    assert session.run("send_message(TEXT)")["stdout"] == "received"


def test_a_kernel_that_stops_itself_is_replaced(session):
    session.run("os.kill(os.getpid(), signal.SIGCONT)")
    result = session.execute("x = 2; os.kill(os.getpid(), signal.SIGSTOP)", timeout_s=1)
    assert (result["status"], result["variables"]) == ("timeout", "rolled_back")
    assert session.value("x") == "1"


def test_a_false_execute_reply_does_not_bypass_the_timeout(server):
    false_reply_code = """
kernel.session.send(kernel.shell_stream, "execute_reply", {"status": "ok"}, kernel.get_parent())
send_message(b'{"execution_state": "idle"}', kind="status")
time.sleep(600)
"""
    with server.session(checkpoints=False) as session:
        session.run(PRELUDE)
        session.execute(false_reply_code, timeout_s=1)
        assert session.execute("1", timeout_s=1)["status"] == "timeout"
        assert session.value("1+1") == "2"


def test_invalid_data_on_the_control_socket_preserves_variables(server):
    with server.session() as session:
        session.run(
            "import gc; x = 1; "
            "client = next(o for o in gc.get_objects() if type(o).__name__ == 'ControlSocket')"
        )
        session.execute("client._socket.sendall(b'invalid\\n' * 10**6)")
        assert session.value("x") == "1"
        variables = session.json("GET", "/variables")["variables"]
        assert [variable["name"] for variable in variables] == ["x", "client"]
