"""A session's secrets appear in no API's output, in no stored file and in no log."""

import json
import os
import uuid

import pytest
from e2b_code_interpreter import Sandbox
from harness import Server, get_displays, get_error_message, read_events
from websockets.sync.client import connect

# Each holds `MARK`, at an offset where no escape or newline splits it.
MARK = "c2VjcmV0"
PEM = f"-----BEGIN KEY-----\n{MARK}\n-----END KEY-----\n"
SECRETS = {
    "a PEM key": PEM,
    "a PEM key from Windows": PEM.replace("\n", "\r\n"),
    "a token with a trailing newline": f"sk-{MARK}\n",
    "a password": f"{MARK}\\'\"&<é🔑",
    "a JSON document": json.dumps({"private_key": PEM}),
}


@pytest.fixture(scope="module")
def server():
    """A dedicated server, so that its whole data directory can be searched."""
    with Server("--pool", "0") as server:
        yield server


TOKEN = f"sk-{MARK}-0123456789"
# Emits the token in separate reads of a pipe, highlighted in part, in a display and in an error.
LEAKING_CELL = """\
import os, sys, time
key = os.environ['KEY']
for stream in (sys.stdout, sys.stderr):
    for chunk in ('split ', key[:4], key[4:7], key[7:], '\\n'):
        stream.write(chunk); stream.flush(); time.sleep(0.02)
print('highlighted', key[:6] + '\\x1b[31m' + key[6:9] + '\\x1b[0m' + key[9:])
print('ends with a prefix: sk-', end='')
display(key)
raise KeyError(key)
"""
EXPECTED_STDOUT = "split [secret]\nhighlighted [secret]\nends with a prefix: sk-"


@pytest.fixture(scope="module")
def session(server):
    with server.session(secrets={"KEY": TOKEN}) as session:
        yield session


def assert_redacted(text):
    assert "[secret]" in text
    assert MARK not in text and TOKEN[-10:] not in text


def test_results_history_and_export_are_redacted_for_a_read_only_token(server, session):
    result = session.execute(f"# {TOKEN}\n{LEAKING_CELL}", metadata={"label": TOKEN})
    assert (result["stdout"], result["stderr"]) == (EXPECTED_STDOUT, "split [secret]\n")
    assert (get_displays(result), result["error"]["value"]) == (["'[secret]'"], "'[secret]'")
    assert_redacted(json.dumps(result))

    reader = server.client(session.json("POST", "/tokens", read_only=True)["token"])
    execution = f"/executions/{result['id']}"
    formats = [f"{execution}?format={name}" for name in ("summary", "notebook", "text")]
    for route in [*formats, "/executions", "/notebook"]:
        assert_redacted(reader.get(f"/v1/sessions/{session.id}{route}").text)
    replay = reader.get(
        f"/v1/sessions/{session.id}{execution}", headers={"Accept": "text/event-stream"}
    )
    assert "event: stdout" in replay.text
    assert_redacted(replay.text)


def test_live_events_are_redacted(session):
    with session.stream("GET", "/events") as response:
        session.start(f"# {TOKEN}\n{LEAKING_CELL}")
        events = []
        for _, name, data in read_events(response):
            events.append((name, data))
            if name == "result":
                break
    assert "".join(data["text"] for name, data in events if name == "stdout") == EXPECTED_STDOUT
    assert_redacted(json.dumps(events))


def test_mcp_results_are_redacted(server, session):
    call = {"name": "run_code", "arguments": {"code": LEAKING_CELL}}
    response = server.client(session.token).post(
        "/mcp",
        json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call},
        headers={"Accept": "application/json, text/event-stream"},
    )
    assert "split [secret]" in response.text
    assert_redacted(response.text)


def test_e2b_results_are_redacted(server, monkeypatch):
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # With either URL unset, the SDK would call E2B's cloud.
    monkeypatch.setenv("E2B_API_URL", server.url)
    monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
    monkeypatch.setenv("E2B_API_KEY", server.token)
    with Sandbox.create() as sandbox:
        route = f"/v1/sessions/{sandbox.sandbox_id}"
        server.http.patch(route, json={"secrets": {"KEY": TOKEN}}).raise_for_status()
        execution = sandbox.run_code(LEAKING_CELL)
    assert "".join(execution.logs.stdout) == EXPECTED_STDOUT
    assert_redacted(execution.to_json())


