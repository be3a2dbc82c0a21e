"""End-to-end tests of the page in Chromium."""

import json
import re
import signal

import nbformat
import pytest
from harness import Server, wait_until
from playwright.sync_api import expect

# Blocks a cell until the test uploads the file `name`.
WAIT_FOR_FILE = """
import os, time
def wait_for_file(name):
    while not os.path.exists(name): time.sleep(0.02)
"""


def run_cell(page, code):
    page.get_by_label("Code").fill(code)
    page.keyboard.press("Shift+Enter")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def get_last_output(page):
    return page.locator(".cell").last.locator(".outputs")


def test_the_link_signs_in_once_and_the_page_reconnects_after_a_server_kill(page):
    with Server("--pool", "0") as server:
        link = wait_until(lambda: re.search(r"Its page is at (\S+)", server.log))[1]
        assert server.http.post("/page/sign-in", json={"code": "wrong"}).status_code == 403
        request_urls = []
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto(link)
        click_button(page, "New session")
        run_cell(page, "print('before')")
        expect(page.locator(".cell[data-status=ok]")).to_contain_text("before")
        assert all(url.startswith(server.url) for url in request_urls)
        assert server.token not in server.log + page.url + "".join(request_urls)
        assert page.context.cookies() == []

        second_tab = page.context.new_page()
        second_tab.goto(link)
        expect(second_tab.get_by_role("alert")).to_contain_text("has been used")
        second_tab.close()

        server.stop(signal.SIGKILL)
        expect(page.locator(".status")).to_have_text("Reconnecting")
        run_cell(page, "print('after')")
        expect(page.get_by_role("status")).to_contain_text("cannot be reached")
        expect(page.get_by_label("Code")).to_have_value("print('after')")
        server.start()
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".stdout")).to_have_text(["before", "after"])
        code = link.partition("#code=")[2]
        assert server.http.post("/page/sign-in", json={"code": code}).status_code == 403


