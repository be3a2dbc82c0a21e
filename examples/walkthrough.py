"""Analyse a CSV in a Cellblock session, over HTTP, with only the standard library.

    python3 examples/walkthrough.py [OUTPUT_DIRECTORY]

It reads CELLBLOCK_URL and CELLBLOCK_TOKEN, and defaults to a local `cellblock serve`.
"""

import base64
import json
import os
import sys
import urllib.request
from pathlib import Path
from typing import Any

URL = os.environ.get("CELLBLOCK_URL", "http://127.0.0.1:8700")
DATA_HOME = Path(os.environ.get("XDG_DATA_HOME", Path.home() / ".local/share"))
TOKEN = os.environ.get("CELLBLOCK_TOKEN") or (DATA_HOME / "cellblock/token").read_text().strip()

LOAD = """
import pandas as pd
penguins = pd.read_csv("penguins.csv").dropna(subset=["body_mass_g"])
print(len(penguins), "penguins were weighed")
"""
TABLE = """
summary = penguins.groupby("species")[["body_mass_g", "flipper_length_mm"]].mean().round(1)
summary
"""
CHART = """
names = {"Adelie": "阿德利企鹅", "Chinstrap": "帽带企鹅", "Gentoo": "巴布亚企鹅"}
summary["body_mass_g"].rename(names).plot.bar(
    title="三种企鹅的平均体重", xlabel="物种", ylabel="体重（克）", rot=0
);
"""
WORKBOOK = 'summary.to_excel("summary.xlsx")'


def send_request(method: str, path: str, body: bytes | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {TOKEN}"}
    request = urllib.request.Request(URL + path, body, headers, method=method)
    with urllib.request.urlopen(request) as response:
        content: bytes = response.read()
    return content


def execute_cell(session_path: str, code: str) -> dict[str, Any]:
    """Run a cell, print its stdout and stderr, and return its displays by MIME type."""
    result = json.loads(
        send_request("POST", f"{session_path}/execute", json.dumps({"code": code}).encode())
    )
    print(result["stdout"], end="")
    print(result["stderr"], end="", file=sys.stderr)
    if result["status"] != "ok":
        sys.exit("\n".join(result["error"]["traceback"]))
    return {entry["type"]: entry["data"] for entry in result["results"]}


def main() -> None:
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "walkthrough-output")
    output_directory.mkdir(parents=True, exist_ok=True)
    session_path = f"/v1/sessions/{json.loads(send_request('POST', '/v1/sessions'))['id']}"
    try:
        penguins = Path(__file__).with_name("penguins.csv").read_bytes()
        send_request("PUT", f"{session_path}/files/penguins.csv", penguins)
        execute_cell(session_path, LOAD)
        print(execute_cell(session_path, TABLE)["text/plain"])
        (output_directory / "chart.png").write_bytes(
            base64.b64decode(execute_cell(session_path, CHART)["image/png"])
        )
        execute_cell(session_path, WORKBOOK)
        (output_directory / "summary.xlsx").write_bytes(
            send_request("GET", f"{session_path}/files/summary.xlsx")
        )
    finally:
        send_request("DELETE", session_path)
    print(f"chart.png and summary.xlsx are in {output_directory}")


if __name__ == "__main__":
    main()
