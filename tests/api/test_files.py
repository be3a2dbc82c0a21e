import contextlib
import http.client
import os
import random
import select
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import get_error_message

SECRET = b"a file of the host"


@pytest.fixture
def host_file(server):
    """A file that the server could read and write, and no session may."""
    path = server.directory / "outside.txt"
    path.write_bytes(SECRET)
    yield path
    assert path.read_bytes() == SECRET


def send_raw_request(session, method, path, body=None):
    """httpx would normalize `..` out of the path before the server saw it."""
    connection = http.client.HTTPConnection(session.server.url.removeprefix("http://"), timeout=30)
    headers = {"Authorization": f"Bearer {session.token}"}
    connection.request(method, f"{session.path}/files/{path}", body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def test_upload_download_list_and_delete(session):
    content = random.Random(1).randbytes(3_000_000)
    session.upload("in/data.bin", content)
    result = session.run("open('copy.bin', 'wb').write(open('/mnt/data/in/data.bin', 'rb').read())")
    assert result["files"] == [{"path": "copy.bin", "size": len(content), "change": "created"}]
    assert session.download("copy.bin") == content
    session.run("open('in/data.bin', 'ab').write(b'!'); open('in/new', 'w').close()")
    listed = session.json("GET", "/files")["files"]
    assert {file["path"]: file["size"] for file in listed} == {
        "copy.bin": 3_000_000,
        "in/data.bin": 3_000_001,
        "in/new": 0,
    }
    assert session.call("DELETE", "/files/in").status_code == 204
    get_error_message(session.call("GET", "/files/in/new"), 404)


def test_a_form_uploads_all_of_its_files_or_none(session):
    response = session.call(
        "POST", "/files", files=[("f", ("a.txt", b"a")), ("f", ("d/销售.csv", b"b"))]
    )
    assert [file["path"] for file in response.json()["files"]] == ["a.txt", "d/销售.csv"]
    for name in ("../escape", "/tmp/escape"):
        get_error_message(
            session.call("POST", "/files", files=[("f", ("a.txt", b"new")), ("f", (name, b"x"))]),
            403,
        )
    assert session.download("a.txt") == b"a"
    assert "multipart" in get_error_message(session.call("POST", "/files", content=b"plain"), 400)


@pytest.mark.parametrize(
    ("header", "status", "content"),
    [
        ("bytes=2-4", 206, b"234"),
        ("bytes=7-", 206, b"789"),
        ("bytes=-2", 206, b"89"),
        ("bytes=8-99", 206, b"89"),
        ("bytes=-99", 206, b"0123456789"),
        ("bytes=0-1,4-5", 200, b"0123456789"),
        ("bytes=10-", 416, None),
    ],
)
def test_range_requests(session, header, status, content):
    session.upload("digits", b"0123456789")
    response = session.call("GET", "/files/digits", headers={"Range": header})
    assert response.status_code == status
    assert content in (None, response.content)


def test_a_range_of_a_file_that_has_changed_is_the_whole_file(session):
    session.upload("f", b"old text")
    etag = session.call("GET", "/files/f").headers["ETag"]
    headers = {"Range": "bytes=4-", "If-Range": etag}
    assert session.call("GET", "/files/f", headers=headers).content == b"text"
    session.upload("f", b"newer text")
    assert session.call("GET", "/files/f", headers=headers).content == b"newer text"


def test_no_encoding_of_a_path_escapes_the_workspace(session, host_file):
    assert send_raw_request(session, "PUT", "inside.txt", b"x")[0] == 201
    traversal = "../" * 5 + host_file.name
    sibling = session.server.data_dir / "sessions" / session.id / "storage/home-other"
    sibling.mkdir()
    (sibling / "f").write_bytes(SECRET)
    for path in (
        traversal,
        f"a/../../{traversal}",
        traversal.replace("/", "%2F"),
        traversal.replace(".", "%2e"),
        str(host_file),
        str(host_file).replace("/", "%2f"),
        "../home-other/f",
    ):
        for method in ("GET", "PUT", "DELETE"):
            assert (
                send_raw_request(session, method, path, b"x" if method == "PUT" else None)[0] == 403
            ), (
                method,
                path,
            )
    assert send_raw_request(session, "GET", traversal.replace("../", "%252e%252e%252f"))[0] == 404
    assert (
        send_raw_request(session, "GET", "a%00b")[0]
        == send_raw_request(session, "GET", "%ff")[0]
        == 400
    )


def test_symlinks_created_by_a_cell_cannot_escape_the_workspace(session, host_file):
    session.upload("real.txt", b"real")
    session.run(
        f"import os; os.symlink('real.txt', 'near'); os.symlink({str(host_file)!r}, 'far')\n"
        f"os.symlink({str(host_file.parent)!r}, 'directory'); os.symlink('../../../../..', 'up')"
    )
    assert session.download("near") == b"real"
    for path in ("far", f"directory/{host_file.name}", f"up/{host_file.name}"):
        get_error_message(session.call("GET", f"/files/{path}"), 403)
    for path in (f"directory/{host_file.name}", f"up/{host_file.name}", "directory/new"):
        get_error_message(session.call("PUT", f"/files/{path}", content=b"x"), 403)
        get_error_message(session.call("DELETE", f"/files/{path}"), 403)
    session.call("PUT", "/files/far", content=b"x")
    session.call("DELETE", "/files/directory")
    assert SECRET not in session.call("GET", "/archive").content


def test_a_fifo_blocks_no_request(session):
    session.run("import os; os.mkfifo('pipe')")
    assert "regular file" in get_error_message(session.call("GET", "/files/pipe"), 409)
    assert session.call("PUT", "/files/pipe", content=b"x").status_code in (201, 409)
    assert session.call("GET", "/archive").status_code == 200
    assert session.call("DELETE", "/files/pipe").status_code == 204


def test_a_directory_swapped_for_a_symlink_during_transfers(session, host_file):
    swapping = session.start(
        "import ctypes, os, time\n"
        f"os.mkdir('d'); os.symlink({str(host_file.parent)!r}, 'e'); print('swapping')\n"
        "exchange, until = ctypes.CDLL(None).renameat2, time.time() + 60\n"
        "while time.time() < until: exchange(-100, b'd', -100, b'e', 2)"
    )

    def upload_and_download(_):
        upload = session.call("PUT", f"/files/d/{host_file.name}", content=b"mine")
        download = session.call("GET", f"/files/d/{host_file.name}")
        assert SECRET not in download.content
        return upload.status_code

    before = os.listdir(host_file.parent)
    with ThreadPoolExecutor(4) as clients:
        statuses = set(clients.map(upload_and_download, range(200)))
    session.json("POST", f"/executions/{swapping}/cancel")
    assert {201, 403} <= statuses <= {201, 403, 404, 409}
    assert os.listdir(host_file.parent) == before


def test_a_form_without_a_boundary_is_not_buffered(session):
    headers = {"Content-Type": "multipart/form-data; boundary=never"}
    response = session.call("POST", "/files", content=bytes(12 << 20), headers=headers)
    assert "multipart" in get_error_message(response, 400)
    assert session.call("POST", "/files", files={"f": ("f", bytes(12 << 20))}).status_code == 201


def test_uploads_to_a_hibernated_session_share_its_quota(server):
    def begin_upload(session, name):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
        connection.putrequest("PUT", f"{session.path}/files/{name}")
        connection.putheader("Authorization", f"Bearer {session.token}")
        connection.putheader("Content-Length", 10 << 20)
        connection.endheaders()
        return contextlib.closing(connection)

    with server.session(limits={"disk_mb": 16}) as session:
        session.json("POST", "/hibernate")
        with begin_upload(session, "a") as first, begin_upload(session, "b") as second:
            [rejected], _, _ = select.select([first.sock, second.sock], [], [], 20)
            assert rejected.recv(12) == b"HTTP/1.1 507"


def test_an_archive_is_aborted_when_its_session_is_deleted(session):
    session.run("import os\nfor n in range(64): open(str(n), 'wb').write(os.urandom(2**20))")
    with session.stream("GET", "/archive") as response:
        assert session.call("DELETE").status_code == 204
        with pytest.raises(httpx.TransportError):
            response.read()
