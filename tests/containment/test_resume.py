"""A kernel resumes exactly under every isolation backend, and on a non-root server."""

import pytest
from harness import Session, get_notices

SETUP_CODE = """
import asyncio, os, socket, tempfile, threading, time
from concurrent.futures import ThreadPoolExecutor
values = [1, 2]
generator = (number for number in range(10)); next(generator)
executor = ThreadPoolExecutor(2); executor.submit(int).result()
file = open("data", "w+"); file.write("abcdef"); file.seek(2)
open(tempfile.gettempdir() + "/note", "w").write("in tmp")
sender, receiver = socket.socketpair(); sender.send(b"unread")
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
"""
CHECK_CODE = """
assert values == [1, 2] and next(generator) == 1
assert executor.submit(int, "4").result(timeout=10) == 4
assert file.read() == "cdef"
assert open(tempfile.gettempdir() + "/note").read() == "in tmp"
assert receiver.recv(99, socket.MSG_DONTWAIT) == b"unread"
assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, 5), loop).result(timeout=10) == 5
"""


@pytest.fixture(scope="module", params=["root", "user", "gvisor", "none"])
def server_mode(request):
    return request.param


@pytest.fixture(scope="module")
def server(build_server, server_mode):
    """The tests restart it, so it is not the one that the other modules share."""
    with build_server(server_mode, "pool = 0\ndrain_s = 0\nenvironment.preload = []") as server:
        yield server


@pytest.fixture
def session(server, server_mode):
    with server.session() as session:
        session.run(SETUP_CODE)
        # Without isolation, /dev/shm is the host's.
        if server_mode != "none":
            session.run("open('/dev/shm/note', 'w').write('in shm')")
        session.run("pid, start_time = os.getpid(), time.monotonic()")
        yield session


def check_exact_state(session, server_mode, *earlier_reports):
    """`earlier_reports` are responses that may already have named a difference."""
    result = session.run("pass")
    notices = get_notices(result)
    assert result["variables"] == "kept", notices
    session.run(CHECK_CODE)
    if server_mode != "none":
        assert session.value("open('/dev/shm/note').read()") == "'in shm'"
    # Only namespaces let the jail select the kernel's PID and offset its monotonic clock.
    if server_mode in ("root", "user"):
        assert notices.keys() <= {"woken"}
        session.run("assert os.getpid() == pid and time.monotonic() >= start_time")
    else:
        reported = str([notices, *earlier_reports])
        assert session.value("os.getpid() == pid") == "True" or "os.getpid()" in reported
        assert session.value("time.monotonic() >= start_time") == "True" or "monotonic" in reported


def test_a_crash_rolls_back_exactly(session, server_mode):
    result = session.execute("values.clear(); file.read(); import ctypes; ctypes.string_at(0)")
    assert (result["status"], result["variables"]) == ("crashed", "rolled_back")
    check_exact_state(session, server_mode, result["notices"])


def test_a_hibernated_session_resumes_exactly(session, server_mode):
    session.json("POST", "/hibernate")
    check_exact_state(session, server_mode)


def test_a_session_resumes_exactly_after_a_server_restart(server, session, server_mode):
    server.stop()
    server.start()
    check_exact_state(session, server_mode)


def test_a_fork_is_exact_unless_there_is_no_isolation(server, session, server_mode):
    response = session.json("POST", "/fork", count=1)
    with Session(server, response["sessions"][0]) as fork:
        if server_mode == "none":
            # The image holds the paths of its session's directories, which the fork does not share.
            result = fork.run("assert values == [1, 2]")
            assert result["variables"] == "restored" and "restored" in get_notices(result)
            assert "generator" in [loss["name"] for loss in response["skipped"]]
        else:
            assert server_mode == "gvisor" or response["skipped"] == []
            check_exact_state(fork, server_mode, response["skipped"])
    check_exact_state(session, server_mode)


@pytest.mark.parametrize("server_mode", ["gvisor"], indirect=True)
def test_epoll_under_gvisor_rolls_back_but_hibernates_as_a_pickle(server):
    with server.session() as session:
        session.run("import os, select; x = 1; reader, writer = os.pipe()")
        session.run("epoll = select.epoll(); epoll.register(reader); os.write(writer, b'x')")
        assert session.execute("import ctypes; ctypes.string_at(0)")["variables"] == "rolled_back"
        session.run("assert epoll.poll(0) == [(reader, select.EPOLLIN)]")
        session.json("POST", "/hibernate")
        result = session.run("assert x == 1")
        assert result["variables"] == "restored"
        assert "epoll" in get_notices(result)["not_restored"]
