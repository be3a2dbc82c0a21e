"""Benchmarks memory per session, and latency as the number of sessions, cells and files grows."""

import time
import uuid

import psutil
from harness import Server
from measure import Table, measure_median, measure_pss_mib, read_kib, time_call
from peers import Gateway, HttpConnection, NativeSession, StockKernel, create_cell_sampler

SESSION_COUNT, STOCK_KERNEL_COUNT, HIBERNATED_COUNT = 500, 10, 10_000
CELL = "import pandas as pd, matplotlib.pyplot as plt\ntotal = pd.Series([1, 2, 3]).sum()"


def create_sessions(server: Server, count: int, code: str = CELL, **settings: object) -> list[str]:
    """Creates sessions that have each run a cell, and returns their paths."""
    http, paths = HttpConnection(server.url, server.token), []
    for _ in range(count):
        paths.append(f"/v1/sessions/{http.call('POST', '/v1/sessions', settings)['id']}")
        assert http.call("POST", f"{paths[-1]}/execute", {"code": code})["status"] == "ok"
    return paths


def measure_server_mib(server: Server) -> float:
    time.sleep(1)
    return measure_pss_mib([psutil.Process(server.process.pid), *server.list_descendants()])


def benchmark_hibernation(table: Table) -> None:
    """Simulates many hibernated sessions by copying one session's record under new IDs."""
    with Server("--pool", "0") as server:
        session = NativeSession(server)
        session.run(CELL)

        server.stop()
        directory = server.data_dir / "sessions" / session.id
        # Every session of this server links to the one file with the template's pages.
        paths = [path for path in (directory, *directory.rglob("*")) if path.suffix != ".base"]
        blocks = sum(path.lstat().st_blocks for path in paths)
        table.report("disk usage of a small hibernated session", "KiB", blocks / 2)

        def measure_startup() -> tuple[float, int]:
            elapsed = time_call(server.start)
            memory = read_kib(f"/proc/{server.process.pid}/status", "VmRSS")
            server.stop()
            return elapsed, memory

        baseline, record = measure_startup(), (directory / "session.json").read_text()
        for _ in range(HIBERNATED_COUNT):
            copy = directory.with_name(str(uuid.uuid4()))
            copy.mkdir()
            (copy / "session.json").write_text(record.replace(session.id, copy.name))
        with_copies = measure_startup()
        table.report(
            f"server startup time added by {HIBERNATED_COUNT:,} hibernated sessions",
            "ms",
            with_copies[0] - baseline[0],
        )
        table.report(
            "server memory per hibernated session",
            "KiB",
            (with_copies[1] - baseline[1]) / HIBERNATED_COUNT,
        )


def run_group(table: Table, _: Gateway) -> None:
    kernels = [StockKernel() for _ in range(STOCK_KERNEL_COUNT)]
    for kernel in kernels:
        kernel.run(CELL)
    peer_values = {
        "stock kernel": measure_pss_mib(each.process for each in kernels) / STOCK_KERNEL_COUNT
    }
    for kernel in kernels:
        kernel.close()

    for checkpoints, label in ((True, ""), (False, ", `checkpoints: false`")):
        with Server(config="defaults.retention_s = 0") as server:
            before = measure_server_mib(server)
            create_sessions(server, SESSION_COUNT, checkpoints=checkpoints)
            each = (measure_server_mib(server) - before) / SESSION_COUNT
            table.compare(
                f"memory per session, with {SESSION_COUNT} sessions{label}",
                "MiB",
                each,
                peer_values,
            )

    benchmark_hibernation(table)
    with Server() as server:
        session = NativeSession(server, checkpoints=False)
        write = create_cell_sampler(session, "open('f', 'w').write('x')")
        fresh = {"a new session": measure_median(write, 200)}
        table.report(
            "time per cell over 10,000 cells",
            "ms",
            time_call(lambda: [session.run("0") for _ in range(10_000)]) / 10_000,
        )
        session.run("for number in range(100_000): open(str(number), 'w').close()")
        table.compare(
            "a cell that writes a file, after 10,000 cells and with 100,000 files",
            "ms",
            measure_median(write, 200),
            fresh,
        )
        session.close()
