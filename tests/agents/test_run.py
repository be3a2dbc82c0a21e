"""`cellblock run` as a subprocess."""

import gzip
import json
import signal
import subprocess

import nbformat
import pytest
from harness import BINARY

SCRIPT = """\
import argparse, atexit, gzip, multiprocessing, os, sys, threading, time
import matplotlib.pyplot as plt
import helper

def double(n):
    return 2 * n

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--name")
    print(sys.argv[0], parser.parse_args().name, __file__, helper.VALUE)
    print(open("data/销售 #1.csv").read(), os.listdir("data"), open("/data/m/b").read())
    with multiprocessing.Pool(1) as pool:
        print(pool.map(double, [1, 2]))
    plt.plot([1, 2])
    plt.show()
    os.mkdir("linked")
    open("linked/a.txt", "w").write("a")
    os.symlink("/etc/passwd", "link")
    never_closed = gzip.open("report.csv.gz", "wt")
    never_closed.write("new")
    threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
    atexit.register(print, "at exit")
    sys.exit(3)
"""


@pytest.fixture(scope="module", autouse=True)
def environment():
    """Builds the environment, so that no run prints build progress."""
    subprocess.run([BINARY, "prepare"], check=True)


@pytest.fixture
def start_run(tmp_path, tmp_path_factory):
    data_directory, processes = tmp_path_factory.mktemp("data"), []

    def start_run(*arguments, files=()):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode())
        command = [BINARY, "run", "--data-dir", data_directory, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return processes[-1]

    yield start_run
    for process in processes:
        process.kill()
    assert not any(data_directory.iterdir())


@pytest.fixture
def run_cli(start_run):
    def run_cli(*arguments, files=()):
        process = start_run(*arguments, files=files)
        stdout, stderr = process.communicate(timeout=600)
        return process.returncode, stdout, stderr

    return run_cli


def build_notebook(*cells, language="python"):
    kernel = {"name": "my-env", "display_name": "Mine", "language": language}
    return json.dumps(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), indent=1
    )


def test_a_script_runs_as_under_python_and_its_results_are_saved(run_cli, tmp_path):
    files = {"src/main.py": SCRIPT, "src/helper.py": "VALUE = 5", "data/销售 #1.csv": "rows"}
    files |= {"out/report.csv.gz": "old", "elsewhere/b": "mounted"}
    (tmp_path / "out").mkdir()
    (tmp_path / "out/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/secret").symlink_to(tmp_path / "elsewhere/b")
    flags = ["-i", "src", "-i", "data", "-o", "out", "--mount", "m=elsewhere"]
    code, stdout, stderr = run_cli("src/main.py", *flags, "--", "--name", 'a "b" \\', files=files)
    assert stdout.splitlines() == [
        'src/main.py a "b" \\ /home/user/src/main.py 5',
        "rows ['销售 #1.csv'] mounted",
        "[2, 4]",
        "thread",
        "at exit",
    ], stderr
    assert stderr.splitlines() == [
        'cellblock: skipped "data/secret", which is a symlink or a special file',
        "cellblock: saved out/chart-1.png",
        "cellblock: saved out/linked-1/a.txt",
        "cellblock: saved out/report-1.csv.gz",
    ]
    assert code == 3
    assert (tmp_path / "out/chart-1.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/report.csv.gz").read_text() == "old"
    assert gzip.decompress((tmp_path / "out/report-1.csv.gz").read_bytes()) == b"new"
    assert [path.name for path in (tmp_path / "elsewhere").iterdir()] == ["b"]


def test_a_traceback_has_only_the_scripts_frames(run_cli, tmp_path):
    source = "\ufeffprint('a')\r\n\r\nraise ValueError('no')\r\n"
    code, stdout, stderr = run_cli("a.py", files={"a.py": source})
    assert (code, stdout) == (1, "a\n")
    assert stderr.splitlines() == [
        "Traceback (most recent call last):",
        '  File "/home/user/a.py", line 3, in <module>',
        "    raise ValueError('no')",
        "ValueError: no",
    ]
    assert not (tmp_path / "cellblock-output").exists()


@pytest.mark.parametrize(
    ("source", "flags", "expected", "message"),
    [
        ("sum(range(10**12))", ["--timeout", "0.5"], 124, "timed out after 0.5 s"),
        ("kept = [b'x' * 2**25 for _ in range(16)]", ["--memory", "128"], 137, "128"),
        ("import os; os._exit(7)", [], 7, ""),
    ],
)
def test_each_outcome_has_its_exit_code(run_cli, source, flags, expected, message):
    code, _, stderr = run_cli("a.py", *flags, files={"a.py": source})
    assert code == expected and message in stderr, stderr


@pytest.mark.parametrize(
    ("flags", "preloaded"),
    [([], []), (["--memory", "64"], ["pandas"]), (["--config", "c.toml"], ["wave"])],
)
def test_a_chart_is_drawn_with_or_without_preloads(run_cli, flags, preloaded):
    source = (
        "import sys; print(sorted({'pandas', 'wave'} & sys.modules.keys()))\n"
        "import pandas; pandas.Series([1, -2]).plot(title='月度收入')"
    )
    files = {"a.py": source, "c.toml": "environment.preload = ['wave']"}
    saved = "cellblock: saved cellblock-output/chart-1.png\n"
    assert run_cli("a.py", *flags, files=files) == (0, f"{preloaded}\n", saved)


