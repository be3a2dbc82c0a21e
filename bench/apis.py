"""Benchmarks the same cells through each API."""

import subprocess
import sys
from pathlib import Path

from cells import DISPLAYS, LINES
from clients import (
    E2bSession,
    EventStreamSession,
    HttpxSession,
    McpSession,
    SdkSession,
    configure_clients,
)
from harness import BINARY, Server
from measure import Table, measure_median, measure_medians, time_call
from peers import Gateway, Kernel, WebsocketKernel, create_cell_sampler, create_startup_sampler
from start import POOL_REFILL_S

TIME_IMPORT = (
    "import time; t = time.perf_counter(); import cellblock; print(time.perf_counter() - t)"
)


def time_command(*arguments: object) -> float:
    return time_call(
        lambda: subprocess.run(list(map(str, arguments)), check=True, capture_output=True)
    )


def run_group(table: Table, gateway: Gateway) -> None:
    new_kernel = {
        "Kernel Gateway": measure_median(
            create_startup_sampler(lambda: WebsocketKernel(gateway)), 7
        )
    }
    with Server() as server:
        configure_clients(server)
        for api, start in (
            ("the Jupyter websocket", lambda: WebsocketKernel(server)),
            ("E2B's SDK", E2bSession),
            ("the SDK", SdkSession),
        ):
            cellblock_value = measure_median(create_startup_sampler(start), 20, POOL_REFILL_S)
            table.compare(
                f"a new kernel to its first result, through {api}",
                "ms",
                cellblock_value,
                new_kernel,
            )

        apis: dict[str, Kernel] = {
            "the event stream": EventStreamSession(server),
            "the Jupyter websocket": WebsocketKernel(server),
            "E2B's SDK": E2bSession(),
            "the SDK": SdkSession(),
            "MCP": McpSession(server),
        }
        peer = WebsocketKernel(gateway)
        for label, code, count in (
            ("`1+1`", "1+1", 60),
            ("200,000 printed lines", LINES, 3),
            ("3,000 displays", DISPLAYS, 3),
        ):
            peer_value, *each = measure_medians(
                [create_cell_sampler(kernel, code) for kernel in (peer, *apis.values())],
                count,
                0.05,
            )
            for api, cellblock_value in zip(apis, each, strict=True):
                table.compare(
                    f"{label}, through {api}",
                    "ms",
                    cellblock_value,
                    {"Kernel Gateway": peer_value},
                )
        for kernel in (peer, *apis.values()):
            kernel.close()

        no_checkpoints: list[Kernel] = [
            HttpxSession(server, checkpoints=False),
            SdkSession(checkpoints=False),
            McpSession(server, checkpoints=False),
        ]
        httpx_ms, sdk, mcp = measure_medians(
            [create_cell_sampler(kernel, "1+1") for kernel in no_checkpoints], 500
        )
        table.report("SDK overhead per cell, over plain httpx", "ms", sdk - httpx_ms)
        table.report("MCP overhead per cell, over plain httpx", "ms", mcp - httpx_ms)
        for kernel in no_checkpoints:
            kernel.close()
    import_ms = measure_median(
        lambda: float(subprocess.check_output([sys.executable, "-c", TIME_IMPORT])) * 1000, 9
    )
    table.report("`import cellblock`", "ms", import_ms)

    Path("script.py").write_text("print(1 + 1)")
    cellblock_value, peer_value = measure_medians(
        [
            lambda: time_command(BINARY, "run", "script.py"),
            lambda: time_command("jupyter", "run", "script.py"),
        ],
        5,
    )
    table.compare(
        "a one-line script from the command line",
        "ms",
        cellblock_value,
        {"`jupyter run`": peer_value},
    )
