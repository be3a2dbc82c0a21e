import pytest
from harness import get_error_message


@pytest.fixture(scope="module")
def session(server):
    """One session receives every invalid request, and must keep its state."""
    with server.session() as session:
        session.run("x = 42")
        yield session
        assert session.value("x") == "42"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"code": "1"', 400, "not valid JSON"),
        (b'{"code": "1"} and more', 400, "not valid JSON"),
        (b'{"code": "\xff"}', 400, "code"),
        (b'["1"]', 400, "object"),
        (b"", 400, "code"),
        (b'{"code": 1}', 400, "code"),
        (b'{"code": "1", "timeout": 3}', 400, "unknown field `timeout`"),
        (b'{"code": "1", "timeout_s": -1}', 400, "timeout_s"),
        (b'{"code": "1", "timeout_s": 0}', 400, "timeout_s"),
        (b'{"code": "1", "timeout_s": 1e300}', 400, "timeout_s"),
        (b'{"code": "1", "timeout_s": 1e999}', 400, "timeout_s"),
        (b'{"code": "1", "timeout_s": 100000}', 400, "ceiling"),
        (b'{"code": "1", "format": "pdf"}', 400, "format"),
        (b'{"code": "1", "env": {"A=B": "c"}}', 400, "env"),
        (b'{"code": "1", "metadata": ' + b'{"a":' * 1000 + b"1" + b"}" * 1001, 400, "JSON"),
        (b'{"code": "1", "metadata": {"a": "' + b"m" * 70_000 + b'"}}', 413, "metadata"),
        (b'{"code": "' + b"#" * 1_100_000 + b'"}', 413, "code_kb"),
        (b'{"code": "' + b"#" * 40_000_000 + b'"}', 413, "MiB"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_invalid_cell_is_rejected_with_its_cause(session, body, status, cause):
    assert cause in get_error_message(session.call("POST", "/execute", content=body), status)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"limit": {}}, "unknown field `limit`"),
        ({"limits": {"memory": 1}}, "unknown field `memory`"),
        ({"limits": {"memory_mb": -1}}, "limits.memory_mb"),
        ({"limits": {"memory_mb": 0}}, "limits.memory_mb"),
        ({"limits": {"memory_mb": 10**12}}, "ceiling"),
        ({"limits": {"disk_mb": 2**64 - 1}}, "limits.disk_mb"),
        ({"limits": {"processes": 2**40}}, "limits.processes"),
        ({"limits": {"cpus": 0}}, "limits.cpus"),
        ({"idle_timeout_s": "soon"}, "idle_timeout_s"),
        ({"retention_s": 1e30}, "retention_s"),
        ({"profile": "lax"}, "profile"),
        ({"kernel": "cobol"}, "cobol"),
        ({"datasets": ["../etc"]}, "datasets"),
        ({"env": {"A": "b\0c"}}, "NUL"),
        ({"network": {"allow_hosts": ["not a host"]}}, "allow_hosts"),
    ],
    ids=str,
)
def test_invalid_settings_are_rejected_with_their_cause(server, session, settings, cause):
    assert cause in get_error_message(server.http.post("/v1/sessions", json=settings), 400)
    assert cause in get_error_message(session.call("PATCH", json=settings), 400)


def test_an_oversized_chunked_body_is_rejected(session):
    chunks = (b" " * 2**20 for _ in range(64))
    assert "MiB" in get_error_message(session.call("POST", "/execute", content=chunks), 413)


def test_invalid_routes_and_queries_use_the_same_error_format(server, session):
    get_error_message(server.http.get("/v1/nothing"), 404)
    get_error_message(server.http.put("/v1/sessions"), 405)
    assert "limit" in get_error_message(server.http.get("/v1/sessions?limit=0"), 400)
    assert "limit" in get_error_message(session.call("GET", "/files?limit=many"), 400)


@pytest.mark.parametrize(
    "code",
    ["", " \n", "\0", "1 +", "(" * 5000, "\ufeffx", "x\r\n"],
    ids=lambda code: repr(code)[:12],
)
def test_a_cell_with_any_text_terminates(session, code):
    result = session.execute(code)
    assert (result["status"] in ("ok", "error"), result["variables"]) == (True, "kept")
