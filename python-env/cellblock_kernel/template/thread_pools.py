"""Sizes the thread pools of native libraries to the session's CPU limit."""

import os
import sys
from typing import Any

from ..patches import openblas

# Libraries read these when they load, and otherwise count the host's CPUs.
_CPU_COUNT_VARIABLES = ("LOKY_MAX_CPU_COUNT", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS")
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class ThreadPools:
    def __init__(self) -> None:
        self._cpu_count = 1
        # The environment variables that this object set. Any other value is the user's, and stays.
        self._managed_variables: dict[str, str] = {}
        # threadpoolctl's controllers for the loaded BLAS and OpenMP libraries.
        self._controllers: list[Any] | None = None
        self._openblas_variables: dict[str, openblas.PoolVariables | None] = {}
        self._module_count_at_resize: int | None = None
        # OpenBLAS starts its threads when it loads, and the template must be single-threaded.
        self._set_variable("OPENBLAS_NUM_THREADS", 1)

    def prepare_for_fork(self) -> None:
        """Runs in the template after its imports, so that no session repeats the library scan."""
        self._controllers = _find_controllers()
        for controller in self._controllers:
            self._openblas_variables[controller.filepath] = openblas.find_pool_variables(controller)
        # From here on, a value in one of these variables is the session's own.
        while self._managed_variables:
            os.environ.pop(self._managed_variables.popitem()[0], None)

    def resize(self, cpu_count: int) -> None:
        self._cpu_count = cpu_count
        for name in _CPU_COUNT_VARIABLES:
            self._set_variable(name, cpu_count)
        for name in _THREAD_COUNT_VARIABLES:
            self._set_variable(name, self._get_thread_count(name))

        # The scan takes milliseconds, and only an import can have loaded another library.
        has_new_modules = self._module_count_at_resize not in (None, len(sys.modules))
        if self._controllers is None or has_new_modules:
            self._controllers = _find_controllers()
        self._module_count_at_resize = len(sys.modules)

        for controller in self._controllers:
            prefix = "OMP" if controller.user_api == "openmp" else controller.internal_api.upper()
            thread_count = self._get_thread_count(f"{prefix}_NUM_THREADS")
            variables = self._openblas_variables.get(controller.filepath)
            if not (variables and variables.resize_if_stopped(thread_count)):
                controller.set_num_threads(thread_count)
        if pyarrow := sys.modules.get("pyarrow"):
            pyarrow.set_cpu_count(self._get_thread_count("OMP_NUM_THREADS"))

    def get_worker_environment(self, worker_count: int) -> dict[str, str]:
        """Returns one worker's share of the CPUs, in each variable that the user has not set."""
        share = str(max(self._cpu_count // worker_count, 1))
        managed = self._managed_variables.items()
        return {name: share for name, value in managed if os.environ.get(name) == value}

    def _set_variable(self, name: str, value: int) -> None:
        if os.environ.get(name) in (None, self._managed_variables.get(name)):
            os.environ[name] = self._managed_variables[name] = str(value)

    def _get_thread_count(self, variable: str) -> int:
        """Returns the user's value of `variable` or of OMP_NUM_THREADS, or else the CPU count."""
        for name in (variable, "OMP_NUM_THREADS"):
            value = os.environ.get(name, "")
            if value != self._managed_variables.get(name) and value.isdecimal() and int(value) > 0:
                return int(value)
        return self._cpu_count


def _find_controllers() -> list[Any]:
    if "numpy" not in sys.modules:
        return []
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)


thread_pools = ThreadPools()