def test_the_list_shows_live_usage_and_deletes(page, sign_in, server):
    sign_in(server.url, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    sign_in(server.url, server.token)
    with server.session(metadata={"name": "spinner"}) as session:
        session.execute("import time\nwhile True: sum(range(10**5)); time.sleep(0.01)", wait=False)
        page.get_by_label("Filter sessions").fill("spinner")
        row = page.locator("tbody tr", has_text="spinner")
        expect(row).to_contain_text(re.compile(r"Busy.*\d MiB.*CPU[1-9]\d*%"))
        click_button(row, "Delete session")
        click_button(page.get_by_role("dialog"), "Delete")
        expect(row).to_have_count(0)
        assert session.call("GET").status_code in (404, 410)


def test_the_page_offers_what_its_token_allows(page, sign_in, server, session):
    session.run("answer = 42")
    sign_in(server.url, session.token)
    expect(page.locator(".tools button")).to_have_text(["Stop", "Undo", "Restart", "Export"])
    click_button(page, "Sign out")
    assert page.evaluate("sessionStorage.length") == 0

    sign_in(server.url, session.json("POST", "/tokens", read_only=True)["token"])
    expect(page.locator(".tools button")).to_have_text(["Export"])
    expect(page.locator(".variables")).to_contain_text("42")
    expect(page.locator("textarea, input, .controls")).to_have_count(0)
    session.call("DELETE")
    expect(page.get_by_role("alert")).to_contain_text("deleted")


def test_an_expired_token_returns_to_the_form(page, sign_in, server, session):
    sign_in(server.url, session.json("POST", "/tokens", expires_in_s=2)["token"])
    expect(page.get_by_role("alert")).to_contain_text("expired")


def test_the_editor_works_with_only_the_keyboard(notebook):
    keyboard, editor = notebook.keyboard, notebook.get_by_label("Code")
    keyboard.type("for n in 1, 2:\nprint(n)")
    keyboard.press("Shift+Enter")
    expect(get_last_output(notebook)).to_have_text("1\n2")
    keyboard.press("ArrowUp")
    expect(editor).to_have_value("for n in 1, 2:\n    print(n)")
    keyboard.press("Escape")
    keyboard.press("Tab")
    expect(notebook.get_by_role("button", name="Run", exact=True)).to_be_focused()

    notebook.set_viewport_size({"width": 360, "height": 640})
    click_button(notebook, "Variables")
    expect(notebook.locator(".variables")).to_be_visible()
    assert notebook.evaluate("document.documentElement.scrollWidth") == 360


def test_an_agents_cell_appears_as_it_runs(notebook, session):
    code = """
from IPython.display import clear_output
print('10%', end='', flush=True); wait_for_file('1')
print('\\r99%', end='', flush=True); wait_for_file('2')
clear_output(); handle = display('first', display_id=True); wait_for_file('3')
handle.update('second')
"""
    session.execute(WAIT_FOR_FILE + code, wait=False, metadata={"agent": "analyst"})
    output = notebook.locator(".outputs").first
    expect(output).to_have_text("10%")
    expect(notebook.locator(".badges")).to_contain_text("agent: analystRunning")
    notebook.reload()
    expect(output).to_have_text("10%")
    for name, text in [("1", "99%"), ("2", "'first'"), ("3", "'second'")]:
        session.upload(name, b"")
        expect(output).to_have_text(text)
    session.run("handle.update('from a later cell')")
    expect(output).to_have_text("'from a later cell'")


def test_tables_charts_and_other_displays(notebook, session):
    run_cell(notebook, "import pandas as pd\npd.DataFrame({'city': ['Oslo', 'Lima']})")
    expect(get_last_output(notebook).frame_locator("iframe").locator("td")).to_have_text(
        ["Oslo", "Lima"]
    )
    run_cell(notebook, "pd.Series([3, 1, 2]).plot();")
    expect(notebook.locator(".outputs img")).not_to_have_js_property("naturalWidth", 0)
    run_cell(notebook, "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[3, 1, 2])).show()")
    expect(notebook.frame_locator("iframe.plotly").locator(".bars .point")).to_have_count(3)
    session.run("display({'text/markdown': '# Title\\n- **a**\\n- b'}, raw=True)")
    expect(notebook.locator(".prose li strong")).to_have_text("a")
    session.run("display({'application/json': {'id': 2**70}}, raw=True)")
    expect(get_last_output(notebook)).to_contain_text(str(2**70))
    run_cell(notebook, "1 / 0")
    expect(get_last_output(notebook)).to_contain_text("ZeroDivisionError: division by zero")


def test_undo_fork_restart_and_export(notebook, server, session):
    variables = notebook.locator(".variables .summary")
    for value in ("1", "2"):
        run_cell(notebook, f"x = {value}")
        expect(variables).to_have_text([value])
    click_button(notebook, "Undo")
    expect(notebook.locator(".cell").last).to_contain_text("Undone")
    expect(variables).to_have_text(["1"])

    with notebook.expect_download() as download:
        click_button(notebook, "Export")
    exported = nbformat.read(download.value.path(), as_version=4)
    assert exported.cells[0].source == "x = 1"

    click_button(notebook, "Fork")
    expect(notebook).not_to_have_url(re.compile(session.id))
    expect(variables).to_have_text(["1"])
    click_button(notebook, "Restart")
    click_button(notebook.get_by_role("dialog"), "Restart")
    expect(variables).to_have_count(0)
    assert session.value("x") == "1"
    assert server.http.delete(f"/v1/sessions/{notebook.url.split('/')[-1]}").is_success


def test_viewing_does_not_resume_a_hibernated_session(page, sign_in, server, session):
    session.run("x = 7")
    session.json("POST", "/hibernate")
    sign_in(server.url, session.token)
    expect(page.get_by_text("The session is hibernated")).to_be_visible()
    expect(page.locator(".cell")).to_contain_text("x = 7")
    assert session.json("GET")["status"] == "hibernated"
    click_button(page, "Wake it")
    expect(page.locator(".variables .summary")).to_have_text(["7"])


def test_a_frames_rows_are_paged_and_exact(notebook, session):
    session.run("import pandas as pd\nids = pd.DataFrame({'id': range(2**60, 2**60 + 70)})")
    notebook.locator(".variables button", has_text="70 rows").click()
    dialog = notebook.get_by_role("dialog")
    expect(dialog.locator("td")).to_have_text([str(2**60 + n) for n in range(50)])
    click_button(dialog, "Next")
    expect(dialog).to_contain_text("51\N{EN DASH}70 of 70 rows")
    click_button(dialog, "Previous")
    expect(dialog.locator("td")).to_have_count(50)


def test_files_are_dropped_replaced_downloaded_and_deleted(notebook, session, tmp_path):
    name = "销售 Q1+50% #2.csv"
    (tmp_path / "data/2024").mkdir(parents=True)
    (tmp_path / "data/2024/a.txt").write_text("nested")
    (tmp_path / name).write_text("old")
    drag = {"items": [], "files": [str(tmp_path / "data"), str(tmp_path / name)]}
    devtools = notebook.context.new_cdp_session(notebook)

    def send_drag_event(step):
        event = {"type": step, "x": 600, "y": 400, "data": {**drag, "dragOperationsMask": 1}}
        devtools.send("Input.dispatchDragEvent", event)

    # Chromium discards a drop that comes before the page has accepted the drag.
    send_drag_event("dragEnter")
    wait_until(lambda: send_drag_event("dragOver") or notebook.locator(".dropping").count())
    send_drag_event("drop")
    names = notebook.locator(".files .name")
    expect(names).to_have_text(["data/2024/a.txt", name])
    assert session.download("data/2024/a.txt") == b"nested"

    (tmp_path / name).write_text("newer")
    notebook.locator("input[type=file]").set_input_files(tmp_path / name)
    expect(notebook.get_by_role("dialog")).to_contain_text(f"Replace {name}?")
    assert session.download(name) == b"old"
    click_button(notebook, "Replace")
    expect(notebook.locator(".files .size").last).to_have_text("5 B")
    with notebook.expect_download() as download:
        names.last.click()
    assert download.value.suggested_filename == name
    assert download.value.path().read_text() == "newer"

    click_button(notebook, f"Delete {name}")
    click_button(notebook.get_by_role("dialog"), "Delete")
    expect(names).to_have_count(1)


@pytest.mark.parametrize("statement", ["print('x' * 200)", "display(time.time())"])
def test_unbounded_output_keeps_the_dom_small_and_can_be_stopped(notebook, statement):
    run_cell(notebook, f"import time\nwhile True: {statement}")
    expect(get_last_output(notebook)).to_contain_text(re.compile(r"more (characters|outputs)"))
    expect(notebook.locator(".notice")).not_to_have_count(0)
    click_button(notebook, "Stop")
    expect(notebook.locator(".badges")).to_contain_text("Interrupted")
    assert notebook.evaluate("document.body.outerHTML.length") < 60_000
    run_cell(notebook, "6 * 7")
    expect(get_last_output(notebook)).to_have_text("42")


def test_a_long_history_opens_at_its_end(page, sign_in, server):
    with server.session(checkpoints=False) as session:
        for number in range(120):
            session.run(f"print({json.dumps(f'line {number}')})")
        sign_in(server.url, session.token)
        lines = page.locator(".stdout")
        expect(lines).to_have_count(50)
        expect(lines.last).to_be_in_viewport()
        click_button(page, "Show earlier cells")
        expect(lines).to_have_text([f"line {number}" for number in range(20, 120)])
        session.run("print('new')")
        expect(lines).to_have_count(101)
        expect(lines.last).not_to_be_in_viewport()
