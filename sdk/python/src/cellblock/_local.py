"""The private server: started on first use, and removed with its data when the process exits."""

from __future__ import annotations

import atexit
import contextlib
import importlib.metadata
import os
import re
import secrets
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from ._endpoint import Endpoint
from ._errors import CellblockError, LocalServerError
from ._modes import run_blocking
from ._paths import quote_segment
from ._transport import Transport

POLL_INTERVAL_MS = 100
STOP_TIMEOUT_S = 60
ERROR_LOG_LINE_COUNT = 20

# The shell outlives the server and removes its directory ($0), even if Python is killed. The chmod
# handles directories from which a cell removed the owner's permissions.
SUPERVISOR_SCRIPT = """
trap : TERM
"$@"
status=$?
rm -rf -- "$0" || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }
exit $status
"""


def find_binary() -> str:
    if configured_path := os.environ.get("CELLBLOCK_BINARY"):
        if executable := shutil.which(configured_path):
            return executable
        raise LocalServerError(
            f"CELLBLOCK_BINARY is {configured_path}, which is not an executable file"
        )
    # The wheel's RECORD file locates the binary even if its virtualenv is not activated.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("cellblock-server") or []:
            if file.name == "cellblock" and (executable := shutil.which(str(file.locate()))):
                return executable
    if executable := shutil.which("cellblock"):
        return executable
    raise LocalServerError(
        "no Cellblock server was found. To use a running server, set CELLBLOCK_URL and "
        "CELLBLOCK_TOKEN. To start a private one, install the cellblock-server wheel, put the "
        "cellblock executable on PATH, or set CELLBLOCK_BINARY."
    )


class PrivateServer:
    def __init__(self, binary: str) -> None:
        self.url, self.token = "", secrets.token_hex(32)
        directory = Path(tempfile.mkdtemp(prefix="cellblock-"))
        command = [binary, "serve", "--listen", "127.0.0.1:0", "--stop-with-stdin"]
        command += ["--data-dir", str(directory / "data")]
        # The server needs a recent python3. This interpreter is the last candidate on PATH.
        path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        # stderr is a file: a pipe would need draining, and would break when this process exits.
        with (directory / "server.log").open("w") as log:
            self._log = (directory / "server.log").open("rb", buffering=0)
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", SUPERVISOR_SCRIPT, directory, *command],
                env={**os.environ, "CELLBLOCK_TOKEN": self.token, "PATH": path},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # setsid(2) keeps the terminal's SIGINT from the server: Ctrl-C is for the cell.
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        """Waits for the listen address, and copies the server's log to stderr meanwhile."""
        stdout, log_text = self._process.stdout, ""
        assert stdout is not None
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        while not poller.poll(POLL_INTERVAL_MS):
            log_text += self._relay_log()
        if match := re.search(rb"listening on (\S+)", stdout.readline()):
            self._relay_log()
            self.url = match[1].decode()
            return
        log_tail = (log_text + self._read_log()).strip().splitlines()[-ERROR_LOG_LINE_COUNT:]
        raise LocalServerError("\n".join(["the private server did not start", *log_tail]))

    def _read_log(self) -> str:
        return self._log.read().decode(errors="replace")

    def _relay_log(self) -> str:
        if text := self._read_log():
            print(text, end="", file=sys.stderr, flush=True)
        return text

    def stop(self) -> None:
        try:
            if self.is_running() and self.url:
                run_blocking(self._delete_sessions())
            elif self.is_running():
                # During startup, the server does not yet watch stdin for EOF.
                self._send_signal(signal.SIGTERM)
        finally:
            self.close_pipes()
        try:
            self._process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._send_signal(signal.SIGKILL)

    async def _delete_sessions(self) -> None:
        """Prevents the shutdown from saving variables in a directory that is then removed."""
        endpoint = Endpoint({"url": self.url, "token": self.token, "retries": 0})
        transport = Transport(endpoint, is_blocking=True)
        try:
            with contextlib.suppress(CellblockError):
                for session in await transport.fetch_all_pages("/v1/sessions", "sessions"):
                    await transport.call("DELETE", f"/v1/sessions/{quote_segment(session['id'])}")
        finally:
            await transport.close()

    def _send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def close_pipes(self) -> None:
        """The server stops when every process has closed the write end of its stdin."""
        for file in (self._process.stdin, self._process.stdout, self._log):
            if file is not None:
                file.close()


_lock = threading.Lock()
_server: PrivateServer | None = None


def get_private_server() -> PrivateServer:
    global _server
    if sys.platform != "linux":
        raise LocalServerError(
            "a Cellblock server runs only on Linux: set CELLBLOCK_URL and CELLBLOCK_TOKEN for one"
        )
    with _lock:
        if _server is None or not _server.is_running():
            _stop_server()
            _server = PrivateServer(find_binary())
            try:
                _server.wait_until_ready()
            except BaseException:
                _stop_server()
                raise
        return _server


def _stop_server() -> None:
    global _server
    server, _server = _server, None
    if server is not None:
        server.stop()


def _reset_after_fork() -> None:
    global _lock, _server
    if _server is not None:
        _server.close_pipes()
        # waitpid(2) fails with ECHILD, which marks the Popen as finished and so prevents a
        # ResourceWarning.
        _server.is_running()
    _lock, _server = threading.Lock(), None


atexit.register(_stop_server)
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_reset_after_fork)
