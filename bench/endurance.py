"""Creates 1,000 live sessions, then uses every API while kernels and templates are killed.

Each cell appends a unique marker to a file and prints it. Files are not rolled back, so the file
records how often each cell ran, and the marker identifies the cell that a response belongs to.
"""

import collections
import contextlib
import json
import os
import random
import re
import socket
import statistics
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cellblock
import psutil
from clients import call_mcp, configure_clients
from density import create_sessions, measure_server_mib
from e2b import SandboxException
from e2b_code_interpreter import Sandbox
from harness import Server, wait_until
from measure import MEBIBYTE, Table, measure_median, time_call
from peers import Gateway, NativeSession, WebsocketKernel, create_cell_sampler

LIVE_SESSIONS = int(os.environ.get("ENDURANCE_SESSIONS", "1000"))
MINUTES = float(os.environ.get("ENDURANCE_MINUTES", "20"))
CLIENT_COUNT = 4
# The percentage of kills for each process role.
KILL_WEIGHTS = {"kernels": 84, "checkpoints": 12, "templates": 2, "spare forks": 2}
KILLED_AT_START = r"the kernel did not start.*(SIGKILL|link|closed)"
CELL = (
    "with open('markers', 'a') as file: print({0!r}, file=file)\nprint({0!r})\n"
    "__import__('time').sleep(0.02)"
)


class Client:
    """One session, which runs each cell through a randomly chosen API."""

    def __init__(self, server: Server, rng: random.Random) -> None:
        self._server, self._rng = server, rng
        self._sandbox = Sandbox.create(timeout=3600)
        self._native = NativeSession(server, self._sandbox.sandbox_id)
        self._http = server.client(server.token)
        self._websocket = WebsocketKernel(server, self._native.id)
        self._sdk = cellblock.Session.connect(self._native.id)
        self._executors = [
            self._execute_json,
            self._execute_stream,
            self._execute_with_disconnect,
            self._execute_sdk,
            self._execute_mcp,
            self._execute_jupyter,
            self._execute_e2b,
        ]

    def _execute_json(self, code: str) -> str:
        return str(self._native.execute(code)["stdout"])

    def _execute_stream(self, code: str) -> str:
        chunks: list[str] = []
        with contextlib.suppress(AssertionError):
            self._native.run(code, chunks.append)
        return "".join(chunks)

    def _execute_with_disconnect(self, code: str) -> str:
        """Disconnects after sending the cell, then retries with the same idempotency key."""
        path, body = f"{self._native.path}/execute", json.dumps({"code": code})
        key = uuid.uuid4().hex
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {self._server.token}\r\nIdempotency-Key: {key}\r\n"
        )
        with socket.create_connection(
            ("127.0.0.1", int(self._server.url.rpartition(":")[2]))
        ) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            time.sleep(self._rng.random() / 50)
        return str(
            self._http.post(path, content=body, headers={"Idempotency-Key": key}).json()["stdout"]
        )

    def _execute_sdk(self, code: str) -> str:
        return str(self._sdk.execute(code).stdout)

    def _execute_mcp(self, code: str) -> str:
        text = call_mcp(self._http, code, self._native.id)["content"][0]["text"]
        return "".join(f"{line}\n" for line in text.splitlines() if line.startswith("marker-"))

    def _execute_jupyter(self, code: str) -> str:
        chunks: list[str] = []
        self._websocket.run(code, chunks.append, may_fail=True)
        return "".join(chunks)

    def _execute_e2b(self, code: str) -> str:
        return "".join(self._sandbox.run_code(code).logs.stdout)

    def run_cells(self, counters: collections.Counter[str]) -> None:
        markers = [f"marker-{uuid.uuid4().hex}" for _ in range(self._rng.randint(5, 60))]
        for marker in markers:
            # Do not split by line: a kernel may be killed before the newline, and a notice then
            # follows.
            received_markers = re.findall(
                "marker-[0-9a-f]*", self._rng.choice(self._executors)(CELL.format(marker))
            )
            assert received_markers in ([], [marker]), f"expected {marker}, got {received_markers}"
            if self._rng.random() < 0.02:
                self._http.post(
                    f"{self._native.path}/{self._rng.choice(['hibernate', 'undo', 'restart'])}"
                )
        written = collections.Counter(
            self._http.get(f"{self._native.path}/files/markers").text.split()
        )
        history = self._native.http.call("GET", f"{self._native.path}/executions")["executions"]
        assert [each["code"] for each in history] == [CELL.format(marker) for marker in markers], (
            "a cell was lost or repeated"
        )
        for marker, execution in zip(markers, history, strict=True):
            ok = execution["status"] == "ok"
            assert written[marker] == 1 if ok else written[marker] <= 1, (
                f"{marker} ran {written[marker]} times"
            )
            assert not ok or execution["stdout"] == f"{marker}\n", execution
            counters[f"cells that ended `{execution['status']}`"] += 1
        self._sdk.close()
        self._websocket.disconnect()
        self._native.close()
        self._native.http.close()
        self._http.close()


