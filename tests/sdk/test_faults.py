"""Broken connections and error responses, injected by a loopback proxy."""

import random
import signal
import ssl
import subprocess
import time

import cellblock
import pytest
from harness import Server

INCREMENT_COUNTER = "runs = globals().get('runs', 0) + 1; runs"


def build_response(status, body="", headers=""):
    head = f"HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len(body)}\r\n{headers}"
    return f"{head}\r\n{body}".encode()


def build_retry_response(status, code, seconds):
    body = f'{{"error": {{"code": "{code}", "message": "not now"}}}}'
    return build_response(status, body, f"retry-after: {seconds}\r\n")


@pytest.fixture
def retry_delays(monkeypatch):
    """Records the arguments of `time.sleep` instead of sleeping."""
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


def test_a_cell_whose_response_is_lost_runs_once(proxy, proxied_session, retry_delays):
    proxy.faults = [0, 20, build_response(502, "<html>")]
    assert proxied_session.execute(INCREMENT_COUNTER).text == "1"
    assert proxy.requests == [("POST", "execute")] * 4
    proxy.faults = [0]
    assert proxied_session.result(proxied_session.submit(INCREMENT_COUNTER).id).text == "2"


def test_a_repeatedly_broken_stream_delivers_each_event_once(proxy, proxied_session, retry_delays):
    rng = random.Random(7)
    proxy.faults = [rng.randrange(400, 900) for _ in range(20)]
    events = list(proxied_session.stream("for n in range(300): display(n)", format="text"))
    assert [event.id for event in events] == list(range(1, 303))
    assert [event.data["data"]["text/plain"] for event in events[1:-1]] == [*map(str, range(300))]
    assert "text" in events[-1].data
    assert [method for method, _ in proxy.requests] == ["POST"] + ["GET"] * 20


def test_a_read_timeout_reconnects_without_cancelling_the_cell(proxy, session):
    options = {"url": proxy.url, "token": session.token, "http_timeout_s": 1, "retries": 60}
    with cellblock.Session.connect(session.id, **options) as short_timeout_session:
        proxy.faults = ["stall"]
        assert (
            short_timeout_session.execute(f"import time; time.sleep(2.5); {INCREMENT_COUNTER}").text
            == "1"
        )


def test_a_cell_that_cannot_be_resumed_can_be_fetched_later(proxy, proxied_session, retry_delays):
    proxy.faults = [300] + [0] * 30
    with pytest.raises(cellblock.TransportError) as raised:
        proxied_session.execute("'late'")
    proxy.faults = []
    assert proxied_session.result(raised.value.id).text == "'late'"


def test_a_cell_is_not_sent_again_to_a_server_that_was_killed():
    with (
        Server("--pool", "0") as server,
        cellblock.Session(url=server.url, token=server.token) as session,
    ):

        def restart_server(_):
            server.stop(signal.SIGKILL)
            server.start()

        code = "import time; open('runs', 'a').write('x'); print(end='started'); time.sleep(60)"
        assert session.execute(code, on_stdout=restart_server).error.name == "ServerStopped"
        assert session.read_file("runs") == b"x"


def test_non_idempotent_requests_are_not_retried(proxy, proxied_session, session, retry_delays):
    for n in range(3):
        session.execute(f"x = {n}")
    proxy.faults = [0]
    with pytest.raises(cellblock.TransportError):
        proxied_session.undo()
    proxy.faults = [build_response(504)]
    with pytest.raises(cellblock.APIError, match="504"):
        proxied_session.run_command("true")
    assert proxy.requests == [("POST", "undo"), ("POST", "commands")]
    assert session.execute("x").results[0].data == "1"


def test_retry_after_is_honoured_up_to_the_maximum(proxy, proxied_session, retry_delays):
    proxy.faults = [
        build_retry_response(429, "at_capacity", 7),
        build_retry_response(503, "unavailable", 2),
    ]
    proxied_session.restart()
    assert [delay for delay in retry_delays if delay > 1] == [7, 2]

    proxy.faults = [build_retry_response(429, "at_capacity", 3600)]
    with pytest.raises(cellblock.AtCapacityError) as raised:
        proxied_session.execute("1")
    assert raised.value.retry_after == 3600

    proxy.faults = [build_retry_response(429, "at_capacity", 1)] * 10
    with pytest.raises(cellblock.AtCapacityError):
        proxied_session.execute("1")
    assert len(proxy.faults) == 4


def test_transfers_survive_broken_connections(proxy, proxied_session, session, retry_delays):
    content = random.Random(2).randbytes(1_000_000)
    proxy.faults = [build_response(502), 0]
    proxied_session.write_file("data", content)
    proxy.faults = [100_000] * 8
    assert proxied_session.read_file("data") == content
    assert sum("range: bytes=" in head for head in proxy.heads) == 8
    proxy.faults = [0]
    proxied_session.delete_file("data")
    assert session.list_files() == []


def test_a_download_restarts_if_the_file_has_changed(proxy, proxied_session, session, tmp_path):
    session.write_file("data", b"a" * 200_000)
    proxy.faults = [100_000]

    def replace_file(_, total):
        if total == 200_000:
            session.write_file("data", b"b" * 150_000)

    assert (
        proxied_session.download("data", tmp_path, on_progress=replace_file).read_bytes()
        == b"b" * 150_000
    )


def test_a_non_json_response_is_quoted_in_the_error(proxy, proxied_session):
    proxy.faults = [build_response(200, "<html>Sign in")]
    with pytest.raises(cellblock.APIError, match="Sign in"):
        proxied_session.info()


def test_a_proxy_in_the_environment_never_sees_a_local_token(
    proxy, connection_options, monkeypatch
):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with cellblock.Client(**connection_options) as client:
        assert client.health()["status"] == "ok" and proxy.heads == []


def test_tls_with_a_private_ca_and_a_client_certificate(proxy, server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    command += f" -addext subjectAltName=IP:127.0.0.1 -out {certificate.name} -keyout {key.name}"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    proxy.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    proxy.tls.load_cert_chain(certificate, key)
    proxy.tls.verify_mode = ssl.CERT_REQUIRED
    options = {"url": proxy.url.replace("http", "https"), "token": server.token, "retries": 0}
    with pytest.raises(cellblock.TransportError, match="CERTIFICATE_VERIFY_FAILED"):
        cellblock.Session(**options)
    with pytest.raises(cellblock.TransportError):
        cellblock.Session(verify=certificate, **options)
    with cellblock.Session(verify=certificate, cert=(certificate, key), **options) as session:
        assert session.execute("1 + 1").text == "2"
