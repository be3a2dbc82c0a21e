"""Files keep their names and bytes, and each result lists which ones its cell changed."""

import hashlib
import io
import socket
import zipfile

import pytest
from harness import get_error_message, get_notices

CONTENT = "编号;金额\r\n1;2,5\r\n".encode("gbk") + bytes(range(256))


def list_file_sizes(session):
    return {file["path"]: file["size"] for file in session.json("GET", "/files")["files"]}


def get_file_changes(session, code):
    return {file["path"]: file["change"] for file in session.run(code)["files"]}


@pytest.mark.parametrize(
    "name",
    [
        "销售 Q1+50% #2.csv",
        "a/b c/%41?&=.csv",
        'cafe\u0301 "it\'s"\\.txt',
        ".hidden",
        "-rf",
        "数" * 85,
    ],
    ids=lambda name: ascii(name)[:30],
)
def test_a_file_keeps_its_name_and_bytes(session, name):
    for content in (CONTENT, b""):
        session.upload(name, content)
        assert list_file_sizes(session) == {name: len(content)}
        assert session.value(f"open({name!r}, 'rb').read() == {content!r}") == "True"
        assert session.download(name) == content


def test_a_form_uploads_several_files(session):
    names = ["销售 Q1+50% #2.csv", "data/b.csv"]
    response = session.call("POST", "/files", files=[("file", (name, CONTENT)) for name in names])
    assert response.status_code == 201
    assert [session.download(name) for name in names] == [CONTENT, CONTENT]


def test_a_gigabyte_uploads_and_downloads(session):
    block, count = hashlib.shake_128().digest(2**20 - 8), 1024

    def make_chunk(number):
        return number.to_bytes(8) + block

    session.upload("big", map(make_chunk, range(count)))
    assert list_file_sizes(session) == {"big": 2**30}
    code = "f = open('big', 'rb'); f.seek(-2**20, 2); int.from_bytes(f.read(8))"
    assert session.value(code) == str(count - 1)
    with session.stream("GET", "/files/big") as response:
        matches = [
            data == make_chunk(number) for number, data in enumerate(response.iter_bytes(2**20))
        ]
    assert matches == [True] * count


def test_an_incomplete_upload_changes_nothing(server, session):
    session.upload("old.csv", b"old")
    address = server.http.base_url
    for name in ("old.csv", "new/new.csv"):
        with socket.create_connection((address.host, address.port)) as connection:
            head = (
                f"PUT {session.path}/files/{name} HTTP/1.1\r\nHost: {address.netloc.decode()}\r\n"
            )
            head += f"Authorization: Bearer {server.token}\r\nContent-Length: {2**22}\r\n\r\n"
            connection.sendall(head.encode() + b"x" * 2**21)
            connection.shutdown(socket.SHUT_WR)
            assert not connection.recv(100).startswith(b"HTTP/1.1 2")
    assert (list_file_sizes(session), session.download("old.csv")) == ({"old.csv": 3}, b"old")
    assert session.value("import os; os.listdir()") == "['old.csv']"


def test_a_result_lists_what_its_cell_changed_and_no_caches(session):
    session.upload("helpers.py", b"")
    write = "import os, helpers; os.makedirs('out', exist_ok=True); open('out/r.csv', 'w').write"
    assert get_file_changes(session, f"{write}('a')") == {"out/r.csv": "created"}
    assert get_file_changes(session, f"{write}('b')") == {"out/r.csv": "modified"}
    assert (
        get_file_changes(session, "open('out/r.csv').read(); open('t', 'w'); os.remove('t')") == {}
    )
    assert get_file_changes(session, "!mv out new") == {
        "out/r.csv": "deleted",
        "new/r.csv": "created",
    }


def test_one_change_is_found_among_many_files(session):
    result = session.run(
        "import os; os.mkdir('d')\nfor i in range(50_000): open(f'd/{i}', 'w').close()"
    )
    assert len(result["files"]) == 1000 and "49000" in get_notices(result)["files_truncated"]
    assert get_file_changes(session, "!echo a > d/77") == {"d/77": "modified"}
    pages = [session.json("GET", "/files?limit=10000")]
    while after := pages[-1]["next"]:
        pages.append(session.json("GET", f"/files?limit=10000&after={after}"))
    assert len({file["path"] for page in pages for file in page["files"]}) == 50_000


def test_a_name_that_is_not_utf8_is_reported_with_a_replacement(session):
    assert get_file_changes(session, "open(b'caf\\xe9', 'w').close()") == {"caf\ufffd": "created"}
    assert list_file_sizes(session) == {"caf\ufffd": 0}


def test_a_directory_downloads_as_an_archive(session):
    session.upload("out/深/销售.csv", CONTENT)
    session.upload("other", b"")
    with zipfile.ZipFile(io.BytesIO(session.download("out"))) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    assert files == {"深/销售.csv": CONTENT}


def test_a_download_is_an_attachment_and_serves_ranges(session):
    session.upload("report.html", b"<script>alert(1)</script>")
    response = session.call("GET", "/files/report.html", headers={"Range": "bytes=1-6"})
    assert (response.status_code, response.content) == (206, b"script")
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment")
    assert response.headers["x-content-type-options"] == "nosniff"


def test_a_missing_file_is_named(session):
    assert "missing.csv" in get_error_message(session.call("GET", "/files/missing.csv"), 404)
