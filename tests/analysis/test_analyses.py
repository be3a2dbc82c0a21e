"""Whole analyses give the same values as under plain jupyter_client with a stock ipykernel."""

import json
import runpy

import pytest
from harness import ROOT, get_displays

LOADER = ROOT / "examples/analyses/analyses.py"
ANALYSES = runpy.run_path(str(LOADER))["load_analyses"]()
# Without these, a Python process in a session has none of Cellblock's patches.
STOCK_PYTHON = "env -u CELLBLOCK_RUNTIME -u MPLBACKEND -u MATPLOTLIBRC python"


def run_on_stock_kernel(session, analysis):
    """Runs in a session, to have the same libraries, but in a kernel that jupyter_client starts."""
    session.upload("analyses.py", LOADER.read_bytes())
    session.upload("cells.json", json.dumps(analysis.cells).encode())
    result = session.run(f"!{STOCK_PYTHON} analyses.py < cells.json > outcomes.json")
    assert session.value("_exit_code") == "0", result["stderr"]
    return json.loads(session.download("outcomes.json"))


def summarize_result(result):
    charts = len(get_displays(result, "image/png"))
    return {"stdout": result["stdout"], "values": get_displays(result), "charts": charts}


@pytest.mark.parametrize("analysis", ANALYSES, ids=lambda analysis: analysis.name)
def test_the_values_are_those_of_stock_jupyter(server, session, analysis):
    with server.session() as stock:
        for name, path in analysis.files().items():
            for each in (session, stock):
                each.upload(name, path.read_bytes())
        expected = run_on_stock_kernel(stock, analysis)
    assert [summarize_result(session.run(cell)) for cell in analysis.cells] == expected
    assert any(each["charts"] for each in expected) and any(each["stdout"] for each in expected)
