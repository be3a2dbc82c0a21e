"""Files, through E2B's own SDK."""

import io
import random

import e2b
import httpx
import pytest
from e2b import FilesystemEventType, FileType
from e2b_code_interpreter import Sandbox
from harness import Server, wait_until


def test_every_way_to_write_and_read(sandbox):
    files, content = sandbox.files, random.Random(1).randbytes(300_000) + bytes(3_000_000)
    info = files.write("in/销售 1+50% #2.csv", "数")
    assert (info.path, info.type) == ("/home/user/in/销售 1+50% #2.csv", FileType.FILE)
    assert files.read("~/in/销售 1+50% #2.csv") == "数"
    for data, options in [
        (content, {}),
        (content, {"gzip": True}),
        (io.BytesIO(content), {}),
        (iter([content[:9], content[9:]]), {"gzip": True}),
    ]:
        files.write("/tmp/a.bin", data, **options)
        assert files.read("/tmp/a.bin", format="bytes", gzip=True) == content
        files.remove("/tmp/a.bin")
    names = ["/home/user/a/1", "/tmp/2", '/home/user/"名\\3']
    written = files.write_files([{"path": name, "data": name} for name in names])
    assert [item.path for item in written] == names
    assert [b"".join(files.read(name, format="stream")).decode() for name in names] == names
    assert sandbox.run_code("open('/tmp/2').read()").text == "/tmp/2"
    files.write("empty", "")
    assert files.read("empty") == ""


def test_directory_operations(sandbox):
    files = sandbox.files
    assert files.make_dir("a/b")
    assert not files.make_dir("a/b")
    files.write("a/b/c", "12")
    sandbox.commands.run("ln -s b a/link")
    assert [entry.name for entry in files.list("a", depth=2)] == ["b", "c", "link"]
    link = files.get_info("a/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    moved = files.rename("a/b/c", "/tmp/d")
    assert (moved.path, moved.size, moved.permissions) == ("/tmp/d", 2, "-rw-r--r--")
    assert not files.exists("/tmp/d/e")
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        files.read("a")
    with pytest.raises(e2b.InvalidArgumentException):
        files.make_dir("/tmp/d")
    files.remove("a")
    files.remove("a")
    assert not files.exists("a")
    for call in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            call("a")


def test_other_paths_resolve_in_the_jail_and_not_on_the_host(server, sandbox):
    files = sandbox.files
    assert {"home", "tmp", "usr"} <= {entry.name for entry in files.list("/")}
    assert [entry.path for entry in files.list("/home")] == ["/home/user"]
    assert files.read("../../etc/passwd") == sandbox.commands.run("cat /etc/passwd").stdout
    program = files.read("/bin/bash", format="bytes")
    assert program.startswith(b"\x7fELF")
    assert len(program) == int(sandbox.commands.run("wc -c < /bin/bash").stdout)
    assert server.log_path.exists()
    sandbox.commands.run(f"ln -s {server.log_path} link")
    assert not files.exists(str(server.log_path))
    for path in (str(server.log_path), "link"):
        with pytest.raises(e2b.FileNotFoundException):
            files.read(path)


def test_watching(sandbox):
    watcher, seen = sandbox.files.watch_dir(".", recursive=True, include_entry=True), []
    sandbox.commands.run("mkdir a; echo 1 > a/b")

    def has_seen(name, kind):
        seen.extend(watcher.get_new_events())
        return next((event for event in seen if (event.name, event.type) == (name, kind)), None)

    created = wait_until(lambda: has_seen("a/b", FilesystemEventType.CREATE))
    assert created.entry.path == "/home/user/a/b"
    sandbox.files.write("c", "1")
    wait_until(lambda: has_seen("c", FilesystemEventType.WRITE))
    sandbox.files.remove("a/b")
    wait_until(lambda: has_seen("a/b", FilesystemEventType.REMOVE))
    watcher.stop()


def test_signed_urls(server, sandbox):
    upload, download = sandbox.upload_url("a b"), sandbox.download_url("a b", None, 60)
    assert upload.startswith(server.url)
    with httpx.Client(trust_env=False) as anonymous:
        assert anonymous.post(upload, files={"file": ("other", b"text")}).is_success
        assert anonymous.get(download).text == "text"
        for response in [
            anonymous.get(upload),
            anonymous.post(download, content="x"),
            anonymous.get(download.replace("a%20b", "other")),
            anonymous.get(sandbox.download_url("a b", None, -10)),
            anonymous.get(download.partition("&")[0]),
        ]:
            assert response.status_code == 401


def test_after_a_restart_signed_urls_work_only_for_running_or_resumable_sandboxes(monkeypatch):
    with Server(config="pool = 0\nenvironment.preload = []") as server:
        monkeypatch.setenv("E2B_API_URL", server.url)
        monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
        running, paused = Sandbox.create(), Sandbox.create()
        resuming = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        for sandbox in (running, paused, resuming):
            sandbox.files.write("a", "text")
        assert paused.pause() and resuming.pause()
        server.stop()
        server.start()

        def get_download_status(sandbox):
            return httpx.get(sandbox.download_url("a"), trust_env=False).status_code

        assert [get_download_status(item) for item in (running, paused, resuming)] == [
            200,
            401,
            200,
        ]
        paused.connect()
        assert get_download_status(paused) == 200
