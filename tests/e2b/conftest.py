import os

import pytest
from e2b.connection_config import ConnectionConfig
from e2b_code_interpreter import Sandbox


@pytest.fixture(autouse=True)
def sdk_environment(server, monkeypatch):
    """With either URL unset, the SDK would call E2B's cloud."""
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("E2B_API_URL", server.url)
    monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
    monkeypatch.setenv("E2B_API_KEY", server.token)
    assert server.url.startswith("http://127.0.0.1:")
    assert os.environ["E2B_API_URL"] == os.environ["E2B_SANDBOX_URL"] == server.url
    config = ConnectionConfig()
    assert config.api_url == config.get_sandbox_url("id", "domain.invalid") == server.url


@pytest.fixture
def sandbox(sdk_environment):
    with Sandbox.create() as sandbox:
        yield sandbox
