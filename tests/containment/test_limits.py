"""Each limit is enforced and named in the result. Every workload is bounded without the limit."""

import time

import pytest
from harness import get_error_message, get_notices, wait_until

# The child processes run until the cell creates /tmp/over{depth}, after a fork has failed.
FORK_BOMB = """
import os, time
def wait_for_file(path):
    deadline = time.time() + 30
    while not os.path.exists(path) and time.time() < deadline:
        time.sleep(0.2)
if os.fork() == 0:
    for _ in range({depth}):
        try:
            os.fork()
        except OSError:
            open("/tmp/refused{depth}", "w").close()
    wait_for_file("/tmp/over{depth}")
    os._exit(0)
if 2**{depth} > 32:
    wait_for_file("/tmp/refused{depth}")
time.sleep(1)
open("/tmp/over{depth}", "w").close()
time.sleep(1)
"""
ALLOCATE_MEMORY = "blocks = [bytearray(b'x') * 2**24 for _ in range({mebibytes} // 16)]"
FILL_DISK = """
for number in range({mebibytes} // 4):
    with open(f'{directory}/{{number}}.bin', 'wb') as file:
        file.write(b'x' * 2**22)
"""
# Also has a minimum line count, because it may get little CPU time beside other workloads.
OUTPUT_FLOOD = """
import time
deadline, lines = time.time() + 3, 0
while time.time() < deadline or lines < 2000:
    print('y' * 999)
    lines += 1
"""


def mentions_limit(result, limit):
    return limit in f"{result['error']} {result['notices']}"


def test_memory_limit(server):
    with server.session(limits={"memory_mb": 256}) as session:
        session.run(ALLOCATE_MEMORY.format(mebibytes=96) + "; del blocks; x = 1")
        result = session.execute(
            ALLOCATE_MEMORY.format(mebibytes=1536) + "; __import__('time').sleep(5)"
        )
        assert (result["status"], result["variables"]) == ("out_of_memory", "rolled_back")
        assert "limits.memory_mb is 256" in result["error"]["value"]
        assert session.value("x") == "1"


def test_memory_limit_applies_to_a_child(server):
    run = "import subprocess; subprocess.run(['python', '-c', {!r}]).returncode"
    with server.session(limits={"memory_mb": 256}) as session:
        assert session.value(run.format(ALLOCATE_MEMORY.format(mebibytes=64))) == "0"
        result = session.execute(
            run.format(ALLOCATE_MEMORY.format(mebibytes=1536) + "; __import__('time').sleep(5)")
        )
        assert mentions_limit(result, "limits.memory_mb")


def test_shared_memory_counts(server):
    with server.session(limits={"memory_mb": 256}) as session:
        session.run(FILL_DISK.format(directory="/dev/shm", mebibytes=16))
        result = session.execute(
            FILL_DISK.format(directory="/dev/shm", mebibytes=1024) + "__import__('time').sleep(5)"
        )
        assert result["status"] in ("out_of_memory", "error")
        session.json("POST", "/restart")
        assert session.value("1+1") == "2"


def test_process_limit(server):
    with server.session(limits={"processes": 32}) as session:
        assert not mentions_limit(session.run(FORK_BOMB.format(depth=2)), "limits.processes")
        assert mentions_limit(session.execute(FORK_BOMB.format(depth=8)), "limits.processes is 32")
        assert session.json("GET")["usage"]["processes"] <= 40
        assert session.value("1+1") == "2"


def test_threads_count_as_processes(server):
    threads = (
        "import threading, time\n"
        "for _ in range({}): threading.Thread(target=time.sleep, args=[3]).start()"
    )
    with server.session(limits={"processes": 32}, checkpoints=False) as session:
        session.run(threads.format(8))
        result = session.execute(threads.format(300))
        assert result["status"] != "ok"
        assert mentions_limit(result, "limits.processes")


def test_cpu_limit(server):
    with server.session(limits={"cpus": 0.25}, checkpoints=False) as session:
        if session.created["enforcement"]["cpu"] == "none":
            pytest.skip("this server has no cgroup for CPU, and reports enforcement `none`")
        # Measured with the host's clocks, because gVisor's differ.
        before, started = session.json("GET")["usage"]["cpu_s"], time.monotonic()
        session.run("import time; deadline = time.time() + 3\nwhile time.time() < deadline: pass")
        used = session.json("GET")["usage"]["cpu_s"] - before
        assert 0 < used / (time.monotonic() - started) < 0.35


