"""What a checkpoint could share with its kernel: files, locks, pipes, sockets and databases."""

import re

import pytest
from harness import get_notices

COUNT_ROWS = "sqlite3.connect('d.db').execute('select count(*) from t').fetchone()[0]"


def test_a_checkpoint_keeps_no_descriptor_open(session):
    session.run(
        """
import fcntl, os, socket, subprocess
locked = open('lock', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)
listener = socket.create_server(('127.0.0.1', 0)); address = listener.getsockname()
near, far = socket.socketpair()
cat = subprocess.Popen(['cat'], stdin=subprocess.PIPE)
"""
    )
    session.run(
        """
locked.close(); fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)
listener.close(); socket.create_server(address).close()
near.close(); assert far.recv(1) == b''
cat.stdin.close(); assert cat.wait() == 0
""",
        timeout_s=20,
    )


def test_a_lock_is_held_again_after_a_rollback(session, crash):
    session.run("import fcntl; held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)")
    crash(session)
    result = session.execute("fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)")
    assert result["error"]["name"] == "BlockingIOError"


def test_buffered_bytes_are_written_once(session, crash):
    session.run("log = open('log.txt', 'w'); log.write('one ')")
    result = crash(session, "log.write('two '); log.flush()")
    assert "log (" in get_notices(result)["restored_differently"]
    assert "not_restored" not in get_notices(result)
    session.run("log.write('three'); log.close()")
    assert session.download("log.txt") == b"one two three"


def test_a_reader_does_not_resume_in_different_content(session, crash):
    session.run("open('a', 'w').write('old text'); reader = open('a', 'rb', 0); reader.read(2)")
    result = crash(session, "open('a', 'w').write('quite another text')")
    assert "reader (" in get_notices(result)["not_restored"]
    assert session.execute("reader.read()")["error"]["name"] == "ValueError"


def test_a_tar_writer_that_a_failed_cell_used_is_closed_and_named(session):
    session.run(
        """
import io, tarfile
def add_member(name, content):
    info = tarfile.TarInfo(name); info.size = len(content); tar.addfile(info, io.BytesIO(content))
tar = tarfile.open('a.tar', 'w'); add_member('first', b'1' * 300_000)
"""
    )
    result = session.execute("add_member('second', b'x' * 300_000); 1/0", keep="on_success")
    assert "tar (" in get_notices(result)["not_restored"]
    assert session.execute("add_member('second', b'2' * 300_000)")["error"]["name"] == "ValueError"
    session.run("reader = tarfile.open('a.tar'); first = reader.extractfile(reader.next())")
    assert session.value("first.read() == b'1' * 300_000") == "True"


def test_a_file_that_was_replaced_during_a_hibernation_is_closed_and_named(session):
    session.upload("a", b"old text")
    session.run("reader = open('a', 'rb', 0); reader.read(2)")
    session.json("POST", "/hibernate")
    session.upload("a", b"quite another text")
    result = session.execute("reader.read()")
    assert result["error"]["name"] == "ValueError"
    assert "reader (" in get_notices(result)["not_restored"]


@pytest.mark.parametrize(
    "setup",
    ["db.execute('pragma journal_mode=wal'); insert_row(); db.commit()", "insert_row()"],
    ids=["wal", "open transaction"],
)
def test_no_committed_row_is_lost(session, crash, setup):
    session.run(
        "import sqlite3; db = sqlite3.connect('d.db'); db.execute('create table t(a)')\n"
        f"def insert_row(): db.execute('insert into t values (1)')\n{setup}"
    )
    result = crash(session, "insert_row(); db.commit()")
    assert "db (" in get_notices(result)["not_restored"]
    assert session.execute("insert_row(); db.commit()")["error"]["name"] == "ProgrammingError"
    assert session.value(COUNT_ROWS) == "2"
    session.run("db = sqlite3.connect('d.db'); insert_row(); db.commit()")
    assert session.value(COUNT_ROWS) == "3"


def test_a_connection_between_transactions_continues(session, crash):
    session.run("import sqlite3; db = sqlite3.connect('d.db'); db.execute('create table t(a)')")
    insert = "db.execute('insert into t values (1)'); db.commit()"
    assert list(get_notices(crash(session, insert))) == ["rolled_back"]
    session.run(insert)
    assert session.value(COUNT_ROWS) == "2"


@pytest.mark.parametrize("disturbance", ["crash", "hibernation"])
def test_only_children_and_network_connections_are_lost(session, crash, disturbance):
    session.run(
        """
import socket, subprocess, threading, time
worker = threading.Thread(target=time.sleep, args=(600,)); worker.start()
near, far = socket.socketpair()
listener = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(listener.getsockname()); accepted = listener.accept()[0]
child = subprocess.Popen(['sleep', '600'])
"""
    )
    if disturbance == "crash":
        result = crash(session)
    else:
        session.json("POST", "/hibernate")
        result = session.run("pass")
    names = re.findall(r"(\w+) \(", get_notices(result)["not_restored"])
    assert sorted(names) == ["accepted", "child", "client"]
    assert session.value("worker.is_alive(), child.wait()") == "(True, -9)"
    assert session.value("far.send(b'a'), near.recv(1)", timeout_s=20) == "(1, b'a')"
    assert session.value("client.recv(1)", timeout_s=20) == "b''"
    assert session.execute("client.send(b'a')")["error"]["name"] == "BrokenPipeError"
    session.run("socket.create_connection(listener.getsockname()); listener.accept()", timeout_s=20)
