"""ipykernel's kernel, constructed before it has a connection and run without its threads."""

import asyncio
import contextlib
import importlib
import inspect
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from IPython.core.error import StdinNotImplementedError
from IPython.core.interactiveshell import InteractiveShell
from traitlets import Any as AnyTrait
from traitlets import Type
from traitlets.config import Config

from ..interrupts import interrupts
from ..patches import ipython as ipython_patches
from ..patches import standard_library
from . import comm_offers, history, source, streams, tracebacks
from .application import KernelApplication
from .channels import Channels
from .event_loop import KernelLoop
from .messaging import Messenger
from .packages import PackageWatcher, forget_missing_path_entries
from .prefault import prefault_pages
from .zmqshell import ZMQInteractiveShell, is_clean_exit

_WARM_UP_CELL_COUNT = 16
# A session may install an IPython that predates this parameter.
_ACCEPTS_CELL_META = "cell_meta" in inspect.signature(InteractiveShell.run_cell).parameters


class Kernel(IPythonKernel):
    shell: Any
    session: Any
    shell_class = Type(ZMQInteractiveShell)
    compiler_class = Type(source.Compiler)
    # A `Channel`, which the service polls, instead of a ZMQStream.
    shell_stream: Any = AnyTrait()
    _execute_sleep: Any = 0

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        source.fix_line_splitting(self.shell.input_transformer_manager)
        ipython_patches.skip_tokenizing_plain_python(self.shell.input_transformer_manager)
        ipython_patches.make_open_picklable(self.shell.user_ns)
        self.packages = PackageWatcher()
        self.loop: KernelLoop | None = None
        # The `msg_type` of the shell request that is being handled.
        self.current_request_type: str | None = None
        sys.breakpointhook = self._enter_debugger

    def start_loop(self) -> KernelLoop:
        self.loop = KernelLoop()
        standard_library.allow_create_task_outside_loop(self.loop)
        runner = self.shell.loop_runner = comm_offers.AwaitingCellRunner(self)
        self.shell.loop_runner_map = {**self.shell.loop_runner_map, "asyncio": (runner, True)}
        return self.loop

    def attach(self, channels: Channels) -> None:
        self.shell_stream, self.iopub_socket, self.stdin_socket = channels
        self.shell.displayhook.pub_socket = self.shell.display_pub.pub_socket = channels.iopub

    def handle_request(self, request: dict[str, Any]) -> None:
        """Runs ipykernel's handler for one shell request, between `busy` and `idle` statuses."""
        interrupts.install_handler()
        asyncio.set_event_loop(self.loop)
        self.set_parent([], request)
        request_type = self.current_request_type = request["msg_type"]
        self._publish_status("busy", "shell")
        try:
            # `do_execute` allows interrupts only around the cell's code.
            if request_type != "execute_request":
                interrupts.allow()
            if handler := self.shell_handlers.get(request_type):
                _run_to_completion(handler(self.shell_stream, [], request))
            interrupts.defer()
        except BaseException as error:
            interrupts.defer()
            self._report_handler_error(request, error)
        self.current_request_type = None
        streams.finish_cell()
        self._publish_status("idle", "shell")
        comm_offers.discard_offers()

    def _report_handler_error(self, request: dict[str, Any], error: BaseException) -> None:
        """Sends the error as the reply, so that the server does not wait for its timeout."""
        request_type = request["msg_type"]
        if not request_type.endswith("_request") or self.session.has_replied_to(request):
            self.log.error("the handler of %s failed", request_type, exc_info=error)
            return
        entries = tracebacks.render_traceback(error, self.shell.compile)
        content = _describe_error(error, [entry.text for entry in entries])
        if request_type == "execute_request":
            content["execution_count"] = self.shell.execution_count
        reply_type = request_type.removesuffix("_request") + "_reply"
        self.session.send(self.shell_stream, reply_type, content, request)

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        # Discard replies that arrived too late for an earlier `input_request`.
        while self.stdin_socket.is_readable():
            comm_offers.receive_stdin_message(self)
        content = {"prompt": prompt, "password": password}
        self.session.send(self.stdin_socket, "input_request", content, parent)
        reply = None
        while reply is None:
            self.stdin_socket.wait_until_readable()
            reply = comm_offers.receive_stdin_message(self)
        value = str(reply["content"].get("value", ""))
        if value == "\N{END OF TRANSMISSION}":
            raise EOFError
        return value

    def warm_up(self) -> None:
        """Runs throwaway cells in the template, so that kernels share IPython's lazy imports."""
        with contextlib.redirect_stderr(io.StringIO()):
            for code in ("1+1", "display([0.5])", "import json\njson.loads('')", "1+"):
                self.shell.run_cell(code)
        history.prepare_for_cell(self.shell, "")
        # CPython specializes a function's bytecode during its first calls, which dirties its pages.
        for _ in range(_WARM_UP_CELL_COUNT):
            prefault_pages(self)
        del self.shell.user_ns["json"]
        history.clear_results(self.shell)

    def init_metadata(self, parent: dict[str, Any]) -> dict[str, Any]:
        # The server numbers cells, so that the numbering continues across a rollback.
        options = parent["metadata"].get("cellblock", {})
        self.shell.execution_count = options.get("execution_count", self.shell.execution_count)
        return {}

    def _publish_execute_input(self, code: str, parent: Any, execution_count: int) -> None:
        """Does nothing: the server sends `execute_input` to frontends itself."""

    def finish_metadata(self, parent: Any, metadata: Any, reply_content: Any) -> dict[str, Any]:
        replaced = self.packages.list_newly_replaced()
        return {"status": reply_content["status"], **({"replaced": replaced} if replaced else {})}

    async def do_execute(
        self,
        code: str,
        silent: bool,
        store_history: bool = True,
        user_expressions: dict[str, str] | None = None,
        allow_stdin: bool = False,
        *,
        cell_meta: dict[str, Any] | None = None,
        cell_id: str | None = None,
    ) -> dict[str, Any]:
        shell = self.shell
        reply: dict[str, Any] = {"status": "ok", "execution_count": shell.execution_count}
        if not silent:
            history.prepare_for_cell(shell, code)
        forget_missing_path_entries()
        with self._enter_cell(allow_stdin, (cell_meta or {}).get("cellblock", {})):
            try:
                interrupts.allow()
                options = {"cell_meta": cell_meta} if _ACCEPTS_CELL_META else {}
                result = shell.run_cell(code, store_history, silent, cell_id=cell_id, **options)
                error = result.error_before_exec
                if error is None:
                    error = result.error_in_exec
                requested = user_expressions if error is None else None
                reply["user_expressions"] = shell.user_expressions(requested) if requested else {}
                interrupts.defer()
            except KeyboardInterrupt as interrupt:
                interrupts.defer()
                error = interrupt
        if error is not None and not is_clean_exit(error):
            reply.update(_describe_error(error, shell._last_traceback or []))
        reply["payload"] = shell.payload_manager.read_payload()
        if reply["payload"]:
            shell.payload_manager.clear_payload()
        return reply

    @contextlib.contextmanager
    def _enter_cell(self, allow_stdin: bool, options: dict[str, Any]) -> Iterator[None]:
        """Applies a cell's own environment variables, adapter and standard input."""
        kernel_pid = os.getpid()
        previous_values = {name: os.environ.get(name) for name in options.get("env", ())}
        os.environ.update(options.get("env", {}))
        self._forward_input(allow_stdin)
        try:
            with self._load_adapter(options.get("adapter")):
                yield
        finally:
            streams.finish_cell()
            if os.getpid() != kernel_pid:
                os._exit(0)  # A child that the cell forked has reached the end of the cell.
            self._restore_input()
            self.shell.stop_script_thread()
            for name, value in previous_values.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def _load_adapter(self, adapter: str | None) -> Any:
        """Returns the context of an API's adapter module, which other APIs never import."""
        if adapter is None:
            return contextlib.nullcontext()
        return importlib.import_module(f"..{adapter}", __package__).enter_cell(self.shell)

    def _enter_debugger(self, *args: Any, **kwargs: Any) -> None:
        if not self._allow_stdin:
            raise StdinNotImplementedError(
                "breakpoint() was called, but this client does not support input requests."
            )
        from IPython.core.debugger import Pdb

        Pdb().set_trace(sys._getframe(1))