def classify_process(process: psutil.Process) -> str:
    if "Seccomp:\t0" in Path(f"/proc/{process.pid}/status").read_text():
        return "templates" if process.parent().name() != "python" else "spare forks"
    is_frozen = "sigtimedwait" in Path(f"/proc/{process.pid}/wchan").read_text()
    return "checkpoints" if is_frozen else "kernels"


def kill_at_random(
    server: Server, stop: threading.Event, counters: collections.Counter[str]
) -> None:
    rng = random.Random(1)
    while not stop.wait(rng.uniform(0.2, 1.8)):
        (target_role,) = rng.choices(list(KILL_WEIGHTS), list(KILL_WEIGHTS.values()))
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            pythons = [each for each in server.list_descendants() if each.name() == "python"]
            if candidates := [each for each in pythons if classify_process(each) == target_role]:
                rng.choice(candidates).kill()
                counters[f"{target_role} killed"] += 1


def count_resources(server: Server) -> dict[str, int]:
    process = psutil.Process(server.process.pid)
    return {
        "processes": len(server.list_descendants()),
        "descriptors": process.num_fds(),
        "directories": len(list((server.data_dir / "sessions").iterdir())),
        "cgroups": sum("/cellblock-" in directory for directory, _, _ in os.walk("/sys/fs/cgroup")),
        "mounts": len(Path(f"/proc/{process.pid}/mounts").read_text().splitlines()),
    }


def benchmark_live_sessions(table: Table, server: Server) -> None:
    with contextlib.closing(NativeSession(server)) as only_session:
        baseline = {
            "only session": measure_median(create_cell_sampler(only_session, "1+1"), 30, 0.05)
        }
    before, paths = measure_server_mib(server), []
    batch_ms = [
        time_call(lambda: paths.extend(create_sessions(server, LIVE_SESSIONS // 10)))
        for _ in range(10)
    ]
    table.compare(
        f"creating the last tenth of {LIVE_SESSIONS:,} live sessions",
        "ms",
        batch_ms[-1],
        {"first tenth": batch_ms[0]},
    )
    table.report("total memory of those sessions", "MiB", measure_server_mib(server) - before)
    sessions = [NativeSession(server, path.rpartition("/")[2]) for path in paths]
    table.compare(
        "`1+1` while they are live",
        "ms",
        measure_median(create_cell_sampler(sessions[0], "1+1"), 30, 0.05),
        baseline,
    )
    for session in sessions:
        session.run("assert total == 6")
        session.close()
        session.http.close()


def run_group(table: Table, _: Gateway) -> None:
    with Server("--pool", "0") as server:
        configure_clients(server)
        initial_resources = count_resources(server)
        benchmark_live_sessions(table, server)

        counters: collections.Counter[str] = collections.Counter()
        stop, memory = threading.Event(), []

        def run_client(seed: int) -> None:
            rng = random.Random(seed)
            while not stop.is_set():
                try:
                    client = Client(server, rng)
                except SandboxException as error:
                    assert re.search(KILLED_AT_START, str(error)), error
                    counters[
                        "session creations that failed because the starting kernel was killed"
                    ] += 1
                else:
                    client.run_cells(counters)
                    counters["sessions"] += 1

        with ThreadPoolExecutor(CLIENT_COUNT + 1) as threads:
            tasks = [threads.submit(run_client, seed) for seed in range(CLIENT_COUNT)]
            tasks.append(threads.submit(kill_at_random, server, stop, counters))
            deadline = time.monotonic() + MINUTES * 60
            while time.monotonic() < deadline and not any(task.done() for task in tasks):
                time.sleep(1)
                memory.append(psutil.Process(server.process.pid).memory_info().rss / MEBIBYTE)
            stop.set()
            for task in tasks:
                task.result()
        for name, count in sorted(counters.items()):
            table.report(f"in {MINUTES:g} minutes: {name}", "", count)
        quarter = len(memory) // 4
        early = {"second quarter": statistics.median(memory[quarter : 2 * quarter])}
        table.compare(
            "server memory in the last quarter of the run",
            "MiB",
            statistics.median(memory[-quarter:]),
            early,
        )
        # Idle connections are closed after 30 s.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: count_resources(server) == initial_resources, 60)
        for name, count in count_resources(server).items():
            table.report(f"leaked {name}", "", count - initial_resources[name])
        assert count_resources(server) == initial_resources