@pytest.mark.parametrize("directory", ["/home/user", "/tmp", "/opt/venv", "/run/cellblock"])
def test_disk_limit(server, directory):
    with server.session(limits={"disk_mb": 32}) as session:
        session.run(FILL_DISK.format(directory=directory, mebibytes=16))
        result = session.execute(FILL_DISK.format(directory=directory, mebibytes=256))
        assert result["status"] == "error"
        assert mentions_limit(result, "limits.disk_mb")
        get_error_message(session.call("PUT", "/files/more", content=b"x" * 2**20), 507)
        session.run(f"import glob, os\nfor path in glob.glob('{directory}/*.bin'): os.remove(path)")
        session.run(FILL_DISK.format(directory=directory, mebibytes=16))


def test_file_size_limit(server):
    with server.session(limits={"disk_mb": 32}) as session:
        session.run("open('f', 'wb').truncate(2**24)")
        result = session.execute("open('f', 'wb').truncate(2**40)")
        assert result["status"] == "error"
        assert "limits.disk_mb is 32" in get_notices(result)["disk_limit"]


def test_deleted_files_that_are_still_open_count(server):
    hold_unlinked_files = (
        "import tempfile, time\nfiles = [tempfile.TemporaryFile() for _ in range({})]\n"
        "for file in files: file.write(b'x' * 2**23)\n"
    )
    with server.session(limits={"disk_mb": 32}) as session:
        session.run(hold_unlinked_files.format(2))
        assert mentions_limit(
            session.execute(hold_unlinked_files.format(32) + "time.sleep(20)"), "limits.disk_mb"
        )


def test_inode_limit(server):
    with server.session(limits={"disk_mb": 32}) as session:
        session.run("for number in range(500): open(str(number), 'w').close()")
        result = session.execute(
            "for number in range(10_000): open(str(number), 'w').close()\n"
            "__import__('time').sleep(20)"
        )
        assert result["status"] == "error"
        assert mentions_limit(result, "limits.disk_mb")


def test_a_daemon_that_fills_the_disk_between_cells_is_killed(server):
    script = (
        "sleep 1; for n in $(seq 64); do head -c 4000000 /dev/zero > $n; sleep 0.1; done; "
        "touch done"
    )
    with server.session(limits={"disk_mb": 32}) as session:
        session.run(
            "import subprocess; x = 1; "
            f"subprocess.run(['setsid', '--fork', 'sh', '-c', {script!r}])"
        )
        wait_until(
            lambda: any(
                line["event"] == "kernel_replaced" and line["session"] == session.id
                for line in server.read_audit_log()
            )
        )
        result = session.run(
            "import os, time; before = os.listdir(); time.sleep(1); "
            "print(os.listdir() == before, x)"
        )
        assert result["stdout"] == "True 1\n"
        assert mentions_limit(result, "limits.disk_mb")


def test_output_limit(server):
    with server.session(limits={"output_kb": 8}) as session:
        assert not session.run("print('y' * 8000)")["truncated"]
        result = session.run(OUTPUT_FLOOD)
        assert result["truncated"]
        assert len(result["stdout"]) <= 8192


def test_timeout_applies_to_a_cell_that_ignores_sigint(server):
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep({})"
    with server.session(timeout_s=2) as session:
        session.run(code.format(0))
        result = session.execute(code.format(60))
        assert (result["status"], result["variables"]) == ("timeout", "rolled_back")


def test_a_session_reports_each_enforcement_mechanism(server):
    with server.session() as session:
        enforcement = session.created["enforcement"]
    assert enforcement.keys() == {"memory", "cpu", "processes", "disk"}
    assert "none" not in (enforcement["memory"], enforcement["processes"], enforcement["disk"])


def test_a_session_runs_while_four_others_exceed_their_limits(server):
    workloads = [
        FORK_BOMB.format(depth=8),
        ALLOCATE_MEMORY.format(mebibytes=1536) + "; __import__('time').sleep(5)",
        FILL_DISK.format(directory="/tmp", mebibytes=512),
        OUTPUT_FLOOD,
    ]
    limits = {"memory_mb": 256, "processes": 32, "disk_mb": 64}
    sessions = [server.session(limits=limits) for _ in workloads]
    with server.session() as other_session:
        other_session.run("import pandas as pd; total = 0")
        started = [
            (session, session.execute(code, wait=False)["id"])
            for session, code in zip(sessions, workloads, strict=True)
        ]
        cell_count = 0
        while cell_count < 10 or any(
            session.json("GET")["status"] == "busy" for session in sessions
        ):
            other_session.run(
                "total += int(pd.Series([1]).sum()); open('f', 'w').write('x' * 10**6)"
            )
            cell_count += 1
        assert other_session.value("total") == str(cell_count)
    bomb, memory, disk, flood = (session.result(execution) for session, execution in started)
    assert (
        mentions_limit(bomb, "limits.")
        and mentions_limit(memory, "limits.memory_mb")
        and mentions_limit(disk, "limits.disk_mb")
    )
    assert (flood["status"], flood["truncated"]) == ("ok", True), flood["error"]
    for session in sessions:
        assert session.call("DELETE").status_code == 204
