"""Idle sessions hibernate and later expire. A busy session is never reaped."""

import time
from datetime import UTC, datetime, timedelta

from harness import get_displays, get_error_message, get_notices, wait_until


def wait_for_hibernation(session):
    wait_until(lambda: session.json("GET")["status"] == "hibernated", description="hibernation")


def wait_for_expiry(session):
    wait_until(lambda: session.call("GET").status_code == 410, description="expiry")


def create_deadline(then):
    return {"at": (datetime.now(UTC) + timedelta(seconds=0.5)).isoformat(), "then": then}


def test_an_idle_session_hibernates_wakes_and_finally_expires(server, session):
    session.run("x = 1; open('a', 'w').write('kept')")
    session.json("PATCH", idle_timeout_s=0.2)
    wait_for_hibernation(session)
    result = session.run("x, open('a').read()")
    assert (get_displays(result), result["variables"]) == (["(1, 'kept')"], "kept")
    assert "woken" in get_notices(result)
    session.json("PATCH", retention_s=0.2)
    wait_for_expiry(session)
    assert "expired" in get_error_message(session.call("POST", "/execute", json={"code": "x"}), 410)
    wait_until(lambda: not (server.data_dir / "sessions" / session.id).exists())


def test_with_no_retention_an_idle_session_expires_immediately(server):
    wait_for_expiry(server.session(idle_timeout_s=0.2, retention_s=0))


def test_running_and_queued_cells_and_uploads_are_not_reaped(session):
    first = session.start("import time; numbers = (n for n in [1]); print(); time.sleep(1)")
    second = session.execute("time.sleep(0.5); next(numbers)", wait=False)["id"]
    session.json("PATCH", idle_timeout_s=0.2)

    def generate_slow_body():
        for _ in range(8):
            yield b"x"
            time.sleep(0.3)
            assert session.json("GET")["status"] != "hibernated"

    session.upload("slow", generate_slow_body())
    assert (session.result(first)["status"], get_displays(session.result(second))) == ("ok", ["1"])


def test_a_call_that_arrives_during_the_save_keeps_the_session_awake(server, session):
    session.run(
        """
import os, time
class Slow:
    def __reduce__(self):
        open('saving', 'w').close()
        while not os.path.exists('go'): time.sleep(0.01)
        return int, ()
slow = Slow(); numbers = (n for n in [1])
"""
    )
    session.json("PATCH", idle_timeout_s=0.2)
    home = server.data_dir / "sessions" / session.id / "storage/home"
    wait_until((home / "saving").exists)
    execution = session.execute("next(numbers)", wait=False)["id"]
    session.upload("go", b"")
    result = session.result(execution)
    assert (get_displays(result), result["variables"], result["notices"]) == (["1"], "kept", [])


def test_calls_that_race_the_reaper_lose_nothing(session):
    session.run("count = 0")
    session.json("PATCH", idle_timeout_s=0.05)
    for step in range(25):
        time.sleep(0.04 + step * 0.003)
        assert session.value("count += 1; count") == str(step + 1)


def test_a_deadline_interrupts_and_hibernates(session):
    execution = session.start("import time; x = 1; print(); time.sleep(600)")
    session.json("PATCH", deadline=create_deadline("hibernate"))
    assert session.result(execution)["status"] == "interrupted"
    wait_for_hibernation(session)
    assert session.json("GET")["deadline"] is None
    assert session.value("x") == "1"


def test_a_deadline_deletes_a_busy_session(session):
    session.start("import time; print(); time.sleep(600)")
    session.json("PATCH", deadline=create_deadline("delete"))
    wait_for_expiry(session)


def test_a_read_only_token_neither_extends_nor_wakes_a_session(server, session):
    execution = session.run("x = 1; open('a', 'w').close()")["id"]
    reader = server.client(session.json("POST", "/tokens", read_only=True)["token"])
    session.json("PATCH", idle_timeout_s=0.5)

    def poll_session():
        for route in ("/variables", "/files", "/files/a", f"/executions/{execution}"):
            reader.get(session.path + route)
        return reader.get(session.path)

    wait_until(lambda: poll_session().json()["status"] == "hibernated")
    assert "cannot wake" in get_error_message(reader.get(f"{session.path}/variables"), 409)
    assert reader.get(f"{session.path}/files/a").status_code == 200
    session.json("PATCH", retention_s=0.5)
    wait_until(lambda: poll_session().status_code == 410)
