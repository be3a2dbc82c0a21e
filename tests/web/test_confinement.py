"""A cell's output cannot access the token or the network. Each denial has a positive control."""

import contextlib
import http.server
import json
import socket
import threading

import pytest
from playwright.sync_api import expect


class Listener(http.server.ThreadingHTTPServer):
    """Simulates another host on loopback. It serves `markup` at /control and records requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.markup, self.requested_routes, self.connection_count = "", set(), 0
        self.udp_socket = socket.socket(type=socket.SOCK_DGRAM)
        self.udp_socket.bind(("127.0.0.1", 0))
        self.udp_socket.setblocking(False)

    def verify_request(self, *_):
        self.connection_count += 1
        return True

    def get_routes(self):
        with contextlib.suppress(BlockingIOError):
            self.udp_socket.recv(2048)
            self.requested_routes.add("webrtc")
        return self.requested_routes


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_routes.add(self.path.strip("/?"))
        self.send_response(200 if self.path == "/control" else 204)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        if self.path == "/control":
            self.wfile.write(self.server.markup.encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def listener():
    with Listener() as listener, listener.udp_socket:
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        yield listener
        listener.shutdown()


def display_content(session, mime_type, content):
    session.run(f"display({json.dumps({mime_type: content})}, raw=True)")


def test_a_cells_script_cannot_read_the_token(notebook, server, session):
    probe = """[() => sessionStorage, () => top.sessionStorage].map((storage) => {
        try { return storage().getItem("cellblock.token") } catch (error) { return error.name }
    }).concat(origin).join()"""
    assert notebook.evaluate(probe) == f"{server.token},{server.token},{server.url}"

    script = f"document.body.append({probe})"
    for mime_type, content in [
        ("text/html", f"<script>{script}</script>"),
        ("image/svg+xml", f"<svg xmlns='http://www.w3.org/2000/svg' onload='{script}'/>"),
        ("application/javascript", script),
    ]:
        display_content(session, mime_type, content)
    for index in range(3):
        body = notebook.locator("iframe").nth(index).content_frame.locator("body")
        expect(body).to_contain_text("SecurityError,SecurityError,null")

    # The frame is confined by its own headers too, when it is opened in a tab.
    notebook.goto(f"{server.url}/page/frame")
    assert notebook.evaluate(probe) == "SecurityError,SecurityError,null"


def test_a_cells_html_cannot_reach_the_network(notebook, session, listener):
    url, port = listener.url, listener.udp_socket.getsockname()[1]
    listener.markup = f"""
        <link rel=preconnect href={url}><link rel=prefetch href={url}/prefetch>
        <link rel=stylesheet href={url}/style><script src={url}/script></script>
        <img src={url}/image><iframe name=inner src={url}/frame></iframe><iframe name=sink></iframe>
        <form action={url}/form target=sink></form>
        <script>
          for (const attempt of [
            () => fetch("{url}/fetch"),
            () => navigator.sendBeacon("{url}/beacon"),
            () => new WebSocket("{url.replace("http", "ws")}/socket"),
            () => document.forms[0].submit(),
            () => open("{url}/popup"),
            () => {{
              const iceServers = [{{urls: "stun:127.0.0.1:{port}"}}];
              const peer = new RTCPeerConnection({{iceServers}});
              peer.createDataChannel("");
              peer.setLocalDescription();
            }},
          ]) try {{ attempt() }} catch {{}}
          document.body.append("tried");
        </script>"""
    navigation_markup = f"<script>location = '{url}/navigation'</script>"
    display_content(session, "text/html", listener.markup)
    expect(notebook.frame_locator("iframe").locator("body")).to_contain_text("tried")
    with notebook.expect_console_message(lambda message: "frame-src" in message.text):
        display_content(session, "text/html", navigation_markup)
    notebook.wait_for_timeout(1000)
    assert (listener.get_routes(), listener.connection_count) == (set(), 0)

    control = notebook.context.new_page()
    control.goto(f"{url}/control", wait_until="commit")
    expected_routes = {"prefetch", "style", "script", "image", "frame", "fetch", "beacon", "socket"}
    for _ in range(600):
        if not (missing := {*expected_routes, "form", "popup", "webrtc"} - listener.get_routes()):
            break
        control.wait_for_timeout(50)
    assert not missing


def test_names_and_text_stay_text(page, sign_in, server):
    markup = "<img class=injected src=x>"
    with server.session(metadata={"name": markup, markup: markup}) as session:
        session.upload(markup, b"")
        code = f"""
text = globals()[{markup!r}] = {markup!r}
import pandas as pd; frame = pd.DataFrame({{text: [text]}})
print(text); display({{'text/markdown': text}}, {{'text/plain': text}}, raw=True)
raise ValueError(text)"""
        session.execute(code, metadata={markup: markup})
        sign_in(server.url, server.token)
        link = page.get_by_role("link", name=markup)
        expect(link).to_be_visible()
        expect(page.locator(".injected")).to_have_count(0)
        link.click()
        page.locator(".variables button", has_text="frame").first.click()
        selectors = "h1 .files .variables .badges .source .stdout .prose .result .error th td"
        for selector in selectors.split():
            expect(page.locator(selector)).to_contain_text(markup)
        expect(page.locator(".injected")).to_have_count(0)

        # Trusted Types block `innerHTML` on the page. In an iframe, the same text is parsed.
        attempt = "(text) => { try { document.body.innerHTML = text } catch (e) { return e.name } }"
        assert page.evaluate(attempt, markup) == "TypeError"
        display_content(session, "text/html", markup)
        expect(page.frame_locator("iframe").locator(".injected")).to_have_count(1)


def test_a_link_shows_an_image_and_is_never_rendered_as_a_document(notebook, server, session):
    session.upload("a.svg", b"<svg xmlns='http://www.w3.org/2000/svg' width='12' height='7'/>")
    notebook.locator(".files .name").click()
    image = notebook.get_by_role("dialog").get_by_role("img")
    expect(image).to_have_js_property("naturalWidth", 12)
    with notebook.expect_download():
        notebook.evaluate("(url) => { location = url }", image.get_attribute("src"))
    assert "#/sessions/" in notebook.url
