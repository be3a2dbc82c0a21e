"""File calls accept the absolute paths at which a cell sees the workspace, and no others."""

import sys
from urllib.parse import quote

import httpx
import pytest
from harness import ROOT, get_error_message

WORKSPACE_MOUNTS = ["/home/user", "/mnt/data"]


@pytest.mark.parametrize("mount", WORKSPACE_MOUNTS)
@pytest.mark.parametrize("unescaped_characters", ["/", ""])
def test_absolute_path_is_uploaded_downloaded_and_deleted(session, mount, unescaped_characters):
    path = f"{mount}/out/销售 1.txt"
    route = f"/files/{quote(path, safe=unescaped_characters)}"

    assert session.call("PUT", route, content=b"uploaded").json()["path"] == "out/销售 1.txt"
    assert session.value(f"open({path!r}).read()") == "'uploaded'"
    assert session.call("GET", route).content == b"uploaded"
    assert session.call("DELETE", route).status_code == 204
    assert session.json("GET", "/files")["files"] == []


@pytest.mark.parametrize("mount", WORKSPACE_MOUNTS)
def test_sdk_file_calls_accept_absolute_paths(server, mount, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "sdk/python/src"), *sys.path])
    import cellblock

    (tmp_path / "source").mkdir()
    (tmp_path / "source/c.txt").write_text("c")
    with cellblock.Session(url=server.url, token=server.token) as session:
        assert session.write_file(f"{mount}/in/a.txt", "a").path == "in/a.txt"
        session.write_files({f"{mount}/in/b.txt": "b"})
        session.upload_folder(tmp_path / "source", f"{mount}/in")
        session.upload(tmp_path / "source/c.txt", f"{mount}/d.txt")
        session.delete_file(f"{mount}/in/b.txt")

        assert [file.path for file in session.list_files(f"{mount}/in")] == ["in/a.txt", "in/c.txt"]
        assert len(session.list_files(mount)) == 3
        assert session.read_file(f"{mount}/in/a.txt") == b"a"
        assert session.download(f"{mount}/d.txt", tmp_path).read_text() == "c"
        link = session.create_link(f"{mount}/in/a.txt")
        assert httpx.get(link.url, trust_env=False).text == "a"


def test_one_shot_input_file_may_have_an_absolute_path(server):
    request = {"code": "print(open('in.txt').read())", "files": {"/mnt/data/in.txt": "input"}}
    assert server.http.post("/v1/execute", json=request).json()["stdout"] == "input\n"


def test_other_absolute_paths_are_forbidden(session):
    paths = ["/", "/tmp/o", "/home", "/home/user2/o", "/mnt/database", "/home/user/../user/o"]
    for path in paths:
        for method in ["GET", "PUT", "DELETE"]:
            response = session.call(method, f"/files/{quote(path, safe='')}")
            assert "outside the workspace" in get_error_message(response, 403), (method, path)


@pytest.mark.parametrize("mount", WORKSPACE_MOUNTS)
def test_workspace_root_cannot_be_deleted(session, mount):
    session.upload("kept.txt", b"kept")
    get_error_message(session.call("DELETE", f"/files/{mount}/"), 400)
    assert session.download("kept.txt") == b"kept"
