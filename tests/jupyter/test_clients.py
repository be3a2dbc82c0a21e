"""Real clients, unmodified."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from harness import requires_tool, wait_until
from jupyter_kernel_client import JupyterKernelClient
from playwright.sync_api import expect, sync_playwright

TEST_DIRECTORY = Path(__file__).parent
CELLS = [
    "revenue_total = 6 * 7\nprint('answer', revenue_total)",
    "import pandas as pd\npd.Series([3, 1, 2]).plot(figsize=(4, 1.5));",
    "import ipywidgets\nipywidgets.interact(lambda n: print('square', n * n), n=(0, 10));",
    "print('spinning')\nwhile True: pass",
    "import os; os.abort()",
    "",
]


def test_jupyter_kernel_client(server):
    with JupyterKernelClient(server_url=server.url, token=server.token) as kernel:
        route = f"/api/kernels/{kernel.id}"
        assert kernel.kernel_info["language_info"]["name"] == "python"
        result = kernel.execute("total = 6\ntotal * 7")
        assert result["outputs"][0]["data"]["text/plain"] == "42"
        assert kernel.execute("1 / 0")["outputs"][0]["ename"] == "ZeroDivisionError"
        assert "total" in [variable["name"] for variable in kernel.list_variables()]
        kernel.restart()
        assert kernel.execute("total")["status"] == "error"
    assert server.http.get(route).status_code == 404


def test_jupyterlab_services(server):
    npm, node = requires_tool("npm"), requires_tool("node")
    subprocess.run([npm, "ci", "--ignore-scripts", "--no-audit"], cwd=TEST_DIRECTORY, check=True)
    env = {**os.environ, "CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": server.token}
    process = subprocess.run(
        [node, "services.js"],
        cwd=TEST_DIRECTORY,
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "every step passed" in process.stdout, process.stdout + process.stderr


@pytest.fixture
def chromium():
    return requires_tool("chromium")


@pytest.fixture
def notebook_url(chromium, server, tmp_path):
    """The URL of a notebook in a JupyterLab that uses the server as its gateway."""
    cells = [nbformat.v4.new_code_cell(code) for code in CELLS]
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec})
    nbformat.write(notebook, tmp_path / "analysis.ipynb")
    command = [sys.executable, "-m", "jupyterlab", f"--gateway-url={server.url}"]
    command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    # The news feed and the update check would contact the internet.
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = {
        "HOME": str(tmp_path),
        "JUPYTER_TOKEN": "lab",
        "JUPYTER_GATEWAY_AUTH_TOKEN": server.token,
    }
    log = tmp_path / "lab.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=output, stderr=output)
    try:
        running = wait_until(
            lambda: re.search(
                r"http://127.0.0.1:[1-9]\d+/lab", log.read_text().replace(server.url, "")
            ),
            120,
        )
        yield f"{running[0]}/tree/analysis.ipynb?token=lab"
    finally:
        process.terminate()
        process.wait(60)
        print(log.read_text())


def test_jupyterlab_with_a_gateway_url(chromium, notebook_url, tmp_path):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_viewport_size({"width": 1200, "height": 1500})
        try:
            page.goto(notebook_url, timeout=120_000)
            use_notebook(page)
        finally:
            page.screenshot(path=tmp_path / "jupyterlab.png")


def use_notebook(page):
    cells, status = page.locator(".jp-Notebook .jp-CodeCell"), page.locator("#jp-main-statusbar")

    def run_cell(index):
        cells.nth(index).locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        return cells.nth(index).locator(".jp-Cell-outputArea")

    expect(status).to_contain_text("Python 3 (Cellblock) | Idle")
    expect(run_cell(0)).to_contain_text("answer 42")
    expect(run_cell(1).locator("img")).to_be_visible()

    widget = run_cell(2)
    expect(widget).to_contain_text("square 25")
    widget.locator(".noUi-handle").press("ArrowRight")
    expect(widget).to_contain_text("square 36")

    spinning = run_cell(3)
    expect(spinning).to_contain_text("spinning")
    expect(status).to_contain_text("Busy")
    page.locator("[data-command='notebook:interrupt-kernel']").click()
    expect(spinning).to_contain_text("KeyboardInterrupt")

    expect(run_cell(4)).to_contain_text("as they were when the previous cell ended")
    widget.locator(".noUi-handle").press("ArrowRight")
    expect(widget).to_contain_text("square 49")

    editor = cells.nth(5).locator(".cm-content")
    editor.click()
    page.keyboard.type("revenue_t")

    def try_completion():
        # JupyterLab discards a reply that takes over a second, which can happen under load.
        page.keyboard.press("Tab")
        page.wait_for_timeout(300)
        return editor.inner_text().strip() == "revenue_total"

    wait_until(try_completion, 60, "the completion")
    expect(run_cell(5)).to_contain_text("42")
    expect(status).to_contain_text("Idle")
