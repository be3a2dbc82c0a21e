"""Benchmarks the time from requesting a session to its first result."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import Server
from measure import Table, measure_median, measure_private_mib
from peers import Gateway, Kernel, NativeSession, StockKernel, create_startup_sampler

CHART = "import pandas as pd\npd.DataFrame({'a': [3, 1, 2], 'b': [1, 5, 4]}).plot(title='first');"
CLIENT_COUNT, DURATION_S = 4, 30
# Long enough for the server to refill its pool.
POOL_REFILL_S = 0.25


def measure_throughput(start: Callable[[], Kernel]) -> float:
    sample, start_time = create_startup_sampler(start), time.monotonic()

    def run_client(_: int) -> int:
        count = 0
        while time.monotonic() < start_time + DURATION_S:
            sample()
            count += 1
        return count

    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        return sum(clients.map(run_client, range(CLIENT_COUNT))) / (time.monotonic() - start_time)


def measure_memory_after_chart(server: Server) -> float:
    time.sleep(POOL_REFILL_S)
    existing_processes = set(server.list_descendants())
    session = NativeSession(server, checkpoints=False)
    session.run(CHART)
    time.sleep(POOL_REFILL_S)
    # The template's spare fork is also new, but does not belong to the session.
    session_processes = [
        each
        for each in server.list_descendants()
        if each not in existing_processes and not is_spare_fork(each, existing_processes)
    ]
    mebibytes = measure_private_mib(session_processes)
    session.close()
    return mebibytes


def is_spare_fork(process: psutil.Process, existing_processes: set[psutil.Process]) -> bool:
    parent = process.parent()
    return parent in existing_processes and "template" in parent.cmdline()


def run_group(table: Table, gateway: Gateway) -> None:
    peers = gateway.get_peer_factories()
    startup_ms = {
        name: measure_median(create_startup_sampler(start), 9) for name, start in peers.items()
    }
    chart_ms = {
        name: measure_median(create_startup_sampler(start, CHART), 5)
        for name, start in peers.items()
    }
    with Server() as server:
        cellblock_value = measure_median(
            create_startup_sampler(lambda: NativeSession(server)), 30, POOL_REFILL_S
        )
        table.compare(
            "create to the result of `1+1`, from the pool", "ms", cellblock_value, startup_ms
        )
        cellblock_value = measure_median(
            create_startup_sampler(lambda: NativeSession(server), CHART), 15, POOL_REFILL_S
        )
        table.compare("create to a first pandas chart", "ms", cellblock_value, chart_ms)
        rates = {name: measure_throughput(start) for name, start in peers.items()}
        label = f"create, run, delete, by {CLIENT_COUNT} clients for {DURATION_S} s"
        table.compare(
            label,
            "per second",
            measure_throughput(lambda: NativeSession(server)),
            rates,
            higher_is_better=True,
        )
    with Server("--pool", "0") as server:
        cellblock_value = measure_median(
            create_startup_sampler(lambda: NativeSession(server)), 30, POOL_REFILL_S
        )
        table.compare(
            "create to the result of `1+1`, `--pool 0`", "ms", cellblock_value, startup_ms
        )
        stock = StockKernel()
        stock.run(CHART)
        peer_values = {"stock kernel": measure_private_mib([stock.process])}
        stock.close()
        label = "private memory after that chart, `checkpoints: false`"
        table.compare(label, "MiB", measure_memory_after_chart(server), peer_values)
