"""One-shot runs, the strict profile and the code pre-check."""

import base64

from harness import get_displays, get_error_message


def execute_one_shot(server, code, **options):
    response = server.http.post("/v1/execute", json={"code": code, **options})
    assert response.status_code == 200, response.text
    return response.json()


def list_session_ids(server):
    return [session["id"] for session in server.http.get("/v1/sessions").json()["sessions"]]


def test_a_one_shot_run_takes_arguments_and_files_and_persists_no_state(server):
    before = list_session_ids(server)
    files = {"in/a.txt": "文本", "b.bin": {"base64": "AP8="}}
    code = (
        "import sys; left = 1; open('out', 'wb').write(open('b.bin', 'rb').read()); "
        "sys.argv[1:], open('in/a.txt').read()"
    )
    result = execute_one_shot(server, code, args=["-x", "'; rm"], files=files, return_files=True)
    assert get_displays(result) == ["""(['-x', "'; rm"], '文本')"""]
    assert base64.b64decode(result["file_contents"]["out"]) == b"\x00\xff"
    assert get_displays(execute_one_shot(server, "import os; os.listdir(), 'left' in dir()")) == [
        "([], False)"
    ]
    assert list_session_ids(server) == before


def test_a_bad_one_shot_run_names_its_field(server):
    for options, status, expected_message in [
        ({"files": {"../x": ""}}, 403, "outside"),
        ({"files": {"x": {"base64": "!"}}}, 400, "files.x.base64"),
        ({"args": "a"}, 400, "args"),
        ({"arg": []}, 400, "unknown field `arg`"),
        ({"profile": "strict", "code": "#" * 5000}, 413, "code_kb"),
    ]:
        assert expected_message in get_error_message(
            server.http.post("/v1/execute", json={"code": "1", **options}), status
        )


def test_the_strict_profile_runs_ordinary_analysis(server, server_mode):
    # Without a template, importing pandas exceeds the profile's timeout.
    overrides = (
        {"timeout_s": 120, "limits": {"memory_mb": 256}}
        if server_mode == "gvisor"
        else {"timeout_s": 60}
    )
    code = (
        "import pandas as pd; frame = pd.DataFrame({'a': [1, 2]}); frame.to_csv('f.csv'); "
        "int(frame.a.sum())"
    )
    assert get_displays(execute_one_shot(server, code, profile="strict", **overrides)) == ["3"]


def test_the_strict_profile_has_its_limits(server):
    with server.session(profile="strict") as session:
        created = session.created
        assert created["limits"] == {
            "memory_mb": 128,
            "cpus": 0.5,
            "processes": 32,
            "disk_mb": 16,
            "output_kb": 64,
            "code_kb": 4,
        }
        assert (created["timeout_s"], created["retention_s"], created["checkpoints"]) == (
            5,
            0,
            False,
        )
        session.run("open('/tmp/a', 'wb').write(bytes(10 << 20))")
        result = session.execute("open('b', 'wb').write(bytes(10 << 20))")
        assert "No space left" in result["error"]["value"]
        assert "limits.disk_mb is 16" in str(result["notices"])
        get_error_message(session.call("PUT", "/files/c", content=bytes(10 << 20)), 507)
        get_error_message(session.call("POST", "/packages", json={"packages": ["six"]}), 403)
        get_error_message(
            server.client(session.token).patch(session.path, json={"precheck": False}), 403
        )


def test_nothing_that_a_strict_session_writes_can_be_executed(server):
    with server.session(profile="strict", precheck=False, timeout_s=60) as session:
        session.run("import shutil, subprocess; subprocess.run('/usr/bin/true', check=True)")
        for directory in ("/home/user", "/tmp", "/dev/shm", "/run/cellblock"):
            result = session.execute(f"subprocess.run(shutil.copy('/usr/bin/true', {directory!r}))")
            assert result["error"]["name"] == "PermissionError", directory


def test_the_precheck_names_the_rule_and_the_line(server):
    code = "x = 1\nimport subprocess"
    message = get_error_message(
        server.http.post("/v1/execute", json={"code": code, "profile": "strict"}), 403
    )
    assert "line 2" in message and "subprocess" in message
    assert execute_one_shot(server, code)["status"] == "ok"
    with server.session(precheck=True) as session:
        get_error_message(session.call("POST", "/execute", json={"code": code}), 403)
        assert session.value("'x' in dir()") == "False"


def test_a_strict_session_token_cannot_raise_the_timeout(server):
    with server.session(profile="strict") as session:
        session_client, path = server.client(session.token), f"{session.path}/execute"
        get_error_message(session_client.post(path, json={"code": "1", "timeout_s": 6}), 403)
        assert session_client.post(path, json={"code": "1", "timeout_s": 5}).status_code == 200
