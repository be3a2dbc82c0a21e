"""The response of each tool, through `/v1/tools`."""

import base64
import http.server
import json
import os
import re
import struct
import subprocess
import sys
import threading

import jsonschema
import pytest
from harness import ROOT, get_error_message, wait_until


@pytest.fixture
def post(server, session):
    def post(name, **arguments):
        return server.http.post(f"/v1/tools/{name}", json={"session_id": session.id, **arguments})

    return post


@pytest.fixture
def call(post):
    def call(name, is_error=False, **arguments):
        response = post(name, **arguments)
        assert response.status_code == 200, response.text
        assert response.json()["is_error"] == is_error, response.json()["text"]
        return response.json()

    return call


def get_png_size(image):
    assert image["mime_type"] == "image/png"
    return struct.unpack(">II", base64.b64decode(image["data"])[16:24])


def test_each_dialect_has_the_same_plain_schemas(server):
    chat, responses, anthropic = (
        server.http.get(f"/v1/tools{query}").json()["tools"]
        for query in ("", "?format=openai_responses", "?format=anthropic")
    )
    schemas = [tool["function"]["parameters"] for tool in chat]
    assert schemas == [tool["parameters"] for tool in responses]
    assert schemas == [tool["input_schema"] for tool in anthropic]
    for schema in schemas:
        jsonschema.Draft202012Validator.check_schema(schema)
        for argument in schema["properties"].values():
            assert isinstance(argument["type"], str) and argument["description"]
    assert schemas[0]["required"] == ["code"]
    # The maximum description length in OpenAI's API.
    assert all(len(tool["description"]) <= 1024 for tool in anthropic)


def test_long_output_is_truncated_and_keeps_the_error(call):
    code = "import pandas as pd\nprint('a' + 'x' * 500_000)\npd.DataFrame({'a': [1]})['b']"
    text = call("run_code", is_error=True, code=code)["text"]
    assert len(text) < 21_000
    for part in ("status: error", "\nax", "left out", "library frame", "KeyError: 'b'"):
        assert part in text
    slow = call("run_code", is_error=True, code="while True: pass", timeout_s=0.2)
    assert "status: timeout" in slow["text"]


def test_state_can_be_listed_undone_rolled_back_forked_and_cleared(call, post):
    def list_variables(**arguments):
        return call("list_variables", **arguments)["text"]

    call("run_code", code="x = 1", timeout_s=None, restart=None)
    call("run_code", code="x = 2")
    call("undo")
    assert list_variables() == "x (int): 1"
    failed = call("run_code", is_error=True, code="x = 3; 1/0", rollback_on_error=True)
    assert "rolled back" in failed["text"] and list_variables() == "x (int): 1"
    copy = {"session_id": call("fork_session")["session_id"]}
    call("run_code", code="pass", restart=True)
    assert (list_variables(), list_variables(**copy)) == ("(no variables)", "x (int): 1")
    call("close_session", **copy)
    assert "without a session_id" in post("undo", **copy).json()["error"]["hint"]


def test_a_rejected_first_call_leaves_no_session(server, post):
    def count_sessions():
        return len(server.http.get("/v1/sessions?limit=1000").json()["sessions"])

    before = count_sessions()
    assert "code_kb" in get_error_message(
        post("run_code", session_id="", code="#" * 2_000_000), 413
    )
    wait_until(lambda: count_sessions() <= before)


def test_bad_calls_name_their_cause(post):
    assert "the tools are" in get_error_message(post("python"), 404)
    assert "unknown field `source`" in get_error_message(post("run_code", source="1"), 400)
    assert "timeout_s" in get_error_message(post("run_code", code="1", timeout_s=-1), 400)
    assert "base64" in get_error_message(
        post("upload_file", path="a", content="?", encoding="base64"), 400
    )
    assert "/etc/hostname" in get_error_message(post("read_file", path="/etc/hostname"), 403)
    assert "directory" in get_error_message(post("read_file", path="."), 409)


def test_a_long_text_is_read_completely_in_chunks(call, post, session):
    content = "a" + "数" * 15_000
    call("upload_file", path="/mnt/data/报告/a.txt", content=content)
    call("upload_file", path="b.bin", content="AAEC\nAw==", encoding="base64")
    assert session.download("b.bin") == bytes(range(4))
    assert call("list_files")["text"] == "b.bin (4 bytes)\n报告/a.txt (45001 bytes)"
    assert "not text" in get_error_message(post("read_file", path="b.bin"), 400)
    chunks, offset = [], 0
    while offset is not None:
        text = call("read_file", path="报告/a.txt", offset=int(offset))["text"]
        part, offset = re.fullmatch(r"(.*)(?:\n\[.*offset: (\d+)\])?", text).groups()
        chunks.append(part)
    assert len(chunks) == 3 and "".join(chunks) == content


def test_images_are_scaled_counted_and_checked(call):
    code = """
import os
from IPython.display import publish_display_data
from PIL import Image
Image.new('RGBA', (3136, 100)).save('wide.png')
display(Image.open('wide.png'))
display(Image.frombytes('RGB', (300, 300), os.urandom(270_000)))
publish_display_data({'image/png': 'iVBORw0KGgoAAAAA'})
for _ in range(7):
    display(Image.new('L', (5, 4)))
"""
    response = call("run_code", code=code)
    wide, noise, *small = response["images"]
    assert get_png_size(wide) == (1568, 50)
    assert noise["mime_type"] == "image/jpeg" and len(noise["data"]) < 110_000
    assert [get_png_size(image) for image in small] == [(5, 4)] * 5
    assert "Image 3 is not attached" in response["text"] and "2 more are not" in response["text"]
    assert "iVBOR" not in response["text"]
    assert call("read_file", path="wide.png")["images"] == [wide]
    check = f"import base64, io; Image.open(io.BytesIO(base64.b64decode({wide['data']!r})))"
    assert call("run_code", code=check + ".getpixel((0, 0))")["text"].endswith("(255, 255, 255)")


def test_a_package_installs_and_a_failure_reports_its_cause(call):
    assert "Installed iniconfig==" in call("install_packages", packages=["iniconfig"])["text"]
    call("run_code", code="import iniconfig")
    assert "iniconfig" in call("install_packages", is_error=True, packages=["iniconfig<0"])["text"]


def test_the_example_loop_with_a_scripted_model(server):
    requests = []

    class Model(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            code = "import matplotlib.pyplot as plt; plt.plot([1]); 6 * 7"
            calls = [
                {"id": str(number), "function": {"name": "run_code", "arguments": arguments}}
                for number, arguments in enumerate(["{broken", json.dumps({"code": code})])
            ]
            message = {"tool_calls": calls} if len(requests) == 1 else {"content": "It is 42."}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        env = {"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": server.token, "NO_PROXY": "*"}
        env |= {"MODEL_URL": f"http://127.0.0.1:{model.server_port}", "MODEL": "scripted"}
        command = [sys.executable, ROOT / "examples/function_calling.py", "6 times 7?"]
        output = subprocess.check_output(command, env=os.environ | env, text=True)
        model.shutdown()
    assert output == "It is 42.\n"
    rejection, tool_output, images = (message["content"] for message in requests[1]["messages"][2:])
    assert "not valid JSON" in rejection and "\n42\n" in tool_output
    assert images[0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert server.http.get(f"/v1/sessions/{tool_output.split()[1]}").status_code in (404, 410)