def exchange_jupyter_messages(server, session, msg_type, **content):
    """Sends one request, and returns `(msg_type, content)` of its reply and IOPub messages."""
    url = f"ws{server.url.removeprefix('http')}/api/kernels/{session.id}/channels"
    header = {"msg_id": uuid.uuid4().hex, "msg_type": msg_type, "session": "test"}
    request = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
    messages, has_reply, is_idle = [], False, False
    with connect(f"{url}?token={server.token}", proxy=None) as socket:
        socket.send(json.dumps(request | {"channel": "shell"}))
        while not (has_reply and is_idle):
            message = json.loads(socket.recv(timeout=60))
            has_reply |= message["channel"] == "shell"
            is_idle |= message["content"].get("execution_state") == "idle"
            messages.append((message["header"]["msg_type"], message["content"]))
    return messages


def test_jupyter_messages_are_redacted(server, session):
    messages = exchange_jupyter_messages(
        server, session, "execute_request", code=f"# {TOKEN}\n{LEAKING_CELL}"
    )
    streams = [content for msg_type, content in messages if msg_type == "stream"]
    stdout = "".join(content["text"] for content in streams if content["name"] == "stdout")
    assert stdout.replace("\x1b[0m", "") == EXPECTED_STDOUT
    assert_redacted(json.dumps(messages))
    inspection = exchange_jupyter_messages(
        server, session, "inspect_request", code="key", cursor_pos=3, detail_level=0
    )
    assert_redacted(json.dumps(inspection))


def test_stream_messages_are_redacted_across_message_boundaries(session):
    """Kernels of other languages print through IOPub, not through the pipes."""
    result = session.run(
        "import os; kernel = get_ipython().kernel\n"
        "for character in os.environ['KEY']:\n"
        "    content = {'name': 'stdout', 'text': character}\n"
        "    kernel.session.send(kernel.iopub_socket, 'stream', content, kernel.get_parent())"
    )
    assert result["stdout"] == "[secret]"


def test_variables_and_table_pages_are_redacted(session):
    session.run(
        "import os, pandas as pd; key = os.environ['KEY']\n"
        "table = pd.DataFrame({key: [key, {key: 1}]})"
    )
    for route in ("/variables", "/variables/key", "/variables/table"):
        assert_redacted(session.call("GET", route).text)


def test_a_crash_stack_is_redacted(session):
    result = session.execute(
        "import os; exec(compile('import ctypes; ctypes.string_at(0)', os.environ['KEY'], 'exec'))"
    )
    assert result["status"] == "crashed"
    assert_redacted("\n".join(result["error"]["traceback"]))


def test_output_is_redacted_before_it_is_truncated(server):
    with server.session(secrets={"KEY": "Z" + "Q" * 98 + "Z"}, limits={"output_kb": 1}) as session:
        result = session.execute(
            "import os; text = os.environ['KEY'] * 5000\n"
            "print(text); display(text); raise KeyError(text)"
        )
    assert result["truncated"]
    assert "Q" not in json.dumps(result)


def test_a_secret_does_not_corrupt_the_protocol(server):
    words = ["status", "stdout", "traceback", "evalue", "summary", "needs_snapshot"]
    with server.session(secrets={word.upper(): word for word in words}) as session:
        result = session.execute("x = 1; print('stdout'); raise ValueError('status')")
        assert (result["stdout"], result["error"]["value"]) == ("[secret]\n", "[secret]")
        assert '"summary"' in session.call("GET", "/variables").text


@pytest.mark.parametrize("secret", SECRETS.values(), ids=SECRETS)
def test_a_secret_is_redacted_in_every_encoding(server, secret):
    with server.session(secrets={"KEY": secret}) as session:
        result = session.execute(
            "import json, os, pandas as pd\n"
            "print(os.environ['KEY'], os.environ['KEY'].strip(), json.dumps(os.environ['KEY']))\n"
            "if os.environ['KEY'][0] == '{': print(json.loads(os.environ['KEY'])['private_key'])\n"
            "display(os.environ['KEY'], pd.DataFrame([os.environ['KEY']]))\n"
            f"raise KeyError({secret!r})"
        )
        assert result["error"]["name"] == "KeyError"
        assert "[secret]" in result["stdout"] and MARK not in json.dumps(result)
        session.json("POST", "/hibernate")
        # The cell's source is IPython's `In`, and saved with the variables.
        assert set(server.find_files_containing(MARK)) <= {"main.variables"}


def test_a_replaced_secret_is_still_redacted(server):
    with server.session(secrets={"KEY": "the-old-value"}) as session:
        execution = session.start(
            "import os, time; print(os.environ['KEY'])\n"
            "while not os.path.exists('go'): time.sleep(0.01)"
        )
        session.json("PATCH", secrets={"KEY": "the-new-value"})
        session.upload("go", b"")
        session.run("print(os.environ['KEY'])")
        session.json("POST", "/hibernate")
        assert session.result(execution)["stdout"] == "[secret]\n"
        assert (
            server.find_files_containing("the-old-value")
            == server.find_files_containing("the-new-value")
            == []
        )


