import contextlib
import json
import uuid
from urllib.parse import urlencode

import pytest
from jupyter_server.services.kernels.connection import base as reference
from websockets.sync.client import connect

V1 = "v1.kernel.websocket.jupyter.org"


class Exchange(list):
    """The messages that one request caused."""

    def get_contents(self, message_type):
        return [
            message["content"] for message in self if message["header"]["msg_type"] == message_type
        ]

    def get_text(self, stream="stdout"):
        return "".join(
            part["text"] for part in self.get_contents("stream") if part["name"] == stream
        )

    @property
    def reply(self):
        (reply,) = (message for message in self if message["channel"] in ("shell", "control"))
        return reply["content"]

    @property
    def value(self):
        return self.get_contents("execute_result")[0]["data"]["text/plain"]


class Client:
    """A websocket frontend that uses Jupyter Server's own framing functions."""

    def __init__(self, socket):
        self.socket, self.name, self.received = socket, uuid.uuid4().hex, []

    def send(self, message_type, content, channel="shell", buffers=()):
        header = {"msg_id": uuid.uuid4().hex, "msg_type": message_type, "session": self.name}
        message = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        if self.socket.subprotocol == V1:
            parts = [json.dumps(part).encode() for part in message.values()]
            self.socket.send(reference.serialize_msg_to_ws_v1([*parts, *buffers], channel))
        elif buffers:
            message |= {"channel": channel, "buffers": buffers}
            self.socket.send(reference.serialize_binary_message(message))
        else:
            self.socket.send(json.dumps(message | {"channel": channel}))
        return header["msg_id"]

    def receive(self):
        frame = self.socket.recv(timeout=60)
        if self.socket.subprotocol == V1:
            channel, parts = reference.deserialize_msg_from_ws_v1(frame)
            names = ("header", "parent_header", "metadata", "content")
            message = dict(zip(names, map(json.loads, parts[:4]), strict=True))
            message |= {"channel": channel, "buffers": parts[4:]}
        elif isinstance(frame, bytes):
            message = reference.deserialize_binary_message(frame)
        else:
            message = json.loads(frame)
        self.received.append(message)
        return message

    def receive_until(self, message_type):
        while (message := self.receive())["header"]["msg_type"] != message_type:
            pass
        return message

    def collect(self, request_id, expect_reply=True):
        """Reads until the request's `idle`, and its reply if it has one."""
        exchange, idle, index = Exchange(), False, 0
        while not idle or expect_reply:
            message = self.received[index] if index < len(self.received) else self.receive()
            index += 1
            if message["parent_header"].get("msg_id") == request_id:
                exchange.append(message)
                idle |= message["content"].get("execution_state") == "idle"
                expect_reply &= message["channel"] not in ("shell", "control")
        return exchange

    def request(self, message_type, channel="shell", **content):
        return self.collect(self.send(message_type, content, channel))

    def start(self, code, **options):
        return self.send("execute_request", {"code": code, **options})

    def run(self, code, **options):
        return self.collect(self.start(code, **options))


@pytest.fixture
def connect_client(server):
    """Opens a kernel's websocket. All are closed when the test ends."""
    with contextlib.ExitStack() as sockets:

        def connect_client(kernel, token=None, name="", v1=False, server=server, **options):
            query = urlencode({"token": token or server.token, "session_id": name})
            url = f"ws{server.url.removeprefix('http')}/api/kernels/{kernel}/channels?{query}"
            protocols = [V1] if v1 else None
            socket = connect(url, subprotocols=protocols, proxy=None, max_size=None, **options)
            client = Client(sockets.enter_context(socket))
            assert socket.subprotocol == (V1 if v1 else None)
            return client

        yield connect_client


@pytest.fixture
def client(connect_client, session):
    return connect_client(session.id)


@pytest.fixture
def kernel(server):
    """The id of a kernel that was started through Jupyter's API."""
    kernel = server.http.post("/api/kernels").json()["id"]
    yield kernel
    server.http.delete(f"/api/kernels/{kernel}")
