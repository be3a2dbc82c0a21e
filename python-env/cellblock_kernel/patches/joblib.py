"""Divides the session's CPUs between joblib's workers.

joblib does so itself, unless it finds the thread-count variables set, as they are in a kernel.
"""

from collections.abc import Callable
from typing import Any

from .import_hooks import patch_on_import

_TESTED_VERSIONS = ("1.6",)


def register_patches(get_worker_environment: Callable[[int], dict[str, str]]) -> None:
    def divide_cpus_between_workers(backends: Any) -> None:
        prepare = backends.ParallelBackendBase._prepare_worker_env

        def prepare_worker_environment(backend: Any, n_jobs: int) -> Any:
            environment = prepare(backend, n_jobs)
            if backend.inner_max_num_threads is None:
                overrides = get_worker_environment(n_jobs)
                environment |= {name: overrides[name] for name in overrides.keys() & environment}
            return environment

        backends.ParallelBackendBase._prepare_worker_env = prepare_worker_environment

    patch_on_import("joblib._parallel_backends", divide_cpus_between_workers, _TESTED_VERSIONS)
