"""Commands and terminals, through the native API."""

import pytest
from harness import get_error_message, read_events, wait_until


def run_command(session, command=None, **options):
    return session.json("POST", "/commands", command=command, **options)


def start_command(session, command=None, **options):
    return "/commands/" + run_command(session, command, wait=False, **options)["id"]


def wait_for_stdout(session, route, text):
    wait_until(
        lambda: text in session.json("GET", route)["stdout"], description=f"{text!r} on stdout"
    )


def count_sleep_processes(session):
    return run_command(session, "cat /proc/[0-9]*/comm")["stdout"].split().count("sleep")


def test_a_command_shares_the_sessions_files_variables_and_python(server):
    with server.session(env={"A": "1"}) as session:
        session.upload("in/a.txt", b"text")
        line = "cat a.txt; echo $A$B $PWD $(id -un); echo bad > /dev/stderr; cat; exit 3"
        result = run_command(session, line, cwd="in", env={"B": "2"})
        assert result["stdout"] == "text12 /home/user/in user\n"
        assert (result["stderr"], result["status"], result["exit_code"]) == ("bad\n", "error", 3)
        prefix = run_command(session, argv=["python", "-c", "import sys; print(repr(sys.prefix))"])
        assert prefix["stdout"].strip() == session.value("import sys; sys.prefix")
        assert run_command(session, argv=["echo", "$A; *"])["stdout"] == "$A; *\n"
        events = [
            line["event"] for line in server.read_audit_log() if line.get("session") == session.id
        ]
        assert events.count("command_started") == events.count("command_ended") == 3


def test_a_stream_is_complete_while_the_result_is_capped(session):
    with session.stream("POST", "/commands", json={"command": "seq 1500000"}) as response:
        events = list(read_events(response))
    text = "".join(data["text"] for _, name, data in events if name == "stdout")
    assert text == "".join(f"{number}\n" for number in range(1, 1500001))
    result = events[-1][2]
    assert result["truncated"]
    assert result["stdout"].endswith("1500000\n")
    with session.stream("GET", f"/commands/{result['id']}") as response:
        assert [name for _, name, _ in read_events(response)][:2] == ["started", "gap"]


def test_stdin_and_reattaching(session):
    route = start_command(session, "cat", stdin=True)
    session.call("POST", route + "/stdin", content="一\n")
    with session.stream("GET", route) as response:
        last_event_id = next(id for id, name, _ in read_events(response) if name == "stdout")
    session.call("POST", route + "/stdin?close=true", content="二\n")
    with session.stream("GET", route, headers={"Last-Event-ID": last_event_id}) as response:
        _, output, result = (data for _, _, data in read_events(response))
    assert (output["text"], result["stdout"], result["status"]) == ("二\n", "一\n二\n", "ok")
    assert "ended" in get_error_message(session.call("POST", route + "/stdin", content="x"), 409)


def test_a_timeout_or_a_kill_ends_the_process_tree(session):
    result = run_command(session, "setsid sleep 500 & sleep 500; true", timeout_s=0.5)
    assert (result["status"], result["exit_code"]) == ("timeout", 137)
    route = start_command(session, "sleep 500 & sleep 500; true")
    wait_until(lambda: count_sleep_processes(session) == 2)
    assert session.json("DELETE", route)["status"] == "killed"
    wait_until(lambda: count_sleep_processes(session) == 0)


def test_a_signal_can_be_handled(session):
    route = start_command(
        session, "trap 'echo bye; exit 7' TERM; echo up; while :; do sleep 0.1; done"
    )
    wait_for_stdout(session, route, "up")
    session.call("POST", route + "/signal", json={"signal": "SIGTERM"})
    result = session.json("GET", route + "?wait=true")
    assert (result["stdout"], result["exit_code"]) == ("up\nbye\n", 7)


