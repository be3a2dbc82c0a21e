"""Limits and cleanup on a real cgroup v2 hierarchy."""

import os
import signal

import psutil
import pytest
from conftest import Scope, Unit
from harness import get_error_message, wait_until

FORK_CHILDREN = """
import subprocess
children = []
try:
    while len(children) < 48:
        children.append(subprocess.Popen(["sleep", "600"]))
except BlockingIOError:
    pass
for child in children:
    child.kill(), child.wait()
len(children)
"""
BUSY_LOOP = """
import time
start_time, used = time.monotonic(), time.process_time()
while time.monotonic() < start_time + 3:
    pass
(time.process_time() - used) / 3
"""


def list_jail_cgroups(cgroup):
    return set(cgroup.glob("cellblock-*/jail-*"))


def test_doctor_reports_no_warning(deployment):
    report = deployment.run_doctor()
    print(report)
    assert "Cellblock can run here" in report and "warn" not in report


def test_a_cell_over_its_memory_is_rolled_back_and_fits_once_the_limit_is_raised(server):
    with server.session(limits={"memory_mb": 128}) as session:
        assert session.created["enforcement"]["memory"] == "cgroup_v2"
        session.run("kept = (n for n in range(9)); next(kept)")
        result = session.execute("next(kept); data = b'x' * (256 << 20)")
        assert (result["status"], result["variables"]) == ("out_of_memory", "rolled_back")
        assert session.value("next(kept)") == "1"
        session.json("PATCH", limits={"memory_mb": 512})
        session.run("data = b'x' * (256 << 20)")
        assert 256 < session.json("GET")["usage"]["memory_mb"] < 512


def test_memory_is_lowered_over_cached_files_but_not_over_variables(server):
    with server.session(limits={"memory_mb": 512}, checkpoints=False) as session:
        session.run("data = b'x' * (160 << 20); open('file', 'wb').write(data);")
        response = session.call("PATCH", json={"limits": {"memory_mb": 128}})
        assert "in use" in get_error_message(response, 409)
        assert session.value("len(data) >> 20") == "160"
        session.run("del data; kept = 7")
        session.json("PATCH", limits={"memory_mb": 128})
        assert session.value("kept") == "7"


def test_processes_are_limited_until_the_limit_is_raised(server):
    with server.session(limits={"processes": 32}) as session:
        assert 0 < int(session.value(FORK_CHILDREN)) < 48
        session.json("PATCH", limits={"processes": 128})
        assert session.value(FORK_CHILDREN) == "48"


def test_cpu_is_limited_until_the_limit_is_raised(server):
    with server.session() as session:
        session.json("PATCH", limits={"cpus": 0.1})
        limited = float(session.value(BUSY_LOOP))
        session.json("PATCH", limits={"cpus": 2})
        raised = float(session.value(BUSY_LOOP))
        print(f"{limited:.2f} of a CPU under 0.1, and {raised:.2f} under 2")
        assert limited < 0.15 < raised


def test_a_deleted_session_leaves_no_cgroup(server):
    with server.session() as session:
        session.run("import subprocess; subprocess.Popen(['sleep', '601'])")
        (sleeper,) = (
            process for process in psutil.process_iter() if process.cmdline()[1:] == ["601"]
        )
        (jail,) = (
            jail
            for jail in list_jail_cgroups(server.cgroup)
            if str(sleeper.pid) in (jail / "cgroup.procs").read_text().split()
        )
    wait_until(lambda: not jail.exists(), 60)


def test_the_walkthrough_runs(server, tmp_path):
    if isinstance(server, Scope):
        pytest.skip("it preloads no library, and emulation imports them slowly")
    server.run_walkthrough(tmp_path)


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_shutdown_leaves_no_process_and_the_session_is_restored(server, stop_method):
    with server.session() as session:
        session.run("kept = 7; open('file', 'w').write('text');")
        session.run("import subprocess; subprocess.Popen(['sleep', '600']);")
        processes = psutil.Process(server.pid).children(recursive=True)
        cgroup_inodes = {jail: jail.stat().st_ino for jail in list_jail_cgroups(server.cgroup)}
        assert cgroup_inodes

        if stop_method == "stop":
            server.stop()
        else:
            os.kill(server.pid, signal.SIGKILL)

        def still_exists(jail):
            try:
                return jail.stat().st_ino == cgroup_inodes[jail]
            except FileNotFoundError:
                return False

        wait_until(lambda: not any(process.is_running() for process in processes), 60)
        wait_until(lambda: not any(map(still_exists, cgroup_inodes)), 60)
        if isinstance(server, Unit) and stop_method == "kill":
            server.wait_until_ready()
        else:
            server.start()
        assert session.download("file") == b"text"
        session.run("1")
        assert session.json("GET")["enforcement"]["memory"] == "cgroup_v2"
        if stop_method == "stop":
            assert session.value("kept") == "7"
