from concurrent.futures import ThreadPoolExecutor

from harness import get_displays, get_error_message, read_events


def test_a_result_has_prints_displays_and_a_plain_error(session):
    code = (
        "import sys; from IPython.display import HTML, JSON\n"
        "print('\\x1b[31mred\\x1b[0m'); print('warned', file=sys.stderr)\n"
        "display(HTML('<b>x</b>'), JSON({'a': 1})); 1/0"
    )
    result = session.execute(code, metadata={"step": 1})
    assert (result["status"], result["variables"]) == ("error", "kept")
    assert (result["stdout"], result["stderr"]) == ("red\n", "warned\n")
    assert get_displays(result, "text/html") == ["<b>x</b>"]
    assert get_displays(result, "application/json") == [{"a": 1}]
    assert {entry["output"] for entry in result["results"]} == {0, 1}
    assert result["error"]["name"] == "ZeroDivisionError"
    assert "\x1b" not in "".join(result["error"]["traceback"])
    assert (result["execution_count"], result["metadata"]) == (1, {"step": 1})


def test_cells_of_one_session_run_in_order(session):
    session.run("import time; seen = []")
    for number in range(20):
        response = session.call(
            "POST", "/execute", json={"code": f"seen.append({number})", "wait": False}
        )
        assert response.status_code == 202
    assert session.value("seen") == str(list(range(20)))


def test_sessions_run_in_parallel(server, session):
    waiting = session.start(
        "import os, time; print(1)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    with server.session() as other:
        assert other.value("1+1") == "2"
    session.upload("go", b"")
    assert session.result(waiting)["status"] == "ok"


def test_concurrent_callers_each_get_their_own_output(session):
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda number: session.run(f"print({number})"), range(40)))
    assert [result["stdout"] for result in results] == [f"{number}\n" for number in range(40)]
    assert sorted(result["execution_count"] for result in results) == list(range(1, 41))


def test_a_stream_is_live_and_resumes_where_it_broke(session):
    code = (
        "import os, time; print('one', end='')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nprint('two', end=''); 3"
    )
    with session.stream("POST", "/execute", json={"code": code}) as stream:
        events = read_events(stream)
        (_, first, started), (last_id, _, printed) = next(events), next(events)
    assert (first, printed["text"]) == ("started", "one")

    session.upload("go", b"")
    route = f"/executions/{started['id']}"
    with session.stream("GET", route, headers={"Last-Event-ID": last_id}) as stream:
        rest = list(read_events(stream))
    assert [name for _, name, _ in rest] == ["stdout", "display", "result"]
    assert (rest[0][2]["text"], rest[-1][2]["stdout"]) == ("two", "onetwo")


def test_a_queued_or_a_running_cell_can_be_cancelled(session):
    running = session.start("import time; x = 1; print('begun'); time.sleep(60)")
    queued, last = (session.execute(code, wait=False)["id"] for code in ("x = 2", "x"))
    assert session.json("GET", f"/executions/{queued}")["status"] == "queued"
    assert session.json("POST", f"/executions/{queued}/cancel")["status"] == "interrupted"
    assert session.json("GET", f"/executions/{running}")["status"] == "running"
    cancelled = session.json("POST", f"/executions/{running}/cancel")
    assert (cancelled["status"], cancelled["stdout"]) == ("interrupted", "begun\n")
    assert get_displays(session.result(last)) == ["1"]
    assert session.json("POST", f"/executions/{last}/cancel")["status"] == "ok"


def test_an_interrupt_with_no_cell_harms_none(session):
    session.json("POST", "/interrupt")
    assert session.value("1+1") == "2"


def test_a_timeout_interrupts_and_then_kills(server):
    with server.session(checkpoints=False) as session:
        gentle = session.execute("x = 7; print('a')\nwhile True: pass", timeout_s=0.5)
        assert (gentle["status"], gentle["variables"], gentle["stdout"]) == (
            "timeout",
            "kept",
            "a\n",
        )
        harsh = session.execute("print(x); sum(range(10**13))", timeout_s=0.5)
        assert (harsh["status"], harsh["variables"], harsh["stdout"]) == ("timeout", "lost", "7\n")
        assert session.value("'x' in dir()") == "False"


def test_a_cell_does_not_run_if_its_idempotency_key_cannot_be_stored(server, session):
    # Every write to /dev/full fails with ENOSPC.
    journal = server.data_dir / "sessions" / session.id / "history.jsonl"
    journal.symlink_to("/dev/full")
    request = {"json": {"code": "has_run = True"}, "headers": {"Idempotency-Key": "k"}}
    assert "idempotency key" in get_error_message(session.call("POST", "/execute", **request), 507)
    journal.unlink()
    assert session.value("'has_run' in dir()") == "False"
    assert session.call("POST", "/execute", **request).json()["status"] == "ok"


def test_an_idempotency_key_runs_a_cell_once(session):
    def send(code):
        return session.call(
            "POST", "/execute", json={"code": code}, headers={"Idempotency-Key": "k"}
        )

    session.run("count = 0")
    with ThreadPoolExecutor(4) as callers:
        ids = {response.json()["id"] for response in callers.map(send, ["count += 1"] * 4)}
    session.json("POST", "/hibernate")
    assert ids == {send("count += 1").json()["id"]}
    assert session.value("count") == "1"
    assert "other code" in get_error_message(send("count += 2"), 409)


def test_history_is_paged_and_outlasts_memory(session):
    ids = [session.run(f"print({number})")["id"] for number in range(40)]
    first = session.json("GET", "/executions?limit=30")
    second = session.json("GET", f"/executions?after={first['next']}")
    listed = first["executions"] + second["executions"]
    assert [(each["id"], each["code"], each["stdout"]) for each in listed] == [
        (id, f"print({number})", f"{number}\n") for number, id in enumerate(ids)
    ]
    assert second["next"] is None
    with session.stream("GET", f"/executions/{ids[0]}") as stream:
        assert list(read_events(stream))[-1][2]["stdout"] == "0\n"
    get_error_message(session.call("GET", "/executions/unknown"), 404)


def test_a_stream_can_carry_the_result_alone(session):
    minimal = {"Prefer": "return=minimal"}
    with session.stream("POST", "/execute", minimal, json={"code": "print(1)"}) as stream:
        [(_, name, result)] = read_events(stream)
    assert (name, result["stdout"]) == ("result", "1\n")
    assert stream.headers["Cellblock-Execution-Id"] == result["id"]
