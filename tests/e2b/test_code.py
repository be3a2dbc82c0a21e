"""`run_code` and contexts, through E2B's own SDK and a framework built on it."""

import base64
import json

import e2b
import httpx
import pytest
from smolagents import ChatMessage, CodeAgent, Model


def test_results_logs_and_callbacks(sandbox):
    received = []
    code = "import sys; print('a', 1); print('b\\u2028', file=sys.stderr); display('x'); 'y'"
    execution = sandbox.run_code(code, on_stdout=received.append, on_result=received.append)
    assert "".join(execution.logs.stdout) == "a 1\n"
    assert "".join(execution.logs.stderr) == "b\u2028\n"
    assert [(item.text, item.is_main_result) for item in execution.results] == [
        ("x", False),
        ("y", True),
    ]
    assert (execution.execution_count, execution.error) == (1, None)
    assert received[0].timestamp > 10**18
    assert received[-2:] == execution.results


def test_errors(sandbox):
    received = []
    error = sandbox.run_code("x = 1\n1 / 0", on_error=received.append).error
    assert (error.name, error.value, received) == ("ZeroDivisionError", "division by zero", [error])
    assert "1 / 0" in error.traceback
    assert sandbox.run_code("def").error.name == "SyntaxError"
    long = sandbox.run_code("raise ValueError('v' * 100_000)")
    assert (long.error.value, long.results) == ("v" * 100_000, [])
    assert "SIGABRT" in sandbox.run_code("import os; os.abort()").error.value
    assert sandbox.run_code("x").text == "1"


def test_a_timeout_interrupts_the_cell(sandbox):
    sandbox.run_code("import time; x = 1")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("time.sleep(500)", timeout=1)
    assert sandbox.run_code("x", timeout=30).text == "1"


def test_a_cell_whose_token_expires_does_not_end_as_a_success(server, sandbox):
    issued = server.http.post(f"/v1/sessions/{sandbox.sandbox_id}/tokens", json={"expires_in_s": 2})
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": issued.json()["token"]}
    with pytest.raises(httpx.RemoteProtocolError):
        server.http.post("/execute", headers=headers, json={"code": "import time; time.sleep(500)"})


def test_environment_variables_apply_to_one_execution(sandbox):
    code = "import os; os.environ.get('A', 'unset')"
    assert sandbox.run_code(code, envs={"A": "1"}).text == "1"
    assert sandbox.run_code(code).text == "unset"


def test_every_format(sandbox):
    code = """
from IPython import display as d
display(d.HTML('<b>'), d.Markdown('*'), d.Latex('$x$'), d.Javascript('1'), d.JSON({'a': 1}))
display(d.SVG('<svg/>'))
display({'application/pdf': 'JVBERg==', 'image/jpeg': '/9j/', 'text/x-own': 'mine'}, raw=True)
"""
    *displays, raw = sandbox.run_code(code).results
    assert (
        " ".join(item.formats()[1] for item in displays)
        == "html markdown latex javascript json svg"
    )
    assert (raw.pdf, raw.jpeg, raw.extra) == ("JVBERg==", "/9j/", {"text/x-own": "mine"})


def test_json_and_data_appear_only_in_the_e2b_api(server, sandbox):
    def get_result(code):
        return sandbox.run_code(f"import numpy as np, pandas as pd\n{code}").results[0]

    assert get_result("{'a': [np.int64(1), float('nan')], 2: np.ones(1)}").json == {
        "a": [1, None],
        "2": [1.0],
    }
    assert get_result("x = []; x.append(x); x").formats() == ["text"]
    frame = get_result(
        "pd.DataFrame({'n': [1, None], 'day': pd.to_datetime(['2024-01-02', None])})"
    )
    assert frame.data == {"n": [1, None], "day": ["2024-01-02T00:00:00", None]}
    assert "<table" in frame.html
    native = server.http.post(f"/v1/sessions/{sandbox.sandbox_id}/execute", json={"code": "[1]"})
    assert [entry["type"] for entry in native.json()["results"]] == ["text/plain"]


def test_charts(sandbox):
    def draw_chart(code):
        execution = sandbox.run_code(f"import matplotlib.pyplot as plt\n{code}")
        (image,) = [item for item in execution.results if item.png]
        assert base64.b64decode(image.png).startswith(b"\x89PNG")
        json.loads(execution.to_json())
        return image.chart

    bars = draw_chart(
        "plt.bar(['a', 'b'], [3, 5]); plt.title('T'); plt.ylabel('Size (m)'); plt.show()"
    )
    assert (bars.type, bars.title, bars.y_unit) == ("bar", "T", "m")
    assert [(bar.label, bar.value) for bar in bars.elements] == [("a", 3), ("b", 5)]
    days = "import numpy as np; plt.plot(np.arange('2024-01', '2024-04', dtype='M8[M]'), [1, 2, 3])"
    assert draw_chart(days + "; plt.savefig('a.png')").x_scale == "datetime"
    both = draw_chart("f, (a, b) = plt.subplots(2); a.pie([1, 2]); b.scatter([1], [2]); f")
    assert [chart.type for chart in both.elements] == ["pie", "scatter"]
    boxes = draw_chart("plt.boxplot([[1, 2, 3], [2, 4, 6]], patch_artist=True);")
    assert [box.median for box in boxes.elements] == [2, 4]
    assert draw_chart("plt.plot([1]); plt.savefig('a.png'); plt.close()") is None
    for call in ("show()", "save('b.png')"):
        assert draw_chart(f"from PIL import Image; Image.new('RGB', (2, 2)).{call}") is None


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    sandbox.run_code("x = 1")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "/tmp"
    assert sandbox.run_code("x", language="python").text == "1"
    assert sandbox.list_code_contexts()[1:] == [context]
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_bash_keeps_its_state(sandbox):
    def run_bash(code, **options):
        execution = sandbox.run_code(code, **(options or {"language": "bash"}))
        return "".join(execution.logs.stdout + execution.logs.stderr)

    run_bash("cd /tmp; a='1 2'; export b=3; f() { echo $a $b $PWD $ONCE; }")
    assert run_bash("f", language="bash", envs={"ONCE": "x"}) == "1 2 3 /tmp x\n"
    assert sandbox.run_code("exit 3", language="bash").error.value == "3"
    assert run_bash("f") == "1 2 3 /tmp\n"
    context = sandbox.create_code_context(language="bash")
    assert run_bash("echo $a $PWD; a=own", context=context) == "/home/user\n"
    assert context in sandbox.list_code_contexts()
    sandbox.restart_code_context(context)
    assert run_bash("echo $a", context=context) == "\n"
    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts()


class ScriptedModel(Model):
    def __init__(self, *cells):
        super().__init__()
        self.cells, self.prompts = iter(cells), []

    def generate(self, messages, **options):
        self.prompts.append(str(messages[-1].content))
        return ChatMessage(role="assistant", content=f"<code>\n{next(self.cells)}\n</code>")


def test_smolagents_runs_an_agent():
    model = ScriptedModel(
        "total = sum(numbers); print('total', total)",
        "undefined_name",
        "import numpy, PIL.Image\n"
        "noise = numpy.random.randint(0, 256, (total, total, 3), dtype='uint8')\n"
        "final_answer(PIL.Image.fromarray(noise))",
    )
    with CodeAgent([], model, executor_type="e2b", verbosity_level=0) as agent:
        output = agent.run("Draw noise.", additional_args={"numbers": [100, 28]})
    assert output.to_raw().size == (128, 128)
    assert "128" in model.prompts[1]
    assert "NameError" in model.prompts[2]
