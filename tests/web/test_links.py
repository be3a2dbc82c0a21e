"""Signed, expiring URLs for files."""

import datetime

import httpx
import pytest
from harness import get_error_message, wait_until


@pytest.fixture
def anonymous_client(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        yield client


@pytest.mark.parametrize("path", ["销售 Q1+50% #2?.csv", "out/a%2Fb/page.html"])
def test_a_link_downloads_its_file_without_a_token(session, anonymous_client, path):
    session.upload(path, b"<b>0123456789")
    url = session.json("POST", "/links", path=path)["url"]
    assert url.startswith(f"{session.path}/")
    response = anonymous_client.get(url)
    assert response.content == b"<b>0123456789"
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment")
    assert anonymous_client.get(url, headers={"Range": "bytes=3-5"}).content == b"012"
    assert anonymous_client.put(url, content=b"new").status_code == 405


def test_a_link_grants_access_to_only_its_file(server, session, anonymous_client):
    with server.session() as other:
        for each in (session, other):
            each.upload("a.txt", b"a")
            each.upload("b.txt", b"b")
        url = session.json("POST", "/links", path="a.txt")["url"]
        assert anonymous_client.get(url).content == b"a"
        changes = [("a.txt", "b.txt"), (session.id, other.id), ("expires=", "expires=1")]
        for old, new in [*changes, ("signature=", "signature=A")]:
            assert "not valid" in get_error_message(
                anonymous_client.get(url.replace(old, new)), 403
            )
    session.run("!rm a.txt; mkdir a.txt; echo private > a.txt/inside")
    assert "is a directory" in get_error_message(anonymous_client.get(url), 409)


def test_a_link_expires_and_never_outlives_its_token(server, session, anonymous_client):
    session.upload("a.txt", b"a")
    short_lived_url = session.json("POST", "/links", path="a.txt", expires_in_s=0.2)["url"]
    wait_until(lambda: anonymous_client.get(short_lived_url).status_code != 200)
    assert "expired" in get_error_message(anonymous_client.get(short_lived_url), 403)

    token = session.json("POST", "/tokens", read_only=True, expires_in_s=600)
    link = (
        server.client(token["token"]).post(f"{session.path}/links", json={"path": "a.txt"}).json()
    )
    parse_time = datetime.datetime.fromisoformat
    assert parse_time(link["expires_at"]) <= parse_time(token["expires_at"])
    assert anonymous_client.get(link["url"]).content == b"a"


def test_bad_requests_for_a_link_are_rejected(session, anonymous_client):
    session.upload("out/a.txt", b"a")

    def request_link(**body):
        return session.call("POST", "/links", json=body)

    assert "is a directory" in get_error_message(request_link(path="out"), 409)
    assert "missing" in get_error_message(request_link(path="missing"), 404)
    assert "expires_in_s" in get_error_message(
        request_link(path="out/a.txt", expires_in_s=10**6), 400
    )
    get_error_message(request_link(path="../a.txt"), 403)
    get_error_message(
        anonymous_client.post(f"{session.path}/links", json={"path": "out/a.txt"}), 401
    )