def test_a_low_open_file_limit_causes_no_warning(tmp_path):
    (tmp_path / "a.py").write_text("print(1)")
    command = ["prlimit", "--nofile=4096", BINARY, "run", "--data-dir", tmp_path, "a.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.stderr) == ("1\n", "")


def test_output_is_streamed_and_ctrl_c_saves_the_files(start_run, tmp_path):
    source = "import time\ntry:\n print('begun')\n time.sleep(100)\nfinally:\n open('f', 'w')"
    process = start_run("a.py", files={"a.py": source})
    assert process.stdout.readline() == "begun\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert (tmp_path / "cellblock-output/f").exists()


def test_output_is_not_capped_and_a_closed_pipe_ends_the_run(start_run):
    source = "import time\nprint('x' * 3_000_000)\nwhile True: print(); time.sleep(0.01)"
    process = start_run("a.py", "--timeout", "60", files={"a.py": source})
    assert len(process.stdout.readline()) == 3_000_001
    process.stdout.close()
    assert process.wait(60) == 141


def test_a_notebook_runs_in_its_directory_until_a_cell_fails(run_cli, tmp_path):
    code_cell = nbformat.v4.new_code_cell
    stale = [nbformat.v4.new_output("stream", text="stale")]
    text = build_notebook(
        nbformat.v4.new_markdown_cell("# Title"),
        code_cell(["x = open('x').read()\r\n", "!echo shell\r\n", "x"]),
        code_cell("{}['allowed']", metadata={"tags": ["raises-exception"]}),
        code_cell("print('skipped')", metadata={"tags": ["skip-execution"]}),
        code_cell("1/0"),
        code_cell("print('never')", outputs=stale),
    )
    files = {"nb/a.ipynb": "\ufeff" + text.replace("\n", "\r\n"), "nb/x": "数"}
    code, stdout, stderr = run_cli("nb/a.ipynb", "-i", "nb/x", files=files)
    assert (code, stdout) == (1, "shell\n'数'\n"), stderr
    assert "ZeroDivisionError" in stderr and "stopped at cell 5" in stderr
    saved = nbformat.read(tmp_path / "cellblock-output/nb/a.ipynb", 4)
    nbformat.validate(saved)
    assert saved.cells[0].source == "# Title"
    outputs = [[output.output_type for output in cell.outputs] for cell in saved.cells[1:]]
    assert outputs == [["stream", "execute_result"], ["error"], [], ["error"], []]


def test_non_finite_numbers_in_a_notebook_are_accepted_and_saved_as_null(run_cli, tmp_path):
    numbers = [float("nan"), float("inf"), float("-inf")]
    stored = nbformat.v4.new_output("display_data", {"application/json": numbers})
    source = 'print("NaN \\" -Infinity \\\\")\ndisplay({"application/json": [1e999]}, raw=True)'
    cell = nbformat.v4.new_code_cell(source, outputs=[stored], metadata={"range": numbers})
    text = nbformat.writes(nbformat.v4.new_notebook(cells=[cell], metadata={"state": numbers}))
    exit_code, stdout, stderr = run_cli("a.ipynb", files={"a.ipynb": text})
    assert (exit_code, stdout) == (0, 'NaN " -Infinity \\\n'), stderr
    saved_text = (tmp_path / "cellblock-output/a.ipynb").read_text()
    saved = nbformat.reads(saved_text, 4, parse_constant=pytest.fail)
    nbformat.validate(saved)
    assert saved.metadata.state == saved.cells[0].metadata.range == [None] * 3
    assert saved.cells[0].source == source


def test_the_pre_check_analyzes_the_script(run_cli):
    files = {"a.py": "print(1)\nimport subprocess", "c.toml": "[defaults]\nprecheck = true"}
    code, stdout, stderr = run_cli("a.py", "--config", "c.toml", files=files)
    assert (code, stdout) == (1, "") and "line 2" in stderr
    files["a.py"] = "\ufeffprint(1)\r\n"
    assert run_cli("a.py", "--config", "c.toml", files=files) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["none.py"], "cannot run none.py: No such file"),
        (["a.py", "-i", "none"], "cannot use none as input: No such file"),
        (["a.py", "-i", "d/../d/a.py"], "is already a.py in the jail"),
        (["a.py", "-o", "a.py/out"], "a.py is not a directory"),
        (["a.py", "--mount", "a.py"], "cannot mount a.py: it is not a directory"),
        (["a.py", "--timeout", "0"], "must be a number above 0"),
        (["cut.ipynb"], "not a notebook in nbformat 4: EOF"),
        (["r.ipynb"], 'its language is "R"'),
        (["saved.txt"], "its name must end in .ipynb"),
    ],
)
def test_invalid_arguments_are_reported_before_anything_runs(run_cli, arguments, cause):
    files = {"a.py": "print(1)", "d/a.py": "", "cut.ipynb": build_notebook()[:-9]}
    files |= {"r.ipynb": build_notebook(language="R"), "saved.txt": build_notebook()}
    code, stdout, stderr = run_cli(*arguments, files=files)
    assert code != 0 and not stdout and cause in stderr, stderr
