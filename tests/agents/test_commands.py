"""`cellblock sessions`, `doctor` and `prepare`, and the files that `serve` reads."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, Server


def run_cellblock(*arguments, expected=0, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("CELLBLOCK_")}
    process = subprocess.run(
        [BINARY, *arguments], env=env | variables, input="", capture_output=True, text=True
    )
    assert process.returncode == expected, process.stdout + process.stderr
    return process.stdout + (process.stderr if expected else "")


def test_sessions_are_listed_and_closed():
    with Server("--pool", "0", token=None) as server:
        first, second, third = (server.session(metadata={"user": name}) for name in "abc")

        def run_sessions_command(*arguments, **options):
            command = ["sessions", "--data-dir", server.data_dir, *arguments]
            return run_cellblock(*command, CELLBLOCK_URL=server.url, **options)

        header, *rows = (line.split() for line in run_sessions_command().splitlines())
        assert header[:3] == ["ID", "STATUS", "MEMORY"] and len(rows) == 3
        assert (rows[0][0], rows[0][1], rows[0][-1]) == (first.id, "idle", '{"user":"a"}')
        closed = run_sessions_command("close", "unknown", first.id, expected=1)
        assert f"closed {first.id}" in closed and "cannot close unknown" in closed
        listed = json.loads(run_sessions_command("list", "--json"))["sessions"]
        assert [session["id"] for session in listed] == [second.id, third.id]
        assert "not valid" in run_sessions_command(expected=1, CELLBLOCK_TOKEN="wrong")
        assert run_sessions_command("close", "--all") == f"closed {second.id}\nclosed {third.id}\n"


@pytest.mark.parametrize("name", ["token", "signing-key"])
@pytest.mark.parametrize("text", ["\n", "\ufeffsecret\n", "one\ntwo\n"])
def test_an_invalid_secret_file_prevents_startup(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    flags = ["--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--stop-with-stdin"]
    assert f"{name} must hold one line" in run_cellblock("serve", *flags, expected=1)


def test_doctor_passes_and_leaves_no_files(tmp_path):
    output = run_cellblock("doctor", "--data-dir", tmp_path)
    for name in ("environment", "jail", "network", "seccomp", "memory limit"):
        assert f"ok    {name}  " in output
    assert output.endswith("Cellblock can run here.\n")
    assert not any(tmp_path.iterdir())


def test_doctor_fails_when_a_required_check_fails(tmp_path):
    flags = ["--data-dir", tmp_path, "--python", "/no/such/python"]
    assert "FAIL  environment" in run_cellblock("doctor", *flags, expected=1)
    report = json.loads(run_cellblock("doctor", "--json", *flags, expected=1))
    assert not report["ok"] and "/no/such/python" in report["findings"][-1]["detail"]


def test_prepare_prints_the_environment_and_touches_no_data(tmp_path):
    output = run_cellblock("prepare", "--data-dir", tmp_path / "data")
    assert (Path(output.strip()) / "pyvenv.cfg").exists()
    assert not (tmp_path / "data").exists()
