import contextlib
import json
import uuid

import pytest
from harness import get_error_message, read_events, wait_until
from openapi_spec_validator import validate
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def test_a_session_needs_no_body_and_has_the_default_settings(server):
    response = server.http.post("/v1/sessions")
    assert response.status_code == 201
    created = response.json()
    assert created["limits"] == {
        "memory_mb": 2048,
        "cpus": 2,
        "processes": 256,
        "disk_mb": 4096,
        "output_kb": 1024,
        "code_kb": 1024,
    }
    assert (created["status"], created["timeout_s"], created["retention_s"]) == (
        "idle",
        300,
        604800,
    )
    path = f"/v1/sessions/{created['id']}"
    assert "token" not in server.http.get(path).json()
    assert server.http.delete(path).status_code == 204
    assert created["id"] in get_error_message(server.http.get(path), 404)
    assert not (server.data_dir / "sessions" / created["id"]).exists()


def test_the_kernel_is_a_real_ipykernel_forked_from_the_template(session):
    assert session.value("import sys; 'pandas' in sys.modules") == "True"
    code = "import ipykernel.ipkernel as k; isinstance(get_ipython().kernel, k.IPythonKernel)"
    assert session.value(code) == "True"


def test_sessions_are_listed_in_pages_and_by_metadata(server):
    label = {"batch": uuid.uuid4().hex}
    sessions = [server.session(metadata=label) for _ in range(3)]
    query = {"limit": 2, "metadata": json.dumps(label)}
    first = server.http.get("/v1/sessions", params=query).json()
    second = server.http.get("/v1/sessions", params={**query, "after": first["next"]}).json()
    assert [each["id"] for each in first["sessions"] + second["sessions"]] == [
        s.id for s in sessions
    ]
    assert second["next"] is None
    for session in sessions:
        session.call("DELETE")


def test_changed_settings_apply_to_the_next_cell(session):
    session.run("x = 1")
    changed = session.json("PATCH", timeout_s=0.5, env={"COLOUR": "红"}, limits={"memory_mb": 512})
    assert (changed["limits"]["memory_mb"], changed["limits"]["cpus"]) == (512, 2)
    assert session.value("import os; os.environ['COLOUR'], x", timeout_s=30) == "('红', 1)"
    assert session.execute("while True: pass")["status"] == "timeout"
    assert "kernel" in get_error_message(session.call("PATCH", json={"kernel": "other"}), 400)


def test_a_restart_clears_variables_and_keeps_files(session):
    session.run("x = 1; open('kept.txt', 'w').write('yes')")
    running = session.start("print('begun')\nwhile True: pass")
    queued = session.execute("x", wait=False)["id"]
    session.json("POST", "/restart")
    assert [session.result(id)["status"] for id in (running, queued)] == ["interrupted"] * 2
    result = session.execute("print(open('kept.txt').read()); x")
    assert (result["stdout"], result["error"]["name"]) == ("yes\n", "NameError")
    assert result["execution_count"] == 1


def test_deleting_a_busy_session_interrupts_its_cell(session):
    with session.stream("POST", "/execute", json={"code": "print(1)\nwhile True: pass"}) as stream:
        events = read_events(stream)
        next(name for _, name, _ in events if name == "stdout")
        assert session.call("DELETE").status_code == 204
        assert list(events)[-1][2]["status"] == "interrupted"


def test_status_follows_the_cell(session):
    running = session.start("import time; print(1); time.sleep(60)")
    assert session.json("GET")["status"] == "busy"
    session.json("POST", "/interrupt")
    assert session.result(running)["status"] == "interrupted"
    assert session.json("GET")["status"] == "idle"


def test_the_event_stream_reports_every_event(session):
    with session.stream("GET", "/events") as stream:
        events = read_events(stream)
        assert next(events)[1] == "session"
        execution = session.run("print('hi')")["id"]
        session.upload("a.txt", b"a")
        session.call("DELETE")
        received = list(events)
    names = list(dict.fromkeys(name for _, name, _ in received))
    assert names == ["queued", "started", "stdout", "result", "file_uploaded", "deleted"]
    assert received[0][2]["code"] == "print('hi')"
    assert received[2][2]["execution_id"] == execution


def test_kernels_of_one_session_share_files_and_not_variables(session):
    session.run("x = 1; import os; os.mkdir('sub')")
    other = session.json("POST", "/kernels", cwd="sub")["id"]
    assert (
        session.value("import os; os.getcwd(), 'x' in dir()", kernel_id=other)
        == "('/home/user/sub', False)"
    )
    assert session.call("DELETE", f"/kernels/{other}").status_code == 204
    get_error_message(session.call("POST", "/execute", json={"code": "1", "kernel_id": other}), 404)
    assert "nowhere" in get_error_message(
        session.call("POST", "/kernels", json={"cwd": "nowhere"}), 400
    )
    assert [kernel["id"] for kernel in session.json("GET", "/kernels")["kernels"]] == ["main"]


