"""Data directories that other releases wrote."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import Server, Session, get_notices

ARCHIVES = sorted(Path(__file__).with_name("fixtures").glob("format-*.tar.gz"))
JAIL_USER = 60_999
CHECK_CODE = """
assert alias is rows == [1, 2] and grid[-1] == 4999 and frame.city.tolist() == ['東京', 'Oslo']
assert (os.environ['STAGE'], os.environ['GIVEN']) == ('two', 'yes')
assert random.random() == random.Random(5).random()
assert open('note.txt').read() == 'kept'; open('note.txt', 'a').write('!')
"""


def extract_archive(archive, data_directory):
    data_directory.mkdir(mode=0o700)
    subprocess.run(["tar", "-xzpf", archive, "-C", data_directory], check=True)
    if os.geteuid() == 0:
        for path in data_directory.glob("*/*/storage/**/*"):
            os.chown(path, JAIL_USER, JAIL_USER)


def check_restored_state(session, first_result, skipped, version):
    assert first_result["variables"] == "restored"
    # Format 1 has no images, and the later archives omit their images' layers.
    expected_cause = "has no image" if version == 1 else "image could not be resumed"
    assert expected_cause in get_notices(first_result)["restored"]
    session.run(CHECK_CODE)
    assert "numbers" in skipped
    # Under another minor version of Python, a function is reported as skipped.
    assert "double" in skipped or session.value("double(2)") == "4"
    if version >= 2:
        assert session.value("open('/tmp/note.txt').read()") == "'kept'"


def read_format_version(server):
    return int((server.data_dir / "format").read_text())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_archived_data_directory_opens(archive):
    server = Server("--pool", "0")
    extract_archive(archive, server.data_dir)
    version = read_format_version(server)
    # A record from another release may lack known fields, and may have unknown ones.
    (path,) = server.data_dir.glob("snapshots/*/snapshot.json")
    record = json.loads(path.read_text())
    del record["settings"]["precheck"], record["settings"]["limits"]["code_kb"]
    path.write_text(json.dumps({**record, "added_later": 1}))
    with server:
        assert read_format_version(server) == len(ARCHIVES), "each format must have an archive"
        (description,) = server.http.get("/v1/sessions").json()["sessions"]
        assert (description["status"], description["metadata"]) == ("hibernated", {"user": "7"})
        session = Session(server, {**description, "token": None})
        history = session.json("GET", "/executions")["executions"]
        assert [session.result(entry["id"])["stdout"] for entry in history] == ["ready\n", ""]
        result = session.run("pass")
        notices = get_notices(result)
        assert result["execution_count"] == 3
        check_restored_state(session, result, notices["not_restored"], version)
        # The manifest is parsed and validated before its first layer is found to be missing.
        assert version == 1 or "layer" in notices["restored"]

        copy = server.session(snapshot="base")
        skipped = [loss["name"] for loss in copy.created["skipped"]]
        check_restored_state(copy, copy.run("pass"), skipped, version)


def test_a_later_format_is_rejected():
    server = Server()
    server.data_dir.mkdir()
    (server.data_dir / "format").write_text("999\n")
    with pytest.raises(AssertionError, match="has format 999"), server:
        pass