def build_kernel() -> Kernel:
    # Without debugpy, ipykernel creates no debugger, which would need threads of its own.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    import ipykernel.debugger  # noqa: F401

    del sys.modules["debugpy"]
    config = Config(
        {
            # An in-memory database needs no thread, and is written only when a magic queries it.
            "HistoryManager": {"hist_file": ":memory:"},
            # Jedi's first completion in each kernel takes seconds, and JupyterLab waits for it.
            "IPCompleter": {"use_jedi": False},
        }
    )
    log = logging.getLogger("cellblock.kernel")
    # Otherwise a cell that enables debug logging on the root logger would see every message.
    log.setLevel(logging.WARNING)
    # With a `user_ns`, `__main__` would be a proxy that dill and other libraries cannot handle.
    kernel: Kernel = Kernel.instance(config=config, session=Messenger(), log=log, user_ns=None)
    application = KernelApplication.instance(kernel=kernel, shell=kernel.shell)
    application.session = kernel.session
    for extension in application.default_extensions:
        kernel.shell.extension_manager.load_extension(extension)
    return kernel


def _describe_error(error: BaseException, traceback: list[str]) -> dict[str, Any]:
    return {
        "status": "error",
        "ename": type(error).__name__,
        "evalue": tracebacks.format_exception_value(error),
        "traceback": traceback,
    }


def _run_to_completion(result: object) -> None:
    """Most of ipykernel's handlers are coroutines, which never suspend in this kernel."""
    if inspect.iscoroutine(result):
        with contextlib.suppress(StopIteration):
            result.send(None)
