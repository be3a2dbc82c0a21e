"""Runs the Python blocks of the README, the tutorial and the SDK's page against a real server."""

import http.server
import json
import re
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest
from harness import ROOT

MODEL_CODE = "penguins.groupby('species').body_mass_g.mean().idxmax()"
# Invalid JSON, an unknown tool, and then a valid call.
TOOL_CALLS = [
    ("run_code", "{broken"),
    ("missing_tool", "{}"),
    ("run_code", json.dumps({"code": MODEL_CODE})),
]


class ScriptedModel(http.server.BaseHTTPRequestHandler):
    """Makes one of `TOOL_CALLS` per turn, then replies with the last line of the last result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = len(self.server.requests)
        self.server.requests.append(request)
        if turn < len(TOOL_CALLS):
            name, arguments = TOOL_CALLS[turn]
            call = {"id": str(turn), "function": {"name": name, "arguments": arguments}}
            message = {"role": "assistant", "tool_calls": [call]}
        else:
            last_line = request["messages"][-1]["content"].splitlines()[-1]
            message = {"role": "assistant", "content": last_line}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


@pytest.fixture
def model():
    with http.server.HTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        model.requests = []
        threading.Thread(target=model.serve_forever, args=(0.01,), daemon=True).start()
        yield model
        model.shutdown()


@pytest.fixture
def run_script(server, script_env, tmp_path):
    def run_script(code, **env):
        env |= {"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": server.token, "no_proxy": "*"}
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=script_env | env, text=True)

    return run_script


def read_blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / path).read_text(), re.M | re.S)


def test_the_readme_example_prints_what_its_comments_say(run_script):
    [code] = read_blocks("README.md", "python")
    expected_lines = re.findall(r"  # (.*)", code)
    assert expected_lines and run_script(code).splitlines() == expected_lines


def test_the_tutorial_prints_its_documented_output(run_script, model, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    output = run_script(
        "".join(read_blocks("docs/tutorial.md", "python")),
        MODEL_URL=f"http://127.0.0.1:{model.server_port}",
        MODEL="scripted",
        MODEL_KEY="key",
    )
    assert output == "".join(read_blocks("docs/tutorial.md", "text")) + "'Gentoo'\n"
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    request = model.requests[-1]
    assert "run_code" in [tool["function"]["name"] for tool in request["tools"]]
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    assert [text.startswith("invalid tool call") for text in results] == [True, True, False]


def test_the_first_sdk_example_writes_a_chart_and_a_workbook(run_script, tmp_path):
    shutil.copy(ROOT / "examples/penguins.csv", tmp_path)
    run_script(read_blocks("docs/sdk.md", "python")[0])
    assert [path.suffix for path in (tmp_path / "charts").iterdir()] == [".png"]
    assert zipfile.is_zipfile(tmp_path / "penguins.xlsx")
