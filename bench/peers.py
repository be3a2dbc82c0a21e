"""A common interface to a kernel, implemented for Cellblock and for each peer."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, Self

import psutil
import websocket
from harness import Server, wait_until
from jupyter_client.manager import KernelManager
from measure import time_call

StdoutCallback = Callable[[str], None]


class Kernel(Protocol):
    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> object:
        """Run a cell, which must succeed, and receive all of its output."""

    def close(self) -> None: ...


def create_startup_sampler(start: Callable[[], Kernel], code: str = "1+1") -> Callable[[], float]:
    """Returns a sampler of the time from requesting a kernel to its first result."""

    def sample() -> float:
        start_time = time.perf_counter()
        kernel = start()
        kernel.run(code)
        elapsed = time.perf_counter() - start_time
        kernel.close()
        return elapsed * 1000

    return sample


def create_cell_sampler(kernel: Kernel, code: str) -> Callable[[], float]:
    return lambda: time_call(lambda: kernel.run(code))


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class HttpConnection:
    """An `http.client` connection, which has the least client overhead."""

    def __init__(self, url: str, token: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)
        self._headers = {"Authorization": f"token {token}", "Content-Type": "application/json"}

    def open(
        self, method: str, path: str, body: Any = None, **headers: str
    ) -> http.client.HTTPResponse:
        content = None if body is None else json.dumps(body).encode()
        try:
            self._connection.request(method, path, content, {**self._headers, **headers})
            response = self._connection.getresponse()
        except ConnectionError:
            # The server closes idle connections.
            self._connection.close()
            self._connection.request(method, path, content, {**self._headers, **headers})
            response = self._connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def call(self, method: str, path: str, body: Any = None) -> Any:
        return json.loads(self.open(method, path, body).read() or "null")

    def close(self) -> None:
        self._connection.close()


class NativeSession:
    """A session through Cellblock's own API."""

    def __init__(self, server: Server, existing_id: str | None = None, **settings: Any) -> None:
        self.http = HttpConnection(server.url, server.token)
        self.id = existing_id or self.http.call("POST", "/v1/sessions", settings)["id"]
        self.path = f"/v1/sessions/{self.id}"

    def execute(self, code: str) -> Any:
        return self.http.call("POST", f"{self.path}/execute", {"code": code})

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> Any:
        if on_stdout is None:
            result = self.execute(code)
        else:
            path, body = f"{self.path}/execute", {"code": code}
            for line in self.http.open("POST", path, body, Accept="text/event-stream"):
                if line.startswith(b"data:") and "text" in (result := json.loads(line[5:])):
                    on_stdout(result["text"])
        assert result["status"] == "ok", result
        return result

    def close(self) -> None:
        self.http.call("DELETE", self.path)


class WebsocketKernel:
    """A kernel through Jupyter's kernel API, on Kernel Gateway or on Cellblock."""

    def __init__(self, server: "Server | Gateway", existing_id: str | None = None) -> None:
        self._http = HttpConnection(server.url, server.token)
        self._path = (
            f"/api/kernels/{existing_id or self._http.call('POST', '/api/kernels', {})['id']}"
        )
        url = f"{server.url.replace('http', 'ws')}{self._path}/channels?token={server.token}"
        self._socket = websocket.create_connection(
            url, suppress_origin=True, skip_utf8_validation=True
        )

    def run(
        self, code: str, on_stdout: StdoutCallback | None = None, may_fail: bool = False
    ) -> None:
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "bench"}
        header |= {"username": "bench", "version": "5.3", "date": "2026-01-01T00:00:00Z"}
        request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}}
        self._socket.send(json.dumps({**request, "content": {"code": code, "silent": False}}))
        pending = {"execute_reply", "idle"}
        while pending:
            message = json.loads(self._socket.recv())
            if message["parent_header"].get("msg_id") == header["msg_id"]:
                _handle_message(message, on_stdout, may_fail)
                pending -= {
                    message["header"]["msg_type"],
                    message["content"].get("execution_state"),
                }

    def disconnect(self) -> None:
        self._socket.close()
        self._http.close()

    def close(self) -> None:
        self.disconnect()
        self._http.call("DELETE", self._path)


class StockKernel:
    """A stock ipykernel under plain jupyter_client."""

    def __init__(self) -> None:
        self.manager = KernelManager()
        self.manager.start_kernel(stderr=subprocess.DEVNULL)
        self._client = self.manager.client()
        self._client.start_channels(hb=False)
        # `wait_for_ready` ends with a fixed 0.2 s wait, which is not the kernel's startup time.
        self._client.kernel_info(reply=True)
        while not self._client.iopub_channel.msg_ready():
            self._client.kernel_info(reply=True)

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.manager.provisioner.pid)

    def run(self, code: str, on_stdout: StdoutCallback | None = None) -> None:
        self._client.execute_interactive(
            code, output_hook=lambda message: _handle_message(message, on_stdout)
        )

    def close(self) -> None:
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def _handle_message(
    message: dict[str, Any], on_stdout: StdoutCallback | None, may_fail: bool = False
) -> None:
    assert may_fail or message["header"]["msg_type"] != "error", message["content"]
    if on_stdout and message["header"]["msg_type"] == "stream":
        on_stdout(message["content"]["text"])


class Gateway:
    """Jupyter Kernel Gateway, with its rate limits disabled so that it delivers all output."""

    token = "token-of-the-gateway"

    def __init__(self, directory: Path) -> None:
        self._port = find_free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        options = [
            f"--KernelGatewayApp.{each}"
            for each in (f"port={self._port}", "ip=127.0.0.1", f"auth_token={self.token}")
        ]
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "kernel_gateway",
                *options,
                "--ZMQChannelsWebsocketConnection.limit_rate=False",
            ],
            cwd=directory,
            env={**os.environ, "IPYTHONDIR": str(directory)},
            stderr=subprocess.DEVNULL,
        )

    def __enter__(self) -> Self:
        def is_listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        wait_until(is_listening, 60, "Kernel Gateway's start")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def get_peer_factories(self) -> dict[str, Callable[[], Kernel]]:
        return {"jupyter_client": StockKernel, "Kernel Gateway": lambda: WebsocketKernel(self)}
