"""Every containment test runs against a root server, a non-root server and a gVisor server."""

import contextlib
import functools
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import pytest
from harness import BINARY, Server, requires_tool

# A UID that no distribution allocates.
NON_ROOT_UID = 60_998
SERVER_VARIABLE = "a-variable-of-the-server"


@pytest.fixture(scope="session")
def echo_port():
    """A listener on the host's loopback, which responds with the first line of each request."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve_connections():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as peer, contextlib.suppress(OSError):
                        body = peer.recv(4096).partition(b"\r\n")[0]
                        peer.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + body)

        threading.Thread(target=serve_connections, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.fixture(scope="session")
def host_files():
    """World-writable host files, so that only the jail can deny access to them."""
    with tempfile.TemporaryDirectory(prefix="cellblock-host-") as name:
        directory = Path(name)
        (directory / "sales").mkdir()
        for path in (directory / "secret.txt", directory / "sales/q1.csv"):
            path.write_text("a,b\n1,2\n")
        for path in (directory, *directory.rglob("*")):
            path.chmod(0o777)
        yield directory


def build_non_root_options():
    """Arguments for a `Server` that is not root. Its environment is kept for the next run."""
    if os.geteuid() != 0:
        return {}
    home = Path(f"/var/tmp/cellblock-tests-{NON_ROOT_UID}")
    home.mkdir(exist_ok=True)
    os.chown(home, NON_ROOT_UID, NON_ROOT_UID)
    # The checkout and its Python may be in directories that only root can read.
    binary = home / f"cellblock-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}"
    binary.unlink(missing_ok=True)
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "PATH": "/usr/bin:/bin"}
    return {"binary": shutil.copy(BINARY, binary), "user": NON_ROOT_UID, "env": env}


@pytest.fixture(scope="module", params=["root", "user", "gvisor"])
def server_mode(request):
    return request.param


@pytest.fixture(scope="session")
def build_server():
    """Builds a `Server` that is not yet started, or skips the test if the host cannot run it."""

    def build_server(server_mode, config):
        if server_mode == "root" and os.geteuid() != 0:
            pytest.skip("the tests are not run as root")
        if server_mode == "gvisor":
            requires_tool("runsc")
        options = build_non_root_options() if server_mode == "user" else {}
        options["env"] = {**options.get("env", {}), "SERVER_VARIABLE": SERVER_VARIABLE}
        flags = ["--isolation", server_mode] if server_mode in ("gvisor", "none") else []
        return Server(*flags, config=config, **options)

    return build_server


@pytest.fixture(scope="session")
def get_server(build_server, host_files, echo_port):
    config = f"""
        pool = 1
        datasets.sales = "{host_files}/sales"
        network.allow_hosts = ["localhost:{echo_port}", "*.example.com"]
        network.private_ranges = ["127.0.0.1/32"]
    """
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start_server(server_mode):
            return stack.enter_context(build_server(server_mode, config))

        yield start_server


@pytest.fixture(scope="module")
def server(get_server, server_mode):
    return get_server(server_mode)