def test_background_processes_outlive_the_command(session):
    line = "(until [ -e go ]; do sleep 0.05; done; echo late; touch done) & echo now"
    assert run_command(session, line)["stdout"] == "now\n"
    assert (
        run_command(session, "touch go; until [ -e done ]; do sleep 0.05; done")["status"] == "ok"
    )


def test_a_terminal_has_a_size_and_job_control(session):
    route = start_command(session, terminal={"rows": 24, "cols": 80})
    session.call("POST", route + "/resize", json={"rows": 30, "cols": 101})
    session.call("POST", route + "/stdin", content="stty size > /dev/tty; sleep 500\n")
    wait_for_stdout(session, route, "30 101")
    wait_until(lambda: count_sleep_processes(session) == 1)
    session.call("POST", route + "/stdin", content="\x03")
    wait_until(lambda: count_sleep_processes(session) == 0)
    session.call("POST", route + "/stdin", content="exit 4\n")
    assert session.json("GET", route + "?wait=true")["exit_code"] == 4


def test_the_sessions_limits_apply_to_commands(server):
    with server.session(limits={"memory_mb": 200, "disk_mb": 80}) as session:
        result = run_command(
            session, "python -c 'x = b\"x\" * (600 << 20); import time; time.sleep(9)'"
        )
        assert result["status"] == "out_of_memory", result
        fill_disk = "for n in $(seq 20); do head -c 10M /dev/zero > $n; done; sleep 60"
        result = run_command(session, fill_disk)
        assert result["status"] == "killed"
        assert "disk" in result["reason"]


def test_only_a_command_with_a_timeout_keeps_its_session_awake(server):
    with server.session(idle_timeout_s=1) as session:
        unbounded = start_command(session, "sleep 500", timeout_s=None)
        bounded = start_command(session, "sleep 2")
        wait_until(lambda: session.json("GET")["status"] == "hibernated", 60)
        assert session.json("GET", bounded)["status"] == "ok"
        assert "hibernated" in session.json("GET", unbounded + "?wait=true")["reason"]
        assert run_command(session, "echo awake")["stdout"] == "awake\n"


def test_read_only_tokens_and_the_precheck_forbid_commands(server, session):
    route = start_command(session, "cat", stdin=True)
    reader = server.client(session.json("POST", "/tokens", read_only=True)["token"])
    assert reader.get(session.path + route).json()["status"] == "running"
    for response in [
        reader.post(session.path + "/commands", json={"command": "true"}),
        reader.post(session.path + route + "/stdin", content="x"),
        reader.post(session.path + route + "/stdin?close=true"),
        reader.post(session.path + route + "/signal", json={"signal": "SIGINT"}),
        reader.delete(session.path + route),
    ]:
        assert "read-only" in get_error_message(response, 403)
    with server.session(precheck=True) as checked:
        response = checked.call("POST", "/commands", json={"command": "true"})
        assert "pre-check" in get_error_message(response, 403)


def test_terminals_are_capped(session):
    body = {"argv": ["cat"], "terminal": {"rows": 1, "cols": 1}}
    routes = [start_command(session, **body) for _ in range(8)]
    assert "8 terminals" in get_error_message(session.call("POST", "/commands", json=body), 429)
    session.json("DELETE", routes[0])
    start_command(session, **body)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 400, "command and argv"),
        ({"argv": []}, 400, "argv"),
        ({"argv": ["no-such-program"]}, 400, "no-such-program"),
        ({"command": "true", "cwd": "nowhere"}, 400, "nowhere"),
        ({"command": "a\0"}, 400, "NUL"),
        ({"command": "true", "timeout_s": 0}, 400, "timeout_s"),
        ({"terminal": {"rows": 0, "cols": 1}}, 400, "rows"),
        ({"command": "#" * 200_000}, 413, "limit"),
        ({"command": "#" * 120_000, "env": {"A": "a" * 30_000, "B": "\1" * 20_000}}, 413, "192"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_requests_name_their_cause(session, body, status, cause):
    assert cause in get_error_message(session.call("POST", "/commands", json=body), status)
