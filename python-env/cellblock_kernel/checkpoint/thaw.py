"""Repairs a thawed kernel's links to what lies outside it, and names what is lost."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from ..losses import Loss
from . import children, databases, duckdb, files, openssl, threads
from .holders import Holders
from .native import Difference
from .pools import PoolState, ProcessPools, stop_replacing_workers

_CLOCK_REASON = "this jail's clock is behind the earlier one's, so pending timers will be late"


class Thaw(NamedTuple):
    """What the native thaw reported, and what the kernel recorded just before the checkpoint."""

    differences: list[Difference]
    processes: list[children.Child]
    pool_state: PoolState
    pid: int
    taken_at: float
    """By CLOCK_MONOTONIC."""


def repair_process(thaw: Thaw) -> list[Loss]:
    differences, processes, pool_state, pid, taken_at = thaw
    # First, while this thread still holds the GIL.
    losses = (
        threads.end_threads() if any(each.kind == "end_threads" for each in differences) else []
    )
    stop_replacing_workers(pool_state)
    if time.clock_gettime(time.CLOCK_MONOTONIC) < taken_at:
        losses.append(Loss("time.monotonic()", _CLOCK_REASON, "changed"))
    holders = Holders()
    if os.getpid() != pid:
        losses += threads.adapt_to_new_pid(pid, holders)
    pools = ProcessPools(holders, pool_state)
    untrusted = databases.find_untrusted(differences)
    duckdb_files = duckdb.ChangedDatabases(differences, holders)
    skipped_paths = databases.list_files(untrusted)
    differences = [each for each in differences if each.path not in skipped_paths]

    steps: dict[str, Callable[[], list[Loss]]] = {"OpenSSL": openssl.reseed}
    if processes or any(each.kind == "disconnected" for each in differences):
        steps |= {
            "child processes": lambda: children.end_children(
                processes, holders, pool_state.worker_pids
            ),
            "multiprocessing's helpers": pools.reset_helpers,
            "multiprocessing pools": pools.stop_multiprocessing_pools,
            "process pools": pools.restart_executors,
        }
    steps |= {
        "SQLite connections": lambda: databases.close_connections(untrusted, holders),
        "DuckDB databases": duckdb_files.reattach,
        "open files": lambda: files.resolve_differences(
            [each for each in differences if each.path not in duckdb_files.reopened_paths], holders
        ),
        "shared memory": lambda: files.name_changed_mappings(differences, holders),
    }
    for subject, step in steps.items():
        try:
            losses += step()
        except Exception as error:
            # A library version that a repair does not fit must not cost the session its variables.
            losses.append(Loss(subject, f"could not be brought back: {error!r}"))
    holders.forget_instances()
    return _merge_by_name(losses)


def _merge_by_name(losses: list[Loss]) -> list[Loss]:
    reasons: dict[str, dict[str, None]] = {}
    for name, reason, _ in losses:
        reasons.setdefault(name, {})[reason] = None
    lost_names = {loss.name for loss in losses if loss.outcome == "lost"}
    return [
        Loss(name, ". Also, ".join(each), "lost" if name in lost_names else "changed")
        for name, each in reasons.items()
    ]
