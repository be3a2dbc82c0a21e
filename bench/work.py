"""Benchmarks computation in a cell, which the jail and checkpoints should not slow down."""

import functools
import shutil
import time

import analyses
from harness import Server
from measure import Table, measure_median, measure_medians
from peers import Gateway, Kernel, NativeSession, StockKernel, create_cell_sampler

SETUP = """
import numpy as np, pandas as pd
random = np.random.default_rng(1)
matrix = random.random((2000, 2000))
rows = 3_000_000
frame = pd.DataFrame({"key": random.integers(0, 1000, rows), "value": random.random(rows)})
"""
WORKLOADS = {
    "numpy: a matrix product and a sort": "np.sort((matrix @ matrix).ravel());",
    "pandas: a grouped median of 3 million rows": "frame.groupby('key')['value'].median();",
    "pure Python: a dictionary of 1 million strings": "len({str(n): n * n for n in range(10**6)})",
}


def run_cells(kernel: Kernel, analysis: analyses.Analysis, start_time: float) -> float:
    for code in analysis.cells:
        kernel.run(code)
    elapsed = time.perf_counter() - start_time
    kernel.close()
    return elapsed * 1000


def analyse_in_session(server: Server, analysis: analyses.Analysis) -> float:
    start_time = time.perf_counter()
    session = NativeSession(server)
    for name, path in analysis.files().items():
        server.http.put(
            f"{session.path}/files/{name}", content=path.read_bytes()
        ).raise_for_status()
    return run_cells(session, analysis, start_time)


def analyse_in_stock(analysis: analyses.Analysis) -> float:
    for path in analysis.files().values():
        shutil.copy(path, ".")
    start_time = time.perf_counter()
    return run_cells(StockKernel(), analysis, start_time)


def time_install(server: Server) -> float:
    session = NativeSession(server)
    start_time = time.perf_counter()
    response = session.http.call("POST", f"{session.path}/packages", {"packages": ["iniconfig"]})
    elapsed = time.perf_counter() - start_time
    assert response["installed"], response
    session.close()
    return elapsed * 1000


def run_group(table: Table, _: Gateway) -> None:
    with Server() as server:
        table.report(
            "a cached install of a small wheel",
            "ms",
            measure_median(lambda: time_install(server), 7, 0.25),
        )
        stock, no_checkpoints = StockKernel(), NativeSession(server, checkpoints=False)
        for kernel in (stock, no_checkpoints):
            kernel.run(SETUP)
        for label, code in WORKLOADS.items():
            cellblock_value, peer_value = measure_medians(
                [create_cell_sampler(no_checkpoints, code), create_cell_sampler(stock, code)],
                11,
                0.2,
            )
            table.compare(
                f"{label}, `checkpoints: false`",
                "ms",
                cellblock_value,
                {"stock kernel": peer_value},
            )
        stock.close()

        large_sessions = [
            NativeSession(server, checkpoints=each, limits={"memory_mb": 8192})
            for each in (True, False)
        ]
        for session in large_sessions:
            session.run("import numpy as np; array = np.ones(125_000_000)")
        with_checkpoints, without_checkpoints = measure_medians(
            [create_cell_sampler(session, "array += 1") for session in large_sessions], 5, 0.3
        )
        table.report(
            "checkpoint overhead per GB that a cell rewrites",
            "ms",
            with_checkpoints - without_checkpoints,
        )
        for session in (*large_sessions, no_checkpoints):
            session.close()

        for analysis in analyses.load_analyses():
            samples = [
                functools.partial(analyse_in_session, server, analysis),
                functools.partial(analyse_in_stock, analysis),
            ]
            cellblock_value, peer_value = measure_medians(list(samples), 3, 0.3)
            table.compare(
                f"the {analysis.name} analysis, from create to its last cell",
                "ms",
                cellblock_value,
                {"jupyter_client": peer_value},
            )
