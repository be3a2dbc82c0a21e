import pytest
from harness import requires_tool
from playwright.sync_api import expect, sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
TIMEOUT_MS = 60_000


# Playwright occupies the thread's event loop while it runs, so it is scoped to one module.
@pytest.fixture(scope="module")
def browser():
    chromium = requires_tool("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. An uncaught error in the page's own code fails the test."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack or ""))
        yield page
        assert not [stack for stack in errors if ".js:" in stack]


@pytest.fixture
def sign_in(page):
    def sign_in(url, token, fragment=""):
        page.goto(f"{url}/{fragment}")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    return sign_in


@pytest.fixture
def notebook(page, sign_in, server, session):
    """The page, signed in with the server's token and showing `session`."""
    sign_in(server.url, server.token, f"#/sessions/{session.id}")
    expect(page.get_by_text("No cells yet")).to_be_visible()
    return page
