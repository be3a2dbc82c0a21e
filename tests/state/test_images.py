"""An image resumes after its host has changed, or the pickle is used and the result says so."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from harness import BINARY, Server, Session, get_displays, get_notices, requires_tool

CONFIG = "pool = 0\ndrain_s = 0\nenvironment.preload = []\n"
# Only an image holds the generator. A pickle holds `x` too.
SETUP_CODE = "import os; x = 1; counter = (number for number in range(100)); next(counter)"
SECRET = "Zq8vK2mXw7RtLp4NbY6cJd9H"
# The text is passed reversed and matched as character classes, so that the search makes no copy.
MEMORY_SEARCH_CODE = """
import re
def is_in_memory(reversed_text):
    pattern = re.compile(b"".join(b"[%c]" % byte for byte in reversed_text.encode()[::-1]))
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for line in open("/proc/self/maps").readlines():
            span, permissions = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw"):
                memory.seek(start)
                if pattern.search(memory.read(end - start)):
                    return True
    return False
"""


def get_image_path(session, extension="image"):
    return session.server.data_dir / "sessions" / session.id / f"images/main.{extension}"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def check_exact_resume(session):
    """Asserts that the session has the state of `SETUP_CODE`, and returns the notices."""
    result = session.execute("x, next(counter)")
    assert (result["variables"], get_displays(result)) == ("kept", ["(1, 1)"]), result
    return get_notices(result)


def check_fallback(session):
    """Asserts that the state of `SETUP_CODE` comes from the pickle, and returns the notice."""
    result = session.execute("x")
    assert (result["variables"], get_displays(result)) == ("restored", ["1"]), result
    assert "counter" in get_notices(result)["not_restored"]
    return get_notices(result)["restored"]


def invert_bytes(content, offset):
    return (
        content[:offset]
        + bytes(~byte & 255 for byte in content[offset:][:64])
        + content[offset + 64 :]
    )


# Each value is a file's glob pattern, and a function from its content to the damaged content.
CORRUPTIONS = {
    "empty manifest": ("manifest", lambda content: b""),
    "truncated manifest": ("manifest", lambda content: content[: len(content) // 2]),
    "corrupt manifest": ("manifest", lambda content: invert_bytes(content, len(content) // 2)),
    "truncated layer": ("*.pages", lambda content: content[: len(content) // 2]),
    "corrupt layer index": ("*.pages", lambda content: invert_bytes(content, len(content) - 200)),
    "corrupt page": ("*.pages", lambda content: content.replace(b"0123", b"4567")),
    "truncated base layer": ("*.base", lambda content: content[:4096]),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corrupt_image_is_kept_and_the_pickle_is_used(session, name):
    pattern, corrupt = CORRUPTIONS[name]
    # LZ4 stores random bytes verbatim, so a change to them still decompresses.
    session.run(SETUP_CODE + "; data = os.urandom(1 << 18) + b'0123' + os.urandom(1 << 18)")
    session.json("POST", "/hibernate")
    path = max(get_image_path(session).glob(pattern), key=lambda path: path.stat().st_size)
    content = corrupt(path.read_bytes())
    # Other sessions' images may have hard links to the file.
    path.unlink()
    path.write_bytes(content)
    damaged_files = read_files(get_image_path(session))

    assert "corrupt" in check_fallback(session)
    session.run(SETUP_CODE)
    session.json("POST", "/hibernate")
    check_exact_resume(session)
    assert read_files(get_image_path(session, "aside")) == damaged_files


def test_a_session_keeps_its_environment_until_its_kernel_is_restarted():
    has_package = "__import__('importlib.util').util.find_spec('iniconfig') is not None"
    with Server(config=CONFIG) as server:
        session = server.session()
        session.run(SETUP_CODE)
        server.stop()
        config_path = server.directory / "config.toml"
        config_path.write_text(CONFIG + "environment.packages = ['iniconfig']")
        server.start()

        assert server.session().value(has_package) == "True"
        assert list(check_exact_resume(session)) == ["woken"]
        assert session.value(has_package) == "False"
        session.run("import numpy.linalg; assert numpy.linalg.det(numpy.eye(2)) == 1")
        session.json("POST", "/hibernate")
        assert session.value("next(counter)") == "2"
        session.json("POST", "/restart")
        assert session.value(has_package) == "True"


@pytest.fixture
def public_directory():
    """A host directory that the jail's user can read, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="cellblock-host-", dir="/var/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def compile_library(path, version):
    """Replaces the library at `path` by `rename(2)`, as a package manager does."""
    source = f"""
        static const int table[{version} * 8192] = {{[8191] = {version}}};
        int get_version(int index) {{ return table[index]; }}
    """
    new_path = path.with_suffix(".new")
    command = [requires_tool("cc"), "-shared", "-fPIC", "-x", "c", "-o", new_path, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    new_path.chmod(0o755)
    new_path.replace(path)


def test_a_mapped_host_library_comes_from_the_image_after_an_update(public_directory):
    library_path = public_directory / "libversion.so"
    compile_library(library_path, version=1)
    load_code = f"import ctypes; library = ctypes.CDLL({str(library_path)!r})"
    with Server(config=f"{CONFIG}mounts = ['{public_directory}']") as server:
        session = server.session()
        # The function is first called after the update, so its table is not yet resident.
        session.run(f"{SETUP_CODE}; {load_code}")
        server.stop()
        compile_library(library_path, version=2)
        server.start()

        assert server.session().value(f"{load_code}; library.get_version(8191)") == "2"
        assert list(check_exact_resume(session)) == ["woken"]
        assert session.value("library.get_version(8191)") == "1"
        session.json("POST", "/hibernate")
        library_path.unlink()
        assert session.value("library.get_version(8191), next(counter)") == "(1, 2)"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can create a time namespace")
def test_the_monotonic_clock_does_not_go_back_after_a_reboot(tmp_path):
    offset_s = 1_000_000
    launcher_path = tmp_path / "cellblock"
    unshare = f"{requires_tool('unshare')} --time --monotonic {offset_s} --fork --kill-child"
    launcher_path.write_text(f'#!/bin/sh\nexec {unshare} "{BINARY}" "$@"\n')
    launcher_path.chmod(0o755)
    with Server(config=CONFIG, binary=launcher_path) as server:
        session = server.session()
        session.run(
            f"{SETUP_CODE}; import threading, time\n"
            "has_ticked = threading.Event()\n"
            "def tick():\n"
            "    while True: time.sleep(0.05); has_ticked.set()\n"
            "threading.Thread(target=tick, daemon=True).start()"
        )
        start_time = float(session.value("time.monotonic()"))
        assert start_time > time.monotonic() + offset_s / 2
        # `unshare` does not forward signals, but exits with its child's code.
        psutil.Process(server.process.pid).children()[0].terminate()
        server.process.wait()
        launcher_path.unlink()
        launcher_path.symlink_to(BINARY)
        server.start()

        assert float(server.session().value("import time; time.monotonic()")) < start_time
        assert list(check_exact_resume(session)) == ["woken"]
        assert start_time < float(session.value("time.monotonic()")) < start_time + 300
        # The thread was stopped in a sleep with an absolute deadline.
        session.run("has_ticked.clear(); assert has_ticked.wait(10)")


class TestSecrets:
    @pytest.fixture(scope="class")
    @classmethod
    def key_path(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("key") / "image-key"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, key_path):
        with Server(config=f"{CONFIG}image_key_file = '{key_path}'") as server:
            yield server

    @pytest.fixture
    def session(self, server):
        with server.session(secrets={"KEY": SECRET}) as session:
            session.run(SETUP_CODE)
            yield session

    def test_the_data_directory_has_no_readable_memory(self, server, session, key_path):
        # LZ4 stores text between random bytes verbatim. The pickle omits a generator.
        padding = "os.urandom(1 << 16)"
        code = f"held = (each for each in [{padding} + os.environb[b'KEY'] + {padding}])"
        public_text = SECRET[::-1]
        with server.session(env={"KEY": public_text}) as control:
            control.run(f"import os; {code}")
            session.run(code)
            server.stop()
            assert server.find_files_containing(SECRET) == []
            assert server.find_files_containing(key_path.read_text().strip()) == []
            assert any(
                name.endswith(".pages") for name in server.find_files_containing(public_text)
            )
            assert key_path.stat().st_mode & 0o077 == 0
            server.start()
        assert list(check_exact_resume(session)) == ["woken", "secrets_lost"]
        assert session.value("'KEY' in os.environ") == "False"

        # The server has forgotten the secret, but the process's memory still has it.
        session.run("copy = (each for each in [next(held)])")
        session.json("POST", "/snapshots")
        with Session(server, session.json("POST", "/fork", count=1)["sessions"][0]) as fork:
            assert fork.value("next(counter)") == "2"
            fork.json("POST", "/hibernate")
            session.json("POST", "/hibernate")
            assert server.find_files_containing(SECRET) == []

    def test_without_the_key_the_image_is_kept_and_the_pickle_is_used(
        self, server, session, key_path
    ):
        server.stop()
        image_files = read_files(get_image_path(session))
        key_path.unlink()
        server.start()
        assert "image_key_file" in check_fallback(session)
        assert read_files(get_image_path(session, "aside")) == image_files

    @pytest.mark.parametrize(
        "history", ["live", "hibernated", "secret replaced", "server restarted"]
    )
    def test_a_named_snapshot_does_not_pass_on_the_secret(self, server, session, history):
        search_code = f"{MEMORY_SEARCH_CODE}is_in_memory({SECRET[::-1]!r})"
        assert session.value(search_code) == "True"
        match history:
            case "hibernated":
                session.json("POST", "/hibernate")
            case "secret replaced":
                session.json("PATCH", secrets={"KEY": "the-next-value"})
            case "server restarted":
                server.stop()
                server.start()
        with server.session(snapshot=session.json("POST", "/snapshots")["id"]) as copy:
            result = copy.run("x")
            assert (result["variables"], get_displays(result)) == ("restored", ["1"])
            assert copy.value(search_code) == "False"


def test_a_resumed_process_is_confined_as_the_original_was(session):
    session.run(
        f"{SETUP_CODE}; import re, threading\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "def describe_confinement():\n"
        "    pattern = r'^(Uid|Gid|Groups|Cap\\w+|NoNewPrivs|Seccomp\\w*):\\t(.*)$'\n"
        "    paths = [f'/proc/self/task/{each}/status' for each in os.listdir('/proc/self/task')]\n"
        "    return [dict(re.findall(pattern, open(path).read(), re.M)) for path in paths]\n"
        "def list_descriptors():\n"
        "    links = [f'/proc/self/fd/{number}' for number in os.listdir('/proc/self/fd')]\n"
        "    targets = [os.readlink(link) for link in links if os.path.lexists(link)]\n"
        "    return sorted(target.partition(':[')[0] for target in targets)"
    )
    code = "import json; print(json.dumps([describe_confinement(), list_descriptors()]))"
    original = json.loads(session.run(code)["stdout"])
    session.json("POST", "/hibernate")
    check_exact_resume(session)
    threads, _ = resumed = json.loads(session.run(code)["stdout"])
    assert resumed == original and len(threads) >= 2
    for status in threads:
        assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
        assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
