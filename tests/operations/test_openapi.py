"""Checks the server against its OpenAPI document, with requests that schemathesis generates."""

import subprocess
import sys

import jsonschema
import pytest
from harness import Server

CONFIG = """
pool = 0
environment.preload = []
packages.enabled = false
"""


@pytest.fixture(scope="module")
def server():
    with Server(config=CONFIG) as server:
        yield server


def test_the_one_shot_schema_accepts_exactly_the_bodies_that_the_server_accepts(server):
    document = server.http.get("/openapi.json").json()
    schema = {"$ref": "#/components/schemas/OneShotRequest", **document}
    validator = jsonschema.Draft202012Validator(schema)
    for body, is_valid in [
        ({"code": "1"}, True),
        ({"code": "1", "args": ["a"], "files": {"a": "b"}, "limits": {"cpus": 1}}, True),
        ({"timeout_s": 5}, False),
        ({"code": "1", "unknown": 1}, False),
    ]:
        response = server.http.post("/v1/execute", json=body)
        assert (validator.is_valid(body), response.is_success) == (is_valid, is_valid), body


def test_schemathesis_finds_no_violation(server, session, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{session.id}"\n')
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {server.token}", "--seed", "1"]
    command += ["--phases", "fuzzing", "--max-examples", "5"]
    # Some schema-valid requests must fail: ceilings and kernel names depend on the configuration.
    command += ["--exclude-checks", "positive_data_acceptance"]
    # The event stream never ends. The other two can delete or expire the shared session.
    for operation_id in ("follow_session", "delete_session", "change_session"):
        command += ["--exclude-operation-id", operation_id]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
