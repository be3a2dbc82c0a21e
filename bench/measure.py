"""Measures time and memory, and prints the results as Markdown tables."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

MEBIBYTE = 2**20


def time_call(function: Callable[[], object]) -> float:
    """Returns the duration of `function()` in milliseconds."""
    start = time.perf_counter()
    function()
    return (time.perf_counter() - start) * 1000


def measure_median(sampler: Callable[[], float], count: int, pause_s: float = 0) -> float:
    """Returns the median of `count` samples, after one discarded warm-up sample."""
    return measure_medians([sampler], count, pause_s)[0]


def measure_medians(
    samplers: list[Callable[[], float]], count: int, pause_s: float = 0
) -> list[float]:
    """Interleaves the samplers, so that a change in machine load affects all of them equally."""
    measurements: list[list[float]] = [[] for _ in samplers]
    for _ in range(count + 1):
        for sampler, values in zip(samplers, measurements, strict=True):
            time.sleep(pause_s)
            values.append(sampler())
    return [statistics.median(values[1:]) for values in measurements]


def read_kib(path: str, *fields: str) -> int:
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return sum(int(line[1]) for line in lines if line and line[0].rstrip(":") in fields)


def measure_private_mib(processes: Iterable[psutil.Process]) -> float:
    """Returns the memory that no other process shares (the unique set size)."""
    fields = ("Private_Clean", "Private_Dirty")
    return sum(read_kib(f"/proc/{each.pid}/smaps_rollup", *fields) for each in processes) / 1024


def measure_pss_mib(processes: Iterable[psutil.Process]) -> float:
    """Returns the sum of the processes' proportional set sizes and page tables."""
    total = 0
    for each in processes:
        with contextlib.suppress(OSError):
            total += read_kib(f"/proc/{each.pid}/smaps_rollup", "Pss")
            total += read_kib(f"/proc/{each.pid}/status", "VmPTE")
    return total / 1024


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class Table:
    def __init__(self, title: str) -> None:
        print(f"\n### {title}\n\n| measurement | Cellblock | baseline | ratio |\n|---|---|---|---|")

    def compare(
        self,
        label: str,
        unit: str,
        cellblock_value: float,
        peers: dict[str, float],
        higher_is_better: bool = False,
    ) -> None:
        """Prints a row. The ratio is to the best peer, and is above 1 if Cellblock is better."""
        ratio = (
            cellblock_value / max(peers.values())
            if higher_is_better
            else min(peers.values()) / cellblock_value
        )
        peer_column = ", ".join(f"{name} {format_number(value)}" for name, value in peers.items())
        value_column = f"{format_number(cellblock_value)} {unit}"
        print(f"| {label} | {value_column} | {peer_column} | {format_number(ratio)}x |", flush=True)

    def report(self, label: str, unit: str, cellblock_value: float) -> None:
        print(
            f"| {label} | {f'{format_number(cellblock_value)} {unit}'.rstrip()} | | |", flush=True
        )
