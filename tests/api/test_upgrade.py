"""What the previous release stored and issued still works.

That release wrote the fixture with `SIGNING_KEY`, and issued the token and the link. Its records
have revision 0: they keep the state of the Jupyter and E2B APIs inside `metadata`.
"""

import subprocess
from pathlib import Path

import httpx
import pytest
from harness import Server, get_error_message

ARCHIVE = Path(__file__).with_name("fixtures") / "record-revision-0.tar.gz"
SIGNING_KEY = "0123456789abcdef0123456789abcdef"
KERNEL_ID = "22ff722b-6479-4812-b16a-decda1920000"
NOTEBOOK_ID = "2d89d322-2143-44ad-a755-51bf7d940000"
KERNEL_FORK_ID = "59d90837-3424-420b-a320-ce42066d0000"
SANDBOX_ID = "9888dc02-3bfa-4528-83b6-51a8eee70000"
SHELL_ID = "10cb49618300401399117549335ee299"
NATIVE_ID = "a00c81fd-c6f2-48b2-8aed-1951056d0000"
SESSION_TOKEN = f"{NATIVE_ID}.rw.0.OzLzC8k0sy38grWJW5MdMN2M2jFf1G6W5Ykt54IQvi4"
FILE_LINK = (
    f"/v1/sessions/{NATIVE_ID}/links/a.txt"
    "?expires=1799409005352&signature=LEv3Vl5F0kPdCQrgf_D7kHL6PyobI43wMsOKcwAX_jQ"
)


@pytest.fixture(scope="module")
def server():
    config = "pool = 0\nenvironment.preload = []"
    server = Server(config=config, env={"CELLBLOCK_SIGNING_KEY": SIGNING_KEY})
    server.data_dir.mkdir(mode=0o700)
    subprocess.run(["tar", "-xzpf", ARCHIVE, "-C", server.data_dir], check=True)
    with server:
        # The tests see records that were migrated, written and loaded again.
        server.stop()
        yield server.start()


def get_metadata(server, session_id):
    return server.http.get(f"/v1/sessions/{session_id}").json()["metadata"]


def test_a_session_token_still_verifies(server):
    response = server.client(SESSION_TOKEN).get(f"/v1/sessions/{NATIVE_ID}/files/a.txt")
    assert response.content == b"stored"


def test_a_file_link_still_verifies(server):
    # A link lasts a week at most, but its signature is checked before its expiry.
    response = httpx.get(server.url + FILE_LINK, trust_env=False)
    assert response.content == b"stored" or "expired" in get_error_message(response, 403)
    altered = httpx.get(server.url + FILE_LINK.replace("a.txt", "b.txt"), trust_env=False)
    assert "expired" not in get_error_message(altered, 403)


def test_a_jupyter_kernel_keeps_its_notebook_and_its_fork_is_protected(server):
    assert get_metadata(server, KERNEL_ID) == get_metadata(server, KERNEL_FORK_ID) == {}
    (notebook,) = server.http.get("/api/sessions").json()
    assert (notebook["id"], notebook["kernel"]["id"]) == (NOTEBOOK_ID, KERNEL_ID)
    assert server.http.delete(f"/api/kernels/{KERNEL_FORK_ID}").status_code == 409
    assert server.http.delete(f"/api/kernels/{KERNEL_ID}").status_code == 204


def test_a_sandbox_keeps_its_idempotency_key_and_contexts(server):
    assert get_metadata(server, SANDBOX_ID) == {"team": "a"}
    repeated = server.http.post("/sandboxes", json={}, headers={"Idempotency-Key": "first"})
    assert repeated.json()["sandboxID"] == SANDBOX_ID
    token = server.http.post(f"/sandboxes/{SANDBOX_ID}/connect", json={}).json()["envdAccessToken"]
    headers = {"E2b-Sandbox-Id": SANDBOX_ID, "X-Access-Token": token}
    contexts = server.http.get("/contexts", headers=headers).json()
    assert SHELL_ID in [context["id"] for context in contexts]


def test_only_the_users_metadata_remains(server):
    assert get_metadata(server, NATIVE_ID) == {"jupyter_sessions": 3}
    with server.session(snapshot="of-sandbox") as session:
        assert session.created["metadata"] == {"team": "a"}