def test_a_star_import_of_os_does_not_save_the_environment(server):
    with server.session(secrets={"KEY": "only-in-the-environment"}) as session:
        session.run("from os import *")
        session.json("POST", "/hibernate")
        assert server.find_files_containing("only-in-the-environment") == []
        assert session.value("environb[b'KEY']") == "b'[secret]'"


def test_a_path_and_a_number_are_redacted(server):
    with server.session(secrets={"PIN": "8675309123"}) as session:
        session.upload("8675309123.txt", b"")
        session.run("import os; display({'application/json': [int(os.environ['PIN'])]}, raw=True)")
        session.json("POST", "/hibernate")
        assert server.find_files_containing("8675309123") == []


def test_the_reason_for_skipping_a_variable_is_redacted(server):
    with server.session(secrets={"KEY": "in-a-reason"}) as session:
        session.run(
            "import os\nclass Client:\n"
            "    def __reduce__(self): raise ValueError(os.environ['KEY'])\nclient = Client()"
        )
        [loss] = session.json("POST", "/snapshots")["skipped"]
        assert loss["reason"] == "not saved: ValueError: [secret]"


def test_the_stderr_of_a_kernel_that_does_not_start_is_redacted(server):
    response = server.http.post("/v1/sessions", json={"secrets": {"PYTHONHOME": "/not-a-home"}})
    assert "PYTHONHOME = '[secret]'" in get_error_message(response, 500)
    assert server.find_files_containing("/not-a-home") == []


def test_secrets_are_redacted_whole_and_once(server):
    with server.session(secrets={"A": "secret", "B": "secret-and-more"}) as session:
        session.run("'secret-and-more secret'" + " " * 20_000)
    [code] = [
        line["code"]
        for line in server.read_audit_log()
        if line.get("session") == session.id and "code" in line
    ]
    assert (code.strip(), len(code)) == ("'[secret] [secret]'", 16 * 1024)


def test_a_secret_is_redacted_in_json_keys_and_values(server):
    with server.session(secrets={"KEY": 'pässwörd/"🔑\x1b'}) as session:
        execution = session.run(
            "import os; key = os.environ['KEY']\n"
            "display({'application/json': [key]}, metadata={key: key}, raw=True)"
        )["id"]
        session.json("POST", "/hibernate")
        stored = session.json("GET", f"/executions/{execution}?format=notebook")
    [output] = stored["outputs"]
    assert output["data"] == {"application/json": ["[secret]"]}
    assert output["metadata"] == {"[secret]": "[secret]"}


def test_redaction_preserves_the_format_of_the_stored_history(server):
    with server.session(secrets={"LOG": "stdout", "KEY": "open-sesame"}) as session:
        execution = session.execute(
            "import os; key = os.environ['KEY']; print(key)\n"
            "for each in ({key: 1}, [key, 10**400], [2**70]):\n"
            "    display({'application/json': each}, raw=True)\n"
            "open(key, 'w'); raise KeyError(key)"
        )["id"]
        session.json("POST", "/hibernate")
        stored = session.result(execution)
        history = server.data_dir / "sessions" / session.id / "history.jsonl"
        assert "open-sesame" not in history.read_text()
    assert stored["stdout"] == "[secret]\n"
    assert get_displays(stored, "application/json") == [
        {"[secret]": 1},
        ["[secret]", 10**400],
        [2**70],
    ]


@pytest.mark.parametrize("terminal", [None, {"rows": 24, "cols": 80}], ids=["pipe", "terminal"])
def test_the_output_of_a_command_is_redacted(session, terminal):
    command = 'printf %s "${KEY:0:5}"; sleep 0.1; printf "%s sk-" "${KEY:5}"'
    request = {"argv": ["bash", "-c", command], "terminal": terminal}
    with session.stream("POST", "/commands", json=request) as response:
        events = [(name, data) for _, name, data in read_events(response)]
    assert "".join(data["text"] for name, data in events if name == "stdout") == "[secret] sk-"
    assert dict(events)["result"]["stdout"] == "[secret] sk-"


def test_an_install_log_is_redacted(session):
    # uv quotes the requirement when it reports that the local file is missing.
    installation = session.json("POST", "/packages", packages=[f"./{TOKEN}/a-1-py3-none-any.whl"])
    assert installation["status"] == "error"
    assert_redacted(installation["log"])


def test_a_one_shot_run_returns_a_file_whose_name_contains_a_secret(server):
    request = {
        "code": "open('analytics.csv', 'w').write('1')",
        "secrets": {"USER_NAME": "analytics"},
        "return_files": True,
    }
    response = server.http.post("/v1/execute", json=request)
    assert response.status_code == 200, response.text
    assert list(response.json()["file_contents"]) == ["analytics.csv"]
