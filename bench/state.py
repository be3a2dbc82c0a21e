"""Crashes, checkpoints, wakes and forks, with 1 GB of state and with a small session."""

import tempfile
import time
from pathlib import Path

import numpy as np
from harness import Server
from measure import Table, measure_median, measure_pss_mib, time_call
from peers import Gateway, NativeSession, StockKernel, create_cell_sampler

COLUMNS, BLOCK_ROWS, BLOCKS = 25, 10_000, 500
LOAD = "import os, pandas as pd\nframe = pd.read_csv({!r}, header=None)"
FORK_COUNT, SMALL_FORK_COUNT = 10, 64
LARGE_LIMITS = {"memory_mb": 4096}
ELEMENT_COUNT = 125_000_000
# The set-up and a probe of other states that are about 1 GB.
THREADED_STATES = {
    "polars": (
        f"import polars as pl\nframe = pl.select(a=pl.int_range({ELEMENT_COUNT})); frame.sum()",
        "frame.height",
    ),
    "DuckDB": (
        "import duckdb; db = duckdb.connect(config={'memory_limit': '3GB'})\n"
        f"db.sql('create table t as select random() a from range({ELEMENT_COUNT})')",
        "db.sql('from t limit 1').fetchall()",
    ),
}
OBJECTS = "rows = [{'id': n, 'name': str(n), 'tags': [n]} for n in range(3_000_000)]"


def write_csv(path: Path) -> None:
    np.savetxt(path, np.random.default_rng(1).random((BLOCK_ROWS, COLUMNS)), "%.4f", ",")
    block = path.read_bytes()
    with path.open("wb") as file:
        file.writelines([block] * BLOCKS)


def time_replay(path: Path) -> float:
    """Times the peers' recovery from a crash: start a kernel and run the cells again."""
    start_time = time.perf_counter()
    stock = StockKernel()
    stock.run(LOAD.format(str(path)))
    stock.run("len(frame)")
    elapsed = time.perf_counter() - start_time
    stock.close()
    return elapsed * 1000


def create_forks(
    server: Server, session: NativeSession, count: int, code: str
) -> list[NativeSession]:
    created = session.http.call("POST", f"{session.path}/fork", {"count": count})["sessions"]
    forks = [NativeSession(server, each["id"]) for each in created]
    for each in forks:
        each.run(code)
    return forks


def measure_crash(session: NativeSession, probe: str) -> float:
    def crash_and_recover() -> None:
        assert session.execute("import os; os.abort()")["variables"] == "rolled_back"
        session.run(probe)

    return measure_median(lambda: time_call(crash_and_recover), 15, 0.3)


def measure_wake(session: NativeSession, probe: str, sample_count: int) -> float:
    def time_wake() -> float:
        session.http.call("POST", f"{session.path}/hibernate")
        return time_call(lambda: session.run(probe))

    return measure_median(time_wake, sample_count, 0.1)


def measure_forks(
    server: Server, session: NativeSession, count: int, probe: str, read_all: str
) -> tuple[float, float]:
    """Returns the time to a result from each fork, and their memory after `read_all`."""
    forks: list[NativeSession] = []
    memory_before = 0.0

    def time_forks() -> float:
        nonlocal memory_before
        while forks:
            forks.pop().close()
        # A cell outdates the session's image, so each sample pays for writing what has changed.
        session.run("0")
        time.sleep(0.25)
        memory_before = measure_pss_mib(server.list_descendants())
        return time_call(lambda: forks.extend(create_forks(server, session, count, probe)))

    elapsed = measure_median(time_forks, 3 if count > 1 else 15)
    for each in forks:
        each.run(read_all)
    memory = measure_pss_mib(server.list_descendants()) - memory_before
    for each in forks:
        each.close()
    return elapsed, memory


def measure_frame(table: Table, server: Server, replay_ms: float) -> None:
    session = NativeSession(server, datasets=["big"], limits=LARGE_LIMITS)
    session.run(LOAD.format("/data/big/frame.csv"))
    replay, probe = {"restart and replay": replay_ms}, "frame.iat[-1, -1]"
    label = "from a crash to the next result, pandas"
    table.compare(label, "ms", measure_crash(session, probe), replay)
    spaced_ms = measure_median(create_cell_sampler(session, "0"), 15, 0.2)
    overhead_ms = measure_median(create_cell_sampler(session, "0"), 30) - spaced_ms
    table.report("checkpoint overhead per back-to-back cell", "ms", overhead_ms)
    table.compare("a wake, to its first result", "ms", measure_wake(session, probe, 3), replay)
    read_all = "[frame[column].to_numpy().sum() for column in frame]"
    elapsed, memory = measure_forks(server, session, FORK_COUNT, probe, read_all)
    table.compare(f"{FORK_COUNT} forks, to a result from each", "ms", elapsed, replay)
    table.report("total memory of those forks, after each has read every value", "MiB", memory)
    session.close()


def measure_other_large_states(table: Table, server: Server) -> None:
    for library, (setup, probe) in THREADED_STATES.items():
        session = NativeSession(server, limits=LARGE_LIMITS)
        session.http.call("POST", f"{session.path}/packages", {"packages": [library.lower()]})
        session.run(setup)
        label = f"from a crash to the next result, {library}"
        table.report(label, "ms", measure_crash(session, probe))
        session.close()
    session = NativeSession(server, limits=LARGE_LIMITS)
    session.run(OBJECTS)
    table.report("a wake with 3 million dictionaries", "ms", measure_wake(session, "len(rows)", 3))
    elapsed, memory = measure_forks(server, session, FORK_COUNT, "len(rows)", "rows[-1]")
    table.report(f"{FORK_COUNT} forks of those, to a result from each", "ms", elapsed)
    table.report("total memory of those forks", "MiB", memory)
    session.close()


def measure_small_session(table: Table, server: Server) -> None:
    memory_before, probe = measure_pss_mib(server.list_descendants()), "len(frame)"
    session = NativeSession(server)
    session.run("import pandas as pd\nframe = pd.DataFrame({'a': range(1000), 'b': 'text'})")

    def measure_memory() -> float:
        session.run(probe)
        time.sleep(1)
        return measure_pss_mib(server.list_descendants()) - memory_before

    new_memory = {"new": measure_memory()}
    table.report(
        "waking a small session, to its first result", "ms", measure_wake(session, probe, 15)
    )
    table.compare("memory of that session", "MiB", measure_memory(), new_memory)
    elapsed, _ = measure_forks(server, session, 1, probe, probe)
    table.report("a fork of a small session, to its first result", "ms", elapsed)
    elapsed, memory = measure_forks(server, session, SMALL_FORK_COUNT, probe, probe)
    table.report(f"{SMALL_FORK_COUNT} forks of it, to a result from each", "ms", elapsed)
    table.compare("memory of each", "MiB", memory / SMALL_FORK_COUNT, new_memory)


def run_group(table: Table, _: Gateway) -> None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        write_csv(Path(directory, "frame.csv"))
        replay_ms = time_replay(Path(directory, "frame.csv"))
        with Server(config=f'datasets.big = "{directory}"') as server:
            measure_frame(table, server, replay_ms)
            measure_other_large_states(table, server)
            measure_small_session(table, server)
