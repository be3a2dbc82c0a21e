"""Applies a session's settings to its kernel process."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from .thread_pools import thread_pools


class SessionConfiguration:
    def __init__(self) -> None:
        self.base_environment: dict[str, str] = {}
        """The variables that the server set. A snapshot omits them: they may hold secrets."""
        self._env: dict[str, str] = {}
        self._args: list[str] | None = None
        self._cpu_count: int | None = None

    def apply(self, env: dict[str, str], args: list[str], cpus: int, cwd: str | None) -> None:
        """Handles the `configure` control request: at startup, after a thaw, and on a change.

        Only settings that differ from the last request's are applied, so what cells have set stays.
        """
        is_startup = self._args is None
        self.base_environment = {**(self.base_environment or os.environ), **env}
        for name in self._env.keys() - env.keys():
            os.environ.pop(name, None)
            del self.base_environment[name]
        if changed := dict(env.items() - self._env.items()):
            os.environ.update(changed)
            time.tzset()
        if cpus != self._cpu_count or any(name.endswith("_NUM_THREADS") for name in changed):
            thread_pools.resize(cpus)
        if args != self._args:
            sys.argv[1:] = args
        self._env, self._args, self._cpu_count = env, args, cpus
        if cwd is not None:
            os.chdir(cwd)
        if is_startup:
            _reset_template_state()


def _reset_template_state() -> None:
    """Replaces the state that a kernel must not share with the template that it was forked from."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(memoryview(os.urandom(32)).cast("I").tolist())
    shell: Any = get_ipython()
    shell.starting_dir = os.getcwd()
    shell.history_manager.dir_hist[:] = [Path(shell.starting_dir)]
