"""Starts the server binary, calls its HTTP API, and checks it for panics and unexpected exits."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("CELLBLOCK_BINARY", ROOT / "target/debug/cellblock"))
TOKEN = "token-of-the-test-server"
# The first start on a machine builds the Python environment.
START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 120
DEFAULT_EXIT_CODES = {signal.SIGTERM: 0, signal.SIGINT: 0, signal.SIGKILL: -signal.SIGKILL}
# The first two lines that Rust's panic hook writes to stderr, for any thread or Tokio task.
PANIC_PATTERN = re.compile(r"thread '.*' (?:\(\d+\) )?panicked at .*\n?.*")

_started_servers = set()


class ServerFailure(Exception):
    """A server panicked or exited with an unexpected code.

    It is not an `AssertionError`, so a test that expects a failed start cannot suppress it.
    """


def check_servers():
    """Raises `ServerFailure` for every failure of a started server that is not yet reported."""
    _raise_failures([text for server in list(_started_servers) for text in server.take_failures()])


def _raise_failures(failures):
    if failures:
        raise ServerFailure("\n\n".join(failures))


def requires_tool(name):
    """Returns the path of the program `name`, or skips the test if it is not on `PATH`.

    Call it in a test or a fixture.
    """
    path = shutil.which(name)
    if path is None:
        # pytest reports this exception as a skip. The benchmarks use this module without pytest.
        raise unittest.SkipTest(f"{name} is not installed")
    return path


def wait_until(condition, timeout=20, description="the condition"):
    """Polls `condition` for at most `timeout` seconds, and returns its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{description} was not met within {timeout} s"
        time.sleep(0.02)
    return value


def read_events(response):
    """Yields the (id, name, data) of each server-sent event."""
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(":")
            fields[name] = value.removeprefix(" ")
        elif "data" in fields:
            yield fields.get("id"), fields["event"], json.loads(fields["data"])
            fields = {}


def get_error_message(response, status):
    """Asserts that the error response has the HTTP status `status`, and returns its message."""
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def get_displays(result, mime_type="text/plain"):
    """Returns the data of each display in `result` that has the type `mime_type`."""
    return [entry["data"] for entry in result["results"] if entry["type"] == mime_type]


def get_notices(result):
    return {notice["code"]: notice["message"] for notice in result["notices"]}


