import os
import subprocess
import sys

import openpyxl
from harness import ROOT
from PIL import Image


def test_the_walkthrough_writes_a_chart_and_a_workbook(server, tmp_path):
    before = server.http.get("/v1/sessions").json()["sessions"]
    env = {**os.environ, "CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": server.token}
    command = [sys.executable, ROOT / "examples/walkthrough.py", tmp_path]
    completed = subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    assert completed.stdout.startswith("342 penguins were weighed\n")
    assert "5076.0" in completed.stdout
    assert completed.stderr == "", "a missing glyph would warn here"
    assert Image.open(tmp_path / "chart.png").width > 400
    rows = list(openpyxl.load_workbook(tmp_path / "summary.xlsx").active.values)
    assert rows[1:] == [
        ("Adelie", 3700.7, 190),
        ("Chinstrap", 3733.1, 195.8),
        ("Gentoo", 5076, 217.2),
    ]
    assert len(server.http.get("/v1/sessions").json()["sessions"]) == len(before)
