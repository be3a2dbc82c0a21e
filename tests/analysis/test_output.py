"""Prints and displays arrive whole, in order, with their own cell and within their limits."""

import json
import time

import nbformat
import pytest
from harness import get_displays, get_notices, read_events

MEBIBYTE = 2**20


def collect_events(session, code, delay_s=0):
    with session.stream("POST", "/execute", json={"code": code}) as response:
        time.sleep(delay_s)
        return [(name, data) for _, name, data in read_events(response)]


def join_stdout(events):
    return "".join(data["text"] for name, data in events if name == "stdout")


def test_a_slow_reader_gets_every_print(session):
    events = collect_events(session, "for i in range(20000): print(i, flush=True)", delay_s=1)
    expected = "".join(f"{i}\n" for i in range(20000))
    assert join_stdout(events) == events[-1][1]["stdout"] == expected
    assert (events[0][0], events[-1][0]) == ("started", "result")


def test_a_print_in_finally_stays_with_its_cell(session):
    old = session.start("import time\ntry:\n print('a'); time.sleep(500)\nfinally:\n print('old')")
    new = session.execute("print('new')", wait=False)["id"]
    session.json("POST", "/interrupt")
    assert [session.result(each)["stdout"] for each in (old, new)] == ["a\nold\n", "new\n"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print('a'); os.system('echo b'); print('c')", "a\nb\nc\n"),
        ("subprocess.run(['printf','c'], stdout=sys.stdout);", "c"),
        ("with multiprocessing.Pool(2) as p: p.map(print, 'xxxx')", "x\n" * 4),
        ("ctypes.CDLL(None).printf(b'from C\\n'); print('d')", "from C\nd\n"),
        (
            "for i in range(5000): print(f'\\r{i:4}/5000' + ' ' * 500, end='')",
            "4999/5000" + " " * 500,
        ),
        ("print('a\\r\\nb')", "a\nb\n"),
        ("print('\\x1b[3', end='', flush=True); time.sleep(0.05); print('1mred\\x1b[0m')", "red\n"),
        ("os.write(1, ('数'*50000).encode());", "数" * 50000),
        ("ctypes.PyDLL(None).write(1, b'x' * 2**19, 2**19);", "x" * 2**19),
        ("print(chr(0xD83D))", "\ufffd\n"),
        ("print(os.fsdecode(b'caf\\xe9'))", "caf\ufffd\n"),
        ("sys.stdout.buffer.write(b'\\x89');", "\ufffd"),
        ("sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8'); print('数')", "数\n"),
        ("sys.stdout.reconfigure(encoding='utf-8'); print('a\\0b')", "a\0b\n"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_stdout_has_the_expected_text(session, code, expected):
    result = session.run(f"import ctypes, io, multiprocessing, os, subprocess, sys, time\n{code}")
    assert (result["stdout"], result["stderr"], result["truncated"]) == (expected, "", False)


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.001, 0.001)",
        "os.set_blocking(1, False)",
    ],
)
def test_a_long_print_is_not_truncated(session, setup):
    code = f"import os, signal\n{setup}\nprint('x\\r' * 10**6 + 'end'); signal.alarm(0);"
    assert session.run(code)["stdout"] == "end\n"


def test_warnings_and_logs_go_to_stderr(session):
    result = session.run("import logging, warnings\nlogging.warning('one')\nwarnings.warn('two')")
    assert "WARNING:root:one" in result["stderr"] and "UserWarning: two" in result["stderr"]


def test_a_print_between_cells_comes_with_the_next(session):
    session.run(
        "import os, threading, time\n"
        "def print_later():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    print('late'); open('done', 'w').close()\n"
        "threading.Thread(target=print_later).start()"
    )
    session.upload("go", b"")
    while session.call("GET", "/files/done").status_code == 404:
        time.sleep(0.01)
    assert session.run("print('next')")["stdout"] == "late\nnext\n"


def test_a_queued_cell_runs_after_a_failure_and_its_timeout_excludes_the_wait(session):
    first = session.execute("import time; time.sleep(2.5); 1/0", wait=False)["id"]
    assert session.value("2", timeout_s=2) == "2"
    assert session.result(first)["error"]["name"] == "ZeroDivisionError"


def test_endless_prints_are_capped(session):
    result = session.execute("print('head')\nwhile True: print('x' * 9999)", timeout_s=2)
    assert (result["status"], result["truncated"]) == ("timeout", True)
    assert result["stdout"].startswith("head\n") and len(result["stdout"]) <= MEBIBYTE


