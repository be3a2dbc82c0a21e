"""ipykernel's shell, adapted to a jail with a memory limit and no terminal.

Libraries detect a notebook by the names of this module and of its class.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import threading
import warnings
from typing import Any

from ipykernel import zmqshell
from IPython.core.error import UsageError
from IPython.core.profiledir import ProfileDir
from traitlets import Type

from ..patches import ipython as ipython_patches
from . import commands, history, streams, tracebacks

_PROFILE_DIRECTORY = os.path.join(os.environ.get("TMPDIR", "/tmp"), ".ipython")


def is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


class _LazyProfileDir(ProfileDir):
    """Is created only when a magic stores something, since the template has no writable path."""

    location: Any = _PROFILE_DIRECTORY


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    displayhook_class = Type(history.ResultHook)
    displayhook: Any

    def init_ipython_dir(self, ipython_dir: Any) -> None:
        self.ipython_dir = _PROFILE_DIRECTORY

    def init_profile_dir(self, profile_dir: Any) -> None:
        self.profile_dir = _LazyProfileDir()

    def init_environment(self) -> None:
        """Does nothing: the server sets the environment, and commands need not print colours."""

    def init_display_formatter(self) -> None:
        self.display_formatter = ipython_patches.DisplayFormatter(parent=self)
        self.configurables.append(self.display_formatter)

    def should_run_async(self, raw_cell: str, **options: Any) -> bool:
        # The stock method compiles the cell.
        cell = options.get("transformed_cell")
        may_await = cell is None or "await" in cell or "async" in cell
        return may_await and super().should_run_async(raw_cell, **options)

    def enable_gui(self, gui: Any = None) -> None:
        """Does nothing: a jail has no display, so no GUI event loop can run."""

    def init_magics(self) -> None:
        super().init_magics()
        warnings.filterwarnings("ignore", message="To exit: use 'exit'")
        # The stock magics always advise a restart; the server sends a notice when one is needed.
        self.register_magic_function(self._run_pip, "line", "pip")
        self.register_magic_function(self._run_uv, "line", "uv")

    def _run_pip(self, line: str) -> None:
        """Run the pip package manager within the current kernel."""
        self.system(f"{shlex.quote(sys.executable)} -m pip {line}")

    def _run_uv(self, line: str) -> None:
        """Run the uv package manager within the current kernel."""
        self.system(f"uv {line}")

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)

    def _tee(self, channel: str) -> Any:
        # The stock shell keeps every print for the life of the kernel.
        return contextlib.nullcontext()

    def _format_exception_for_storage(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # The stock shell renders every traceback a second time and keeps it.
        return {}

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception() or getattr(sys, "last_value", None)
        if is_clean_exit(error):
            return
        # IPython renders syntax and usage errors, and whatever `%xmode` or the exception asks for.
        is_default_mode = self.InteractiveTB.mode == "Context" and not self.call_pdb
        is_special = isinstance(error, SyntaxError | UsageError | None)
        if is_default_mode and not is_special and not hasattr(type(error), "_render_traceback_"):
            error_type, error, _ = self._get_exc_info(exc_tuple)
            entries = tracebacks.render_traceback(error, self.compile)
            texts, descriptions = map(list, zip(*entries, strict=True))
            self._showtraceback(error_type, error, texts, descriptions)
        else:
            super().showtraceback(exc_tuple, *args, **kwargs)

    def _showtraceback(
        self, etype: Any, evalue: Any, stb: list[str], descriptions: list[Any] | None = None
    ) -> None:
        # The server fails a cell that sends an `error` message.
        if not self._should_send_error(evalue):
            print(*stb, sep="\n", file=sys.stderr)
            return
        streams.flush()
        value = tracebacks.format_exception_value(evalue)
        content = {"ename": etype.__name__, "evalue": value, "traceback": stb}
        # Not in the content, which JupyterLab copies into the notebook file.
        metadata = descriptions and {"cellblock": {"traceback": descriptions}}
        hook = self.displayhook
        hook.session.send(hook.pub_socket, "error", content, hook.parent_header, metadata=metadata)
        self._last_traceback = stb

    def _should_send_error(self, error: Any) -> bool:
        """False for an exception that was only reported, while the cell's code continued."""
        request_type = self.kernel.current_request_type
        if request_type is None or threading.current_thread() is not threading.main_thread():
            return False  # A thread or a background task raised it.
        if request_type != "execute_request" or isinstance(error, SyntaxError):
            return True
        traceback = getattr(error, "__traceback__", None)
        if traceback is None or error is not sys.exception():
            # `%tb` repeats an old exception; an input transformer's is shown after its handler.
            return self.displayhook.exec_result is None
        # The outermost frame of a traceback is the one that caught the exception.
        handler = traceback.tb_frame
        module = str(handler.f_globals.get("__name__"))
        if module == "IPython.core.formatters":
            # The cell's value has no representation at all if its `__repr__` fails.
            format_type = getattr(handler.f_locals.get("self"), "format_type", None)
            return (
                format_type == "text/plain" and getattr(self.displayhook, "msg", None) is not None
            )
        return module.startswith("IPython.") and module != "IPython.core.events"

    def system(self, cmd: str) -> None:
        exit_code = commands.run_shell_command(self.var_expand(cmd, depth=1))
        self.push({"_exit_code": exit_code}, interactive=False)
        if exit_code and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(exit_code, cmd)

    def stop_script_thread(self) -> None:
        """Ends the event loop thread that `%%bash` and the other script magics leave running.

        Otherwise the server would check for background activity before every later cell, and a
        pickle would report the thread as lost.
        """
        scripts = self.magics_manager.registry.get("ScriptMagics")
        if getattr(scripts, "event_loop", None) is not None and not scripts.bg_processes:
            scripts._event_loop_finalizer()
            scripts.event_loop = None
