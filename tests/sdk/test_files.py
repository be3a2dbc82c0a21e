import io
import os
import random
import zipfile

import cellblock
import httpx
import pytest

NAME = "销售 Q1+50% #2?.csv"


def test_upload_and_download_report_progress(session, tmp_path):
    content, sent, received = random.Random(1).randbytes(3_000_000), [], []
    (tmp_path / NAME).write_bytes(content)
    info = session.upload(
        tmp_path / NAME, on_progress=lambda *progress_args: sent.append(progress_args)
    )
    assert (info.path, info.size) == (NAME, len(content)) and session.list_files() == [info]
    (tmp_path / "back").mkdir()
    saved = session.download(
        NAME, tmp_path / "back", on_progress=lambda *progress_args: received.append(progress_args)
    )
    assert list((tmp_path / "back").iterdir()) == [saved] and saved.name == NAME
    assert saved.read_bytes() == content
    for progress in (sent, received):
        assert len(progress) > 1 and progress[-1] == (len(content), len(content))


def test_text_bytes_open_files_and_pipes(session):
    session.write_file("a/text", "数")
    session.write_file("empty", b"")
    session.write_files({f"b/{NAME}": "one", "b/two": b"\xff"})
    file = io.BytesIO(b"skip rest")
    file.seek(5)
    session.upload(file, "rest")
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    os.close(writer)
    with open(reader, "rb") as pipe:
        session.upload(pipe, "piped")
    session.delete_file("a")
    contents = {file.path: session.read_file(file.path) for file in session.list_files()}
    expected = {f"b/{NAME}": b"one", "b/two": b"\xff", "rest": b"rest", "piped": b"piped"}
    assert contents == {**expected, "empty": b""}


def test_directories(session, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/a").write_text("a")
    (tmp_path / "private").write_text("not for the session")
    (tmp_path / "data/link").symlink_to(tmp_path / "private")
    assert [file.path for file in session.upload_folder(tmp_path / "data")] == ["data/deep/a"]
    with zipfile.ZipFile(session.download_workspace(tmp_path / "all.zip")) as archive:
        assert archive.read("data/deep/a") == b"a"
    session.execute("for n in range(1100): open(f'data/{n}', 'w').close()")
    assert len(session.list_files("data")) == 1101


@pytest.mark.parametrize("root", ["/mnt/data", "/home/user"])
def test_absolute_paths_reach_the_workspace(session, tmp_path, root):
    assert session.write_file(f"{root}/o.txt", "text").path == "o.txt"
    assert session.execute(f"open('{root}/o.txt').read()").text == "'text'"
    assert session.read_file(f"{root}/o.txt") == session.read_file("o.txt") == b"text"
    saved = session.download(f"{root}/o.txt", tmp_path)
    assert (saved.name, saved.read_text()) == ("o.txt", "text")
    assert httpx.get(session.create_link(f"{root}/o.txt").url, trust_env=False).text == "text"

    session.upload(saved, f"{root}/out/a")
    session.write_files({f"{root}/out/b": "b"})
    session.upload_folder(tmp_path, f"{root}/out")
    listed = session.list_files(f"{root}/out")
    assert [file.path for file in listed] == ["out/a", "out/b", "out/o.txt"]
    session.delete_file(f"{root}/out")
    assert [file.path for file in session.list_files(root)] == ["o.txt"]


@pytest.mark.parametrize("path", ["", ".", "..", "a/../..", "/.."])
def test_no_path_reaches_another_route(session, path):
    with pytest.raises(ValueError, match="path"):
        session.delete_file(path)
    assert session.info().id == session.id


def test_a_failed_download_leaves_the_old_file(session, tmp_path):
    (tmp_path / "old").write_text("old")
    with pytest.raises(cellblock.NotFoundError):
        session.download("missing", tmp_path / "old")
    with pytest.raises(cellblock.ForbiddenError):
        session.download("/etc/passwd", tmp_path / "old")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_upload_fails_if_the_source_changes_size(session, tmp_path):
    (source := tmp_path / "log").write_bytes(bytes(2 << 20))
    for size in (3 << 20, 1 << 20):
        with pytest.raises(OSError, match="changed size"):
            session.upload(source, on_progress=lambda *_, size=size: os.truncate(source, size))
    assert session.list_files() == []
