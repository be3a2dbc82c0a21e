import os
import socket
import socketserver
import sys
import threading
from pathlib import Path

import pytest
from harness import BINARY, ROOT

SDK_SOURCE = ROOT / "sdk/python/src"
sys.path.insert(0, str(SDK_SOURCE))

import cellblock  # noqa: E402


@pytest.fixture
def connection_options(server):
    return {"url": server.url, "token": server.token}


@pytest.fixture
def session(connection_options):
    with cellblock.Session(**connection_options) as session:
        yield session


@pytest.fixture
def client(connection_options):
    with cellblock.Client(**connection_options) as client:
        yield client


@pytest.fixture
def script_env(tmp_path_factory):
    """The environment of a script with no server configured and a separate `TMPDIR`."""
    inherited_env = {name: value for name, value in os.environ.items() if "CELLBLOCK" not in name}
    return {
        **inherited_env,
        "CELLBLOCK_BINARY": str(Path(BINARY).resolve()),
        "PYTHONPATH": str(SDK_SOURCE),
        "TMPDIR": str(tmp_path_factory.mktemp("t")),
    }


class FaultInjectingProxy(socketserver.ThreadingTCPServer):
    """A loopback proxy for the test server that applies the next of `faults` to each request.

    A fault is an integer (truncate the response after that many bytes), bytes (send these as the
    response), "stall" (forward the request and never respond) or None (no fault).
    """

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.upstream = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults, self.heads, self.tls = [], [], None

    def get_request(self):
        connection, peer = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, peer

    @property
    def requests(self):
        """The method and the last path segment of each request so far."""
        return [(head.split()[0], head.split()[1].rpartition("/")[2]) for head in self.heads]


class ProxyHandler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b""
        while (line := self.rfile.readline()).strip():
            head += line
        if not head:
            return
        self.server.heads.append(head.decode())
        fields = dict(line.lower().split(b": ", 1) for line in head.splitlines()[1:])
        body = self.rfile.read(int(fields.get(b"content-length", 0)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, bytes):
            self.wfile.write(fault)
            return
        with socket.create_connection(self.server.upstream) as upstream:
            upstream.sendall(head + b"connection: close\r\n\r\n" + body)
            if fault == "stall":
                self.rfile.read()
                return
            remaining_bytes = sys.maxsize if fault is None else fault
            while chunk := upstream.recv(1 << 16):
                self.wfile.write(chunk[:remaining_bytes])
                if (remaining_bytes := remaining_bytes - len(chunk)) <= 0:
                    return


@pytest.fixture
def proxy(server):
    with FaultInjectingProxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def proxied_session(proxy, session):
    """The same session, reached through the proxy."""
    with cellblock.Session.connect(
        session.id, url=proxy.url, token=session.token
    ) as proxied_session:
        proxy.heads.clear()
        yield proxied_session
