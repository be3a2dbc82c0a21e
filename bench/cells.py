"""Benchmarks a cell's round-trip time and output throughput."""

import statistics
import time

from harness import Server
from measure import Table, measure_median, measure_medians
from peers import Gateway, Kernel, NativeSession, create_cell_sampler

LINES = "for number in range(200_000): print(number)"
DISPLAYS = "for number in range(3000): display(number)"
LONG_CELL = "".join(f"def f{n}(a, b={n}):\n    return a % 3 or [b] * 2\n" for n in range(2500))
LARGE_DISPLAY = """from IPython.display import HTML; HTML('<p id="a">row</p>\\n' * 555_000)"""
PRINT_TIMESTAMPS = "import time\nfor _ in range(20): print(time.time()); time.sleep(0.07)"


def measure_print_latency(kernel: Kernel) -> float:
    delays: list[float] = []
    kernel.run(
        PRINT_TIMESTAMPS,
        lambda text: delays.extend(time.time() - float(timestamp) for timestamp in text.split()),
    )
    return statistics.median(delays) * 1000


def run_group(table: Table, gateway: Gateway) -> None:
    peers = {name: start() for name, start in gateway.get_peer_factories().items()}
    with Server() as server:
        limits = {"output_kb": 4096}
        default = NativeSession(server, limits=limits)
        no_checkpoints = NativeSession(server, checkpoints=False)

        def compare_interleaved(label: str, code: str, count: int, pause_s: float) -> None:
            cellblock_value, *peer_values = measure_medians(
                [create_cell_sampler(each, code) for each in (default, *peers.values())],
                count,
                pause_s,
            )
            table.compare(label, "ms", cellblock_value, dict(zip(peers, peer_values, strict=True)))

        compare_interleaved("`1+1`, cells 50 ms apart", "1+1", 60, 0.05)
        peer_values = {
            name: measure_median(create_cell_sampler(kernel, "1+1"), 200)
            for name, kernel in peers.items()
        }
        table.compare(
            "`1+1` back to back, `checkpoints: false`",
            "ms",
            measure_median(create_cell_sampler(no_checkpoints, "1+1"), 200),
            peer_values,
        )
        table.compare(
            "`1+1` back to back",
            "ms",
            measure_median(create_cell_sampler(default, "1+1"), 200),
            peer_values,
        )
        compare_interleaved("200,000 printed lines", LINES, 3, 0.2)
        compare_interleaved("3,000 displays", DISPLAYS, 3, 0.2)
        compare_interleaved("a cell of 5,000 lines", LONG_CELL, 3, 0.2)
        compare_interleaved("10 MB of HTML", LARGE_DISPLAY, 5, 0.2)
        peer_values = {name: measure_print_latency(kernel) for name, kernel in peers.items()}
        table.compare(
            "from a print to the streaming client",
            "ms",
            measure_print_latency(default),
            peer_values,
        )
    for kernel in peers.values():
        kernel.close()
