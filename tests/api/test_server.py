"""The server as a process: startup, the template and shutdown."""

import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import BINARY, Server, wait_until


def list_cgroup_directories(process):
    """Returns the directories of the cgroups that contain `process` and not the test runner."""
    own = set(Path("/proc/self/cgroup").read_text().splitlines())
    lines = set(Path(f"/proc/{process.pid}/cgroup").read_text().splitlines()) - own
    parts = (line.split(":", 2) for line in lines)
    return {Path("/sys/fs/cgroup", controllers, path.lstrip("/")) for _, controllers, path in parts}


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop_signal: stop_signal.name
)
def test_stopping_the_server_leaves_no_process_mount_or_cgroup(stop_signal):
    with Server() as server:
        server.session().run("import subprocess; subprocess.Popen(['setsid', 'sleep', '120'])")
        server.session().start("print('spinning'); sum(range(10**11))")
        processes = server.list_descendants()
        cgroups = set().union(
            *(list_cgroup_directories(each) for each in processes if each.name() == "sleep")
        )
        assert all(directory.exists() for directory in cgroups)
        assert "sleep" in {each.name() for each in processes}

        server.stop(stop_signal)

        def is_alive(process):
            try:
                return process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        wait_until(
            lambda: not any(map(is_alive, processes)), description="the exit of every process"
        )
        wait_until(
            lambda: not any(directory.exists() for directory in cgroups),
            description="the removal of every cgroup",
        )
        assert str(server.directory) not in Path("/proc/mounts").read_text()


def test_a_template_that_dies_is_replaced_and_sessions_continue():
    with Server("--pool", "0") as server:
        template = min(
            (each for each in server.list_descendants() if "template" in each.cmdline()),
            key=psutil.Process.create_time,
        )
        session = server.session()
        session.run("x = 1")
        template.kill()

        assert server.session().value("1+1") == "2"
        assert session.execute("import os; os.abort()")["variables"] == "rolled_back"
        assert session.value("x") == "1"

        def is_forked_from_template():
            with server.session() as new:
                return new.value("import sys; 'pandas' in sys.modules") == "True"

        wait_until(is_forked_from_template, 120, "a fork of a new template")


def test_without_a_token_one_is_generated_with_mode_0600():
    with Server(
        token=None, config='pool = 0\n[environment]\npreload = ["decimal", "wave"]'
    ) as server:
        assert stat.S_IMODE((server.data_dir / "token").stat().st_mode) == 0o600
        assert server.token not in server.log
        assert (
            server.session().value("import sys; 'wave' in sys.modules, 'pandas' in sys.modules")
            == "(True, False)"
        )
        server.stop()
        assert server.start().http.get("/v1/sessions").status_code == 200


def get_startup_error(tmp_path, *flags, config="", prefix=()):
    (tmp_path / "config.toml").write_text(config)
    command = [
        *prefix,
        BINARY,
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--config",
        tmp_path / "config.toml",
    ]
    flags = flags or ("--data-dir", tmp_path / "data")
    completed = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=120)
    assert completed.returncode == 1
    return completed.stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("pol = 1", "unknown field `pol`"),
        ("pool = ", "line 1"),
        ("[ceilings]\nmemory_mb = 1024", "limits.memory_mb"),
        ("[datasets]\nsales = 'relative'", "relative"),
        ("[precheck]\ndenied_patterns = ['(']", "denied_patterns"),
        ("[environment]\npreload = ['no_such_module']", "no_such_module"),
    ],
)
def test_an_invalid_config_fails_startup_with_its_cause(tmp_path, config, cause):
    assert cause in get_startup_error(tmp_path, config=config)


def test_two_servers_cannot_share_a_data_directory(server, tmp_path):
    assert "another server" in get_startup_error(tmp_path, "--data-dir", server.data_dir)
