import html
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import cellblock
import pytest

INFINITE_LOOP = "print('started', flush=True)\nwhile True: pass"


def test_a_result_has_the_fields_of_the_api(session):
    result = session.execute(
        r"print('a\u2028b'); open('out.txt', 'w').write('hi')", metadata={"n": 1}
    )
    assert (result.status, result.ok, result.variables) == ("ok", True, "kept")
    assert (result.stdout, result.stderr, result.error) == ("a\u2028b\n", "", None)
    assert [(entry.type, entry.data) for entry in result.results] == [("text/plain", "2")]
    assert result.files == [cellblock.FileChange("out.txt", 2, "created")]
    assert result["results"][0]["data"] == result.results[0]["data"] == "2"
    assert result.metadata == {"n": 1} and result.started_at.tzinfo is not None
    assert str(result) == result.text == "a\u2028b\n2\n[files] out.txt (created)"
    assert pickle.loads(pickle.dumps(result)).raw == result.raw


def test_a_failing_cell_raises_only_in_raise_for_status(session):
    code = "def halve(n):\n    return n / 0\nprint('before')\nhalve(1)"
    result = session.execute(code)
    assert (result.status, result.error.name) == ("error", "ZeroDivisionError")
    assert result.text.startswith("before\nCell In[1], line 4\n    halve(1)\n")
    assert result.text.endswith("    return n / 0\nZeroDivisionError: division by zero")
    with pytest.raises(cellblock.ExecutionError, match="division by zero") as raised:
        result.raise_for_status()
    assert pickle.loads(pickle.dumps(raised.value)).result.id == result.id
    assert session.execute(INFINITE_LOOP, timeout_s=0.3).status == "timeout"


@pytest.mark.parametrize("format", ["summary", "notebook", "text"])
def test_every_format_gives_a_model_bounded_text(session, format):
    result = session.execute("print('x' * 100_000); 6 * 7", format=format)
    assert len(result.text) <= 20_000 and result.text.endswith("x\n42")
    assert bool(result.outputs) == (format == "notebook")


def test_images_are_saved_and_notebook_html_is_sandboxed(session, tmp_path):
    result = session.execute(
        "import pandas as pd\n"
        "from IPython.display import HTML\n"
        "print('<script>a</script>')\n"
        "display(pd.DataFrame({'mass': [3]}), HTML('\"></iframe><script>b</script>'))\n"
        "pd.Series([3, 1, 2]).plot();"
    )
    [saved] = result.save_images(tmp_path / "charts")
    assert saved.suffix == ".png" and saved.read_bytes().startswith(b"\x89PNG")
    assert "mass" in result.text and result.text.endswith("[image/png]")
    page = result._repr_html_()
    assert re.findall(r"<(\w+)", page) == ["pre", "iframe", "iframe", "img"]
    assert page.count("<iframe sandbox ") == 2 and "<th>mass</th>" in html.unescape(page)


def test_output_arrives_while_the_cell_runs(session):
    printed = []

    def on_stdout(text):
        printed.append(text)
        session.write_file("go", "")

    code = "import os\nprint('waiting')\nwhile not os.path.exists('go'): pass"
    assert session.execute(code, on_stdout=on_stdout, timeout_s=60).ok
    assert "".join(printed) == "waiting\n"
    events = list(session.stream("print('a'); 7"))
    assert [event.name for event in events if not event.text] == ["started", "display", "result"]
    assert events[-1].result.text == "a\n7"


def test_a_stream_is_not_split_at_unicode_line_separators(session):
    text, chunks = "a\u2028b\x85c", []
    result = session.execute(f"print(end={text!a})", on_stdout=chunks.append)
    assert "".join(chunks) == result.stdout == text


def test_a_caller_that_stops_waiting_interrupts_its_cell(session):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.execute(INFINITE_LOOP, on_stdout=interrupt)
    assert [result.status for result in session.list_executions()] == ["interrupted"]


def test_cells_in_the_background(session):
    running, queued = session.submit(INFINITE_LOOP), session.submit("'second'")
    assert next(event for event in session.follow(running.id) if event.text).id == 2
    assert session.result(queued.id, wait=False).status == "queued"
    assert session.cancel(running.id).status == "interrupted"
    assert session.result(queued.id).code == "'second'"
    assert session.result(queued.id, format="text").text == "'second'"
    for event in session.stream(INFINITE_LOOP):
        if event.text:
            session.interrupt()
    assert event.result.status == "interrupted"


def test_a_repeated_idempotency_key_returns_the_first_execution(session):
    first = session.execute("1", idempotency_key="步骤 1")
    assert session.execute("1", idempotency_key="步骤 1").id == first.id


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(lambda n: session.execute(f"{n} * 2").text, range(120)))
    assert texts == [str(n * 2) for n in range(120)]
    assert len(session.list_executions()) == 120


def test_one_shot_cell(connection_options):
    code = "import sys; open('out', 'wb').write(open('in', 'rb').read() + sys.argv[1].encode())"
    result = cellblock.execute(
        code, files={"in": b"\xff"}, args=["é"], return_files=True, **connection_options
    )
    assert result.file_contents == {"out": b"\xff" + "é".encode()}


def test_commands(session):
    printed = []
    finished = session.run_command("echo $A; exit 3", env={"A": "b"}, on_stdout=printed.append)
    assert (finished.status, finished.exit_code, finished.stdout, printed) == (
        "error",
        3,
        "b\n",
        ["b\n"],
    )
    with pytest.raises(cellblock.ExecutionError, match="exit code 3"):
        finished.raise_for_status()
    assert session.run_command(["echo", "$A; x"]).stdout == "$A; x\n"

    cat = session.start_command(["cat"], stdin=True)
    session.write_stdin(cat.id, "数", close=True)
    assert session.get_command(cat.id, wait=True).stdout == "数"

    terminal = session.start_command("read; stty size", terminal={"rows": 5, "cols": 9})
    session.resize_terminal(terminal.id, rows=30, cols=100)
    session.write_stdin(terminal.id, "\n")
    events = list(session.follow_command(terminal.id))
    assert "30 100" in "".join(event.text for event in events) and events[-1].command.ok

    first, second = (session.start_command(["sleep", "60"]) for _ in range(2))
    session.signal_command(first.id, "SIGTERM")
    assert session.get_command(first.id, wait=True).exit_code == 143
    assert session.kill_command(second.id).status == "killed"
    assert second.id in [command.id for command in session.list_commands()]