def test_a_huge_print_keeps_its_ends_and_counts_the_rest(session):
    result = session.run("print('<' + 'x' * 10**8 + '>')")
    head, mark, tail, _ = result["stdout"].split("\n")
    omitted_count = 10**8 + 2 - len(head) - len(tail)
    assert (head[0], mark, tail[-1]) == ("<", f"[... {omitted_count} bytes left out ...]", ">")
    assert result["truncated"] and str(omitted_count) in get_notices(result)["stdout_truncated"]


def test_a_huge_exception_or_value_is_capped(session):
    result = session.execute("raise ValueError('<' + 'x' * 10**7 + '>')")
    value = result["error"]["value"]
    assert (value[0], value[-1], result["truncated"]) == ("<", ">", True)
    assert len(json.dumps(result)) < 100_000
    result = session.run("'x' * 10**7")
    assert result["truncated"] and len(get_displays(result)[0]) <= MEBIBYTE


def test_too_many_displays_keep_the_first_and_the_last(session):
    code = (
        "publish = get_ipython().display_pub.publish\n"
        "for i in range(20_000): publish({'text/plain': str(i)})"
    )
    result = session.run(code)
    assert get_displays(result) == [str(i) for i in [*range(500), *range(19_500, 20_000)]]
    assert "19000" in get_notices(result)["displays_truncated"]


def test_json_displays_stay_json(session):
    code = "display({'application/json': {'a': float('nan'), 'b': 2**70}}, raw=True)"
    result = session.run(code)
    assert get_displays(result, "application/json") == [{"a": None, "b": 2**70}]
    assert result["stderr"] == ""


@pytest.mark.parametrize("container", ["list", "deque"])
def test_json_nested_too_deep_is_replaced_by_a_placeholder(session, container):
    result = session.run(
        "from collections import deque\ndeep = []\n"
        f"for _ in range(200): deep = {container}([']', deep])\n"
        "display({'application/json': {'deep': deep, 'shallow': 1}}, raw=True)"
    )
    (value,) = get_displays(result, "application/json")
    assert value["shallow"] == 1
    assert "nested more than 100 levels" in json.dumps(value["deep"])


def test_a_lone_surrogate_in_a_value_or_an_error_is_replaced(session):
    result = session.execute(
        "display({'text/plain': '\\ud83d'}, raw=True); raise OSError('\\ud83d')"
    )
    assert get_displays(result) == [result["error"]["value"]] == ["\ufffd"]


def test_line_separators_survive_the_stream(session):
    assert join_stdout(collect_events(session, "print('a\\u2028b\\x85c')")) == "a\u2028b\x85c\n"


def test_the_result_has_the_last_redraw_and_the_stream_has_all(session):
    events = collect_events(
        session,
        "from IPython.display import clear_output\n"
        "for i in range(3):\n"
        "    clear_output(wait=True); print(i)\n"
        "handle = display('first', display_id=True)\n"
        "handle.update('second'); handle.update('third')",
    )
    result, names = events[-1][1], [name for name, _ in events]
    assert (result["stdout"], get_displays(result)) == ("2\n", ["'third'"])
    assert (join_stdout(events), names.count("clear"), names.count("update")) == ("0\n1\n2\n", 3, 2)


def test_a_wide_frame_names_every_column(session):
    text = session.value("import pandas as pd\npd.DataFrame({f'col_{i}_': [i] for i in range(30)})")
    assert all(f"col_{i}_" in text for i in range(30))


def test_the_notebook_and_text_formats_keep_the_order(session):
    code = "import os\nprint('a'); display('b'); os.system('echo c'); 1/0"
    outputs = session.execute(code, format="notebook")["outputs"]
    output_types = [output["output_type"] for output in outputs]
    assert output_types == ["stream", "display_data", "stream", "error"]
    cell = nbformat.v4.new_code_cell(code, outputs=nbformat.from_dict(outputs))
    nbformat.validate(nbformat.v4.new_notebook(cells=[cell]))
    text = session.execute(code, format="text")["text"]
    assert text.startswith("a\n'b'\nc\nCell In[2], line 2\n    print('a');")
    assert text.endswith("ZeroDivisionError: division by zero")


def test_an_unfinished_line_is_not_buffered_after_many_lines(session):
    assert session.run("for n in range(5000): print(n)\nprint('a', end='')")["stdout"].endswith(
        "4999\na"
    )
    assert session.execute("import os; print('b', end=''); os.abort()")["stdout"] == "b"