class TestTokens:
    def test_only_public_routes_need_no_token(self, server):
        unauthorized_client = server.client("wrong")
        assert unauthorized_client.get("/health").status_code == 200
        paths = server.http.get("/openapi.json").json()["paths"]
        for path, operations in paths.items():
            for method, operation in operations.items():
                if operation.get("security") != [{}]:
                    assert unauthorized_client.request(method, path).status_code == 401, (
                        method,
                        path,
                    )

    def test_a_sessions_token_opens_only_that_session(self, server, session):
        session_client = server.client(session.token)
        assert session_client.post(f"{session.path}/execute", json={"code": "1"}).status_code == 200
        with server.session() as other:
            get_error_message(session_client.get(other.path), 403)
        for path in (
            "/v1/sessions",
            "/v1/execute",
            f"{session.path}/fork",
            f"{session.path}/snapshots",
        ):
            get_error_message(
                session_client.post(path, json={"code": "1"} if "execute" in path else {}), 403
            )
        get_error_message(session_client.get("/v1/sessions"), 403)

    @pytest.mark.parametrize(
        ("wider", "narrower"),
        [
            ({"limits": {"memory_mb": 4096}}, {"limits": {"memory_mb": 1024}}),
            ({"timeout_s": 301}, {"timeout_s": 299}),
            ({"retention_s": None}, {"retention_s": 60}),
            ({"idle_timeout_s": 7200}, {"idle_timeout_s": 60}),
        ],
    )
    def test_a_sessions_token_cannot_widen_it(self, server, session, wider, narrower):
        session_client = server.client(session.token)
        get_error_message(session_client.patch(session.path, json=wider), 403)
        assert session_client.patch(session.path, json=narrower).status_code == 200

    def test_a_read_only_token_changes_nothing(self, server, session):
        session.upload("a.txt", b"a")
        reader = server.client(session.json("POST", "/tokens", read_only=True)["token"])
        for route in ("", "/files", "/files/a.txt", "/executions", "/variables"):
            assert reader.get(session.path + route).status_code == 200
        get_error_message(reader.post(f"{session.path}/execute", json={"code": "1"}), 403)
        get_error_message(reader.post(f"{session.path}/packages", json={"packages": ["six"]}), 403)
        for route in ("/interrupt", "/restart", "/undo", "/hibernate", "/tokens", "/kernels"):
            get_error_message(reader.post(session.path + route), 403)
        for method, route in [
            ("PUT", "/files/b"),
            ("DELETE", "/files/a.txt"),
            ("PATCH", ""),
            ("DELETE", ""),
        ]:
            get_error_message(reader.request(method, session.path + route), 403)

    def test_read_only_frontends_leave_capacity_for_a_writer(self, server, session):
        url = f"ws{server.url.removeprefix('http')}/api/kernels/{session.id}/channels?token="
        reader = session.json("POST", "/tokens", read_only=True)["token"]
        with contextlib.ExitStack() as sockets:
            for _ in range(48):
                sockets.enter_context(connect(url + reader, proxy=None))
            with pytest.raises(InvalidStatus, match="429"):
                sockets.enter_context(connect(url + reader, proxy=None))
            sockets.enter_context(connect(url + session.token, proxy=None))

    def test_a_token_expires_and_cannot_issue_a_longer_lived_one(self, server, session):
        short_lived_client = server.client(session.json("POST", "/tokens", expires_in_s=2)["token"])
        get_error_message(
            short_lived_client.post(f"{session.path}/tokens", json={"expires_in_s": 60}), 403
        )
        derived_client = server.client(
            short_lived_client.post(f"{session.path}/tokens").json()["token"]
        )
        with short_lived_client.stream("GET", f"{session.path}/events") as stream:
            assert [name for _, name, _ in read_events(stream)] == ["session"]
        wait_until(lambda: derived_client.get(session.path).status_code == 401)
        assert "expired" in get_error_message(short_lived_client.get(session.path), 401)


def test_the_openapi_document_is_valid_and_complete(server):
    document = server.http.get("/openapi.json").json()
    validate(document)
    assert {"get", "put", "delete"} <= document["paths"]["/v1/sessions/{id}/files/{path}"].keys()
    assert "stdout" in document["components"]["schemas"]["Execution"]["properties"]
