import pytest
from harness import Server, check_servers


def _check_servers_after_phase():
    """Fails the current test phase if any server, shared or not, failed during it."""
    try:
        return (yield)
    finally:
        check_servers()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _check_servers_after_phase())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _check_servers_after_phase())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    return (yield from _check_servers_after_phase())


@pytest.fixture(scope="session")
def server():
    """A server with default settings, shared by every test that does not stop or reconfigure it."""
    with Server() as server:
        yield server


@pytest.fixture
def session(server):
    with server.session() as session:
        yield session
