"""A failure is reported with the user's own lines, and without the kernel's frames."""

import json

import pytest


def get_traceback(session, code):
    result = session.execute(code)
    assert (result["status"], result["stderr"]) == ("error", "")
    text = "\n".join(result["error"]["traceback"])
    assert "\x1b" not in text
    return text


def test_a_traceback_shows_each_cell_and_its_failing_line(session):
    session.run("def parse(text):\n    return int(text)")
    text = get_traceback(session, "a = 1\nparse('x')\nb = 2")
    assert "Cell In[2], line 2\n      1 a = 1\n----> 2 parse('x')\n      3 b = 2\n" in text
    assert "Cell In[1], line 2, in parse(text)\n" in text
    assert text.endswith("ValueError: invalid literal for int() with base 10: 'x'")


@pytest.mark.parametrize(
    "code",
    [
        "breakpoint()",
        "input()",
        "import os; os.system(1)",
        "import matplotlib; matplotlib.use('module://missing')",
        "from PIL import ImageFont; ImageFont.truetype('missing.ttf')",
        "%time 1/0",
        "import asyncio; await asyncio.sleep(0); 1/0",
    ],
)
def test_the_kernels_frames_are_hidden(session, code):
    text = get_traceback(session, code)
    assert not any(name in text for name in ("cellblock_kernel", "IPython/", "ipykernel/"))
    assert "line 1" in text or "<timed" in text


def test_causes_notes_and_groups_are_shown(session):
    text = get_traceback(
        session,
        "try:\n"
        "    raise ExceptionGroup('both', [KeyError('one'), OSError('two')])\n"
        "except Exception as cause:\n"
        "    error = ValueError('last'); error.add_note('a note')\n"
        "    raise error from cause",
    )
    parts = ["ExceptionGroup: both", "KeyError: 'one'", "OSError: two", "direct cause", "\na note"]
    positions = [text.index(part) for part in parts]
    assert positions == sorted(positions)


def test_recursion_is_folded(session):
    text = get_traceback(session, "def a(): b()\ndef b(): a()\na()")
    assert "similar frames" in text and len(text) < 2000


def test_an_error_that_cannot_be_printed_is_still_reported(session):
    code = "class Unprintable(Exception):\n    def __str__(self): 1/0\nraise Unprintable"
    assert get_traceback(session, code).endswith("Unprintable: <exception str() failed>")


@pytest.mark.parametrize(
    ("code", "name", "detail"),
    [
        ("x = (1,\ny = 2", "SyntaxError", "x = (1,"),
        ("if True:\nx = 1", "IndentationError", "x = 1"),
        ("%missing_magic", "UsageError", "missing_magic"),
        ("%%bash\nexit 3", "CalledProcessError", "exit status 3"),
        ("class A:\n    def __repr__(self): 1/0\nA()", "ZeroDivisionError", "__repr__"),
    ],
)
def test_other_failures_are_named(session, code, name, detail):
    result = session.execute(code)
    assert (result["status"], result["error"]["name"]) == ("error", name)
    assert detail in "\n".join(result["error"]["traceback"])


@pytest.mark.parametrize(
    "code",
    [
        "class Value:\n    def _repr_html_(self): 1/0\nValue()",
        "class Value:\n    def _repr_png_(self): 1/0\ndisplay(Value())",
        "try: 1/0\nexcept Exception: get_ipython().showtraceback()",
        "get_ipython().events.register('post_execute', lambda: 1/0)",
    ],
)
def test_an_exception_that_is_only_reported_does_not_fail_the_cell(session, code):
    result = session.run(f"kept = 1\n{code}", keep="on_success")
    assert "ZeroDivisionError" in result["stderr"]
    assert session.value("kept") == "1"


@pytest.mark.parametrize("error", ["RuntimeError", "GeneratorExit"])
def test_an_exception_in_the_kernels_own_code_is_returned_at_once(session, error):
    session.run(
        "hook = get_ipython().displayhook\n"
        "def fail(*_):\n"
        "    del hook.release_results\n"
        f"    raise {error}('in do_execute')\n"
        "hook.release_results = fail"
    )
    result = session.execute("1", timeout_s=20)
    assert (result["status"], result["error"]["name"]) == ("error", error)
    assert session.value("2") == "2"


def test_the_text_format_folds_library_frames(session):
    code = "import pandas as pd\npd.DataFrame({'a': [1]}).groupby('missing')"
    text = session.execute(code, format="text")["text"]
    assert text.startswith("Cell In[1], line 2\n    pd.DataFrame(")
    assert "library frames ...]" in text and text.endswith("KeyError: 'missing'")


@pytest.mark.parametrize("separator", ["\u2028", "\x85", "\x0c"], ids=ascii)
def test_only_pythons_line_breaks_end_a_line(session, separator):
    text = f"a{separator}>>> b"
    result = session.run(f"print('{text}')  # {separator}!c\n!echo d")
    assert (result["stdout"], result["stderr"]) == (f"{text}\nd\n", "")
    assert "----> 2 1/0\n" in get_traceback(session, f"text = '{text}'\n1/0")


def test_the_error_message_describes_each_traceback_entry(session):
    session.run(
        "import json\n"
        "messenger, sent = get_ipython().kernel.session, []\n"
        "send = messenger.send\n"
        "messenger.send = lambda *args, **options: (\n"
        "    args[1] == 'error' and sent.append(options['metadata']) or send(*args, **options)\n"
        ")\n"
        "def parse(text): return json.loads(text)"
    )
    entries = session.execute("parse('')")["error"]["traceback"]
    output = session.run("print(json.dumps(sent[0]['cellblock']['traceback']))")["stdout"]
    descriptions = json.loads(output)
    assert len(descriptions) == len(entries)
    assert descriptions[3] == {
        "type": "frame",
        "location": "Cell In[1], line 7",
        "function": "parse",
        "source": "def parse(text): return json.loads(text)",
        "is_library": False,
        "is_innermost": False,
    }
    assert descriptions[-2]["is_library"] and descriptions[-2]["is_innermost"]
    assert (descriptions[0]["type"], descriptions[-1]["type"]) == ("heading", "text")
