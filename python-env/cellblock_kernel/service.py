"""A kernel's main loop, which serves Jupyter's channels and the server's control socket."""

import faulthandler
import os
import site
import sys
import threading
import time
from collections.abc import Callable
from select import POLLIN, poll  # Bound now, because gevent replaces `poll`.
from typing import Any, NoReturn

from . import checkpoint, snapshot
from .control_socket import ControlSocket
from .interrupts import interrupts
from .kernel import channels, comm_offers, streams, variables
from .kernel.ipkernel import Kernel
from .kernel.prefault import prefault_pages
from .losses import Loss
from .template.configuration import SessionConfiguration

# Work that can wait is done only if no request arrives within this time of a checkpoint.
_QUIET_MILLISECONDS = 2


class _ResponseSent(BaseException):
    """The handler of a control request has sent its response, or needs none."""


class Service:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._configuration = SessionConfiguration()
        self._handlers: dict[str, Callable[..., Any]] = {
            "configure": self._configuration.apply,
            "checkpoint": self._take_checkpoint,
            "has_changed": lambda: self._activity.has_occurred(),
            "describe_process": _describe_process,
            "snapshot": self._write_snapshot,
            "restore": lambda path: _serialize_losses(snapshot.read(kernel.shell, path)),
            "variables": lambda: variables.describe_variables(kernel.shell),
            "table": lambda **page: variables.get_table_page(kernel.shell, **page),
            "replaced_packages": kernel.packages.list_replaced,
        }
        self._has_new_checkpoint = False
        self._activity = checkpoint.BackgroundActivity(has_tasks=False)
        # Each thaw sends the banner, whose tip would be drawn from the user's `random`.
        kernel.shell.enable_tip = False
        os.register_at_fork(after_in_child=faulthandler.disable)

    def run(self) -> NoReturn:
        interrupts.install_handler()
        self._control = ControlSocket()
        request = self._control.receive()
        if request["request"] == "load":
            checkpoint.load_image(self._control.fileno())
        self._pipes = os.dup(1), os.dup(2)
        self._loop = self._kernel.start_loop()
        checkpoint.avoid_epoll_if_opaque()
        # As in ipykernel, the workspace comes after the standard library and before packages.
        sys.path.insert(sys.path.index(site.getsitepackages()[0]), "")
        self._connect(request, lost=[])
        while True:
            shell, _, stdin = self._channels
            if self._has_new_checkpoint and not self._poll.poll(_QUIET_MILLISECONDS):
                self._has_new_checkpoint = False
                self._activity.record_cpu_times()
                self._prefault_pages()
            # With no task to run, a plain poll wakes sooner than a turn of the loop.
            may_block = self._loop.is_idle() and not (shell.has_unread() or stdin.has_unread())
            ready = dict(self._poll.poll(None if may_block else 0))
            if self._control.fileno() in ready:
                self._dispatch_control_request(self._control.receive())
            elif shell.has_unread() or shell.fileno() in ready:
                self._handle_shell_request(self._kernel.session.receive(shell))
            elif stdin.has_unread() or stdin.fileno() in ready:
                comm_offers.receive_stdin_message(self._kernel)
            else:
                self._loop.run_until_readable(self._sources)

    def _handle_shell_request(self, request: dict[str, Any]) -> None:
        self._has_new_checkpoint = False
        # The other requests, such as for a completion, only read the session's state.
        if not request["msg_type"].endswith("_request"):
            self._activity.record_request()
        self._kernel.handle_request(request)

    def _prefault_pages(self) -> None:
        # A thread could display something meanwhile, and it would go nowhere.
        if threading.active_count() == 1 and not self._channels.shell.has_unread():
            prefault_pages(self._kernel)

    def _connect(self, request: dict[str, Any], lost: list[dict[str, str]]) -> None:
        streams.set_line_buffering(False)
        # The server reads the stack of a crash from the control socket.
        faulthandler.enable(self._control.fileno(), all_threads=False)
        listeners = channels.bind_listeners(request["prefix"])
        self._control.send_result({"info": self._kernel.kernel_info, "lost": lost})
        shell, iopub, stdin = self._channels = channels.accept_channels(listeners)
        session = self._kernel.session
        session.attach(iopub, request["key"], bytes.fromhex(request["fence"]), self._pipes)
        self._kernel.attach(self._channels)
        self._sources = (self._control.fileno(), shell.fileno(), stdin.fileno())
        self._poll = poll()
        # The loop's own descriptor too: another thread may hand it a task.
        for source in (*self._sources, self._loop.get_descriptors()[0]):
            self._poll.register(source, POLLIN)
        session.send(iopub, "iopub_welcome", {"subscription": ""})

    def _dispatch_control_request(self, request: dict[str, Any]) -> None:
        try:
            result = self._handlers[request.pop("request")](**request)
        except _ResponseSent:
            pass
        except BaseException as error:
            self._control.send_error(error)
        else:
            self._control.send_result(result)

    def _write_snapshot(self, is_isolated: bool, timeout_s: float) -> list[dict[str, str]]:
        deadline = time.monotonic() + timeout_s

        def send_chunk(chunk: bytes | memoryview) -> None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"pickling the variables took more than {timeout_s:.0f} s")
            self._control.send_chunk(chunk)

        shell, base_environment = self._kernel.shell, self._configuration.base_environment
        return _serialize_losses(snapshot.write(shell, send_chunk, base_environment, is_isolated))

    def _take_checkpoint(self, descriptors: list[int]) -> dict[str, bool]:
        """`descriptors` has the checkpoint's socket and, optionally, one that pauses the kernel."""
        socket, pause = (*descriptors, None)[:2]
        assert socket is not None
        self._activity = checkpoint.BackgroundActivity(has_tasks=not self._loop.is_idle())
        self._has_new_checkpoint = True
        result = {"has_background_work": self._activity.is_possible()}
        if pause is not None:
            self._control.send_result(result)
        server_streams = (self._control.fileno(), *self._pipes)
        channels = [channel.fileno() for channel in self._channels]
        try:
            thaw = checkpoint.take_checkpoint(socket, pause, server_streams, channels)
        except OSError:
            if pause is None:
                raise
            thaw = None  # The server finds the checkpoint's socket closed.
        if thaw is not None:
            self._connect_after_thaw(thaw)
        if thaw is not None or pause is not None:
            raise _ResponseSent
        return result

    def _connect_after_thaw(self, thaw: checkpoint.Thaw) -> None:
        try:
            losses = checkpoint.repair_process(thaw)
            self._connect(self._control.receive(), _serialize_losses(losses))
        except BaseException as error:
            self._control.send_error(error)
            os._exit(1)


def _describe_process() -> dict[str, Any]:
    """What the server stores beside an image."""
    losses = _serialize_losses(checkpoint.list_external_resources())
    return {"external": losses, "monotonic_ns": time.clock_gettime_ns(time.CLOCK_MONOTONIC)}


def _serialize_losses(losses: list[Loss]) -> list[dict[str, str]]:
    return [loss._asdict() for loss in losses]
