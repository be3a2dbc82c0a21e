"""The same cells give the same status, text and pixels on Cellblock and on a stock ipykernel."""

import base64
import hashlib
import importlib.metadata
import io
import json
import re
from pathlib import Path

import pytest
from analysis.stock_cells import CELLS, EXCLUDED_MAGICS, FILES, Difference
from harness import ROOT
from PIL import Image

# Without these variables, a Python process in a session has none of Cellblock's patches.
STOCK_PYTHON = "env -u CELLBLOCK_RUNTIME -u MPLBACKEND -u MATPLOTLIBRC python"
SOURCES = [cell.code if isinstance(cell, Difference) else cell for cell in CELLS]

# What differs between any two runs, and a terminal's colours and line ends.
VOLATILE_TEXT = [
    (r"\x1b\[[\d;]*m|\r", ""),
    (r"0x[\da-f]{6,}|\b[\da-f]{32}\b", "ID"),
    (r"(~/)?<ipython-input-[\w-]+>|(/tmp/ipykernel_\d+/)?\b\d{6,}\.py", "CELL_FILE"),
    (r"[\d.]+(e\+\d+)? (ns|μs|ms|s)\b", "DURATION"),
]


def normalize_text(text):
    for pattern, replacement in VOLATILE_TEXT:
        text = re.sub(pattern, replacement, text)
    return text


def normalize_data(mime_type, data):
    if mime_type == "image/png":
        image = Image.open(io.BytesIO(base64.b64decode(data)))
        return image.size, hashlib.sha256(image.tobytes()).hexdigest()
    return normalize_text(data if isinstance(data, str) else json.dumps(data, sort_keys=True))


def normalize_result(result):
    streams, displays, error = {"stdout": "", "stderr": ""}, [], None
    for output in result["outputs"]:
        if output["output_type"] == "stream":
            streams[output["name"]] += output["text"]
        elif output["output_type"] == "error":
            error = output["ename"], normalize_text(output["evalue"])
        else:
            data = {key: normalize_data(key, value) for key, value in output["data"].items()}
            displays.append((output["output_type"], output.get("execution_count"), data))
    return {
        "status": result["status"],
        "stdout": normalize_text(streams["stdout"]),
        # matplotlib repeats a font warning for each layout, and Cellblock computes fewer.
        "stderr": list(dict.fromkeys(normalize_text(streams["stderr"]).splitlines())),
        "displays": displays,
        "error": error,
    }


@pytest.fixture(scope="module")
def results(server):
    """Each cell's normalized result on Cellblock and on the stock kernel."""
    with server.session() as session, server.session() as host:
        files = {name: content.encode() for name, content in FILES.items()}
        for file in importlib.metadata.files("dill"):
            if file.parent.name == "dill" and file.suffix == ".py":
                files[str(file)] = file.read_binary()
        for name, content in files.items():
            session.upload(name, content)
            host.upload(name, content)
        host.upload("driver.py", Path(__file__).with_name("stock_driver.py").read_bytes())
        host.upload("cells.json", json.dumps(SOURCES).encode())
        driver = host.execute(f"!{STOCK_PYTHON} driver.py", wait=False, timeout_s=240)["id"]
        actual = [session.execute(code, format="notebook") for code in SOURCES]
        driver_result = host.result(driver)
        assert host.value("_exit_code") == "0", driver_result["stderr"]
        expected = json.loads(host.download("results.json"))
    return [tuple(map(normalize_result, pair)) for pair in zip(actual, expected, strict=True)]


@pytest.mark.parametrize("index", range(len(CELLS)), ids=[ascii(code)[:40] for code in SOURCES])
def test_a_cell_matches_the_stock_kernel_or_differs_as_documented(results, index):
    cell, (actual, stock) = CELLS[index], results[index]
    if isinstance(cell, Difference):
        assert cell.expected_text in str(actual)
        assert cell.expected_text not in str(stock)
        manual = (ROOT / "docs/results.md").read_text()
        assert cell.documentation in " ".join(manual.partition("## Differences")[2].split())
    else:
        assert actual == stock


def test_every_magic_is_compared_or_excluded(session):
    code = (
        "import json\n"
        "names = get_ipython().magics_manager.lsmagic()\n"
        "print(json.dumps([f'%{n}' for n in names['line']] + [f'%%{n}' for n in names['cell']]))"
    )
    magics = set(json.loads(session.run(code)["stdout"]))
    compared = set(re.findall(r"(?m)(?:^|= )(%%?[\w!]+)", "\n".join(SOURCES)))
    assert len(magics) > 100
    assert magics - compared == EXCLUDED_MAGICS.keys()


def test_every_public_function_of_ipykernel_is_compared(session):
    code = "import ipykernel.connect; print(*ipykernel.connect.__all__)"
    names = session.run(code)["stdout"].split()
    uncovered = [name for name in names if f"ipykernel.{name}(" not in "\n".join(SOURCES)]
    assert uncovered == ["connect_qtconsole"]  # It needs a display.
