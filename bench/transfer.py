"""Benchmarks the upload and download of a large file with curl, against nginx."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Server, wait_until
from measure import MEBIBYTE, Table, measure_medians, read_kib, time_call
from peers import Gateway, NativeSession, find_free_port

FILE_SIZE = 1000 * MEBIBYTE
NGINX = """
daemon off; master_process off; pid {directory}/pid; error_log {directory}/log;
events {{}}
http {{
    access_log off; sendfile on; client_max_body_size 0;
    client_body_temp_path {directory}/body; proxy_temp_path {directory}/body;
    fastcgi_temp_path {directory}/body; uwsgi_temp_path {directory}/body;
    scgi_temp_path {directory}/body;
    server {{ listen 127.0.0.1:{port}; root {directory}; dav_methods PUT DELETE; }}
}}
"""


@contextlib.contextmanager
def run_nginx(directory: Path) -> Iterator[str]:
    port = find_free_port()
    (directory / "nginx.conf").write_text(NGINX.format(directory=directory, port=port))
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", directory / "nginx.conf"]) as process:
        try:
            wait_until(
                lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0,
                description="nginx's start",
            )
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def run_group(table: Table, _: Gateway) -> None:
    with tempfile.TemporaryDirectory() as name, run_nginx(Path(name)) as peer, Server() as server:
        Path(name).chmod(0o777)
        source = Path(name, "source")
        with source.open("wb") as file:
            file.writelines([os.urandom(MEBIBYTE)] * (FILE_SIZE // MEBIBYTE))
        os.sync()
        urls = [f"{server.url}{NativeSession(server).path}/files/file", f"{peer}/file"]
        status_path = f"/proc/{server.process.pid}/status"
        before = read_kib(status_path, "VmRSS")

        def measure_transfer(url: str, *options: str) -> float:
            command = [
                "curl",
                "-sSf",
                "-o",
                os.devnull,
                "-H",
                f"Authorization: Bearer {server.token}",
            ]
            return (
                FILE_SIZE
                / MEBIBYTE
                / time_call(lambda: subprocess.run([*command, *options, url], check=True))
                * 1000
            )

        def measure_upload(url: str) -> float:
            rate = measure_transfer(url, "-T", str(source))
            measure_transfer(url, "-X", "DELETE")
            return rate

        cellblock_value, peer_value = measure_medians(
            [lambda: measure_upload(urls[0]), lambda: measure_upload(urls[1])], 3
        )
        table.compare(
            "1 GB upload", "MiB/s", cellblock_value, {"nginx": peer_value}, higher_is_better=True
        )
        for url in urls:
            measure_transfer(url, "-T", str(source))
        os.sync()
        cellblock_value, peer_value = measure_medians(
            [lambda: measure_transfer(urls[0]), lambda: measure_transfer(urls[1])], 5
        )
        table.compare(
            "1 GB download", "MiB/s", cellblock_value, {"nginx": peer_value}, higher_is_better=True
        )
        table.report(
            "peak growth of server memory during the transfers",
            "MiB",
            (read_kib(status_path, "VmHWM") - before) / 1024,
        )