class Server:
    """`cellblock serve` on a free loopback port. It can restart with the same data directory."""

    def __init__(self, *flags, config="", env=None, token=TOKEN, binary=BINARY, user=None):
        self.directory = Path(tempfile.mkdtemp(prefix="cellblock-test-"))
        self.data_dir = self.directory / "data"
        self.log_path = self.directory / "server.log"
        self.token = token
        (self.directory / "config.toml").write_text(config)
        if user is not None:
            os.chown(self.directory, user, user)
        self._command = [binary, "serve", "--data-dir", self.data_dir]
        self._command += ["--config", self.directory / "config.toml", *flags]
        self._env = {**os.environ, "CELLBLOCK_TOKEN": token or "", **(env or {})}
        self._user = {} if user is None else {"user": user, "group": user, "extra_groups": []}
        self.process = None
        self._is_exit_checked = True
        self._reported_panic_count = 0
        self.url = "http://127.0.0.1:0"

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            _started_servers.discard(self)
            shutil.rmtree(self.directory, ignore_errors=True)

    def start(self):
        """Starts the process and waits until it listens. A restart reuses the previous address."""
        # The log is about to be truncated, so check the previous process first.
        _raise_failures(self.take_failures())
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, "--listen", self.url.partition("://")[2]],
                env=self._env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._user,
            )

        self._reported_panic_count = 0
        _started_servers.add(self)

        def find_listen_address():
            assert self.process.poll() is None, f"the server did not start:\n{self.log}"
            return re.search(r"listening on (\S+)\n", self.log)

        self.url = wait_until(find_listen_address, START_TIMEOUT_S, "server startup")[1]
        self._is_exit_checked = False
        self.token = self.token or (self.data_dir / "token").read_text().strip()
        self.http = self.client(self.token)
        return self

    def stop(self, how=signal.SIGTERM, expected_code=None):
        """Sends the signal `how`, waits for the exit, and checks for failures.

        `expected_code` defaults to 0 for SIGTERM and SIGINT, and to -9 for SIGKILL.
        """
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            try:
                self.process.wait(STOP_TIMEOUT_S)
            except BaseException:
                self._is_exit_checked = True
                self.process.kill()
                raise
        if expected_code is None:
            expected_code = DEFAULT_EXIT_CODES[how]
        _raise_failures(self.take_failures(expected_code))

    def take_failures(self, expected_code=0):
        """Describes each new panic, and an exit with a code other than `expected_code`.

        Each failure is returned once, so on a shared server it fails only one test.
        """
        if self.process is None or not self.log_path.exists():
            return []
        exit_code, log = self.process.poll(), self.log
        panics = PANIC_PATTERN.findall(log)
        failures = [f"the server panicked: {text}" for text in panics[self._reported_panic_count :]]
        self._reported_panic_count = len(panics)
        if exit_code is not None and not self._is_exit_checked:
            self._is_exit_checked = True
            if exit_code != expected_code:
                failures.append(
                    f"the server exited with code {exit_code}, expected {expected_code}:\n"
                    + log[-4000:]
                )
        return failures

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def read_audit_log(self):
        return [json.loads(line) for line in (self.data_dir / "audit.jsonl").open()]

    def find_files_containing(self, text):
        """Returns the names of the files in `directory`, logs included, that contain `text`."""
        files = [path for path in self.directory.rglob("*") if path.is_file()]
        return [path.name for path in files if text.encode() in path.read_bytes()]

    def session(self, **settings):
        response = self.http.post("/v1/sessions", json=settings)
        assert response.status_code == 201, response.text
        return Session(self, response.json())


class Session:
    """A session on a `Server`. As a context manager, it deletes the session on exit."""

    def __init__(self, server, created):
        self.server, self.created = server, created
        self.id, self.token = created["id"], created["token"]
        self.path = f"/v1/sessions/{self.id}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(httpx.TransportError):
            self.call("DELETE")

    def call(self, method, route="", **options):
        return self.server.http.request(method, self.path + route, **options)

    def json(self, method, route="", **body):
        """Sends `body` as JSON, asserts a 2xx status, and returns the response's JSON."""
        response = self.call(method, route, json=body or None)
        assert response.is_success, response.text
        return response.json()

    def execute(self, code, **options):
        return self.json("POST", "/execute", code=code, **options)

    def run(self, code, **options):
        """Executes `code`, asserts that its status is `ok`, and returns the result."""
        result = self.execute(code, **options)
        assert result["status"] == "ok", json.dumps(result, indent=1)[:4000]
        return result

    def value(self, code, **options):
        """Runs `code`, and returns the `repr` of its last expression."""
        return get_displays(self.run(code, **options))[-1]

    def start(self, code, **options):
        """Starts a cell, and returns its execution ID once it has written to stdout."""
        execution = self.execute(code, wait=False, **options)["id"]
        wait_until(
            lambda: self.json("GET", f"/executions/{execution}")["stdout"], description="output"
        )
        return execution

    def result(self, execution):
        return self.json("GET", f"/executions/{execution}?wait=true")

    def stream(self, method, route, headers=None, **options):
        headers = {"Accept": "text/event-stream", **(headers or {})}
        return self.server.http.stream(method, self.path + route, headers=headers, **options)

    def upload(self, path, content):
        response = self.call("PUT", f"/files/{quote(path)}", content=content)
        assert response.is_success, response.text

    def download(self, path):
        response = self.call("GET", f"/files/{quote(path)}")
        assert response.status_code == 200, response.text
        return response.content
