"""The entry point of the template, and of a kernel that starts without a template."""

import gc
import importlib
import sys

from . import stored_names
from .kernel import streams
from .kernel.ipkernel import build_kernel
from .patches.registry import register_patches
from .service import Service
from .template.forking import serve_forks
from .template.thread_pools import thread_pools
from .template.warm_up import warm_up_libraries


def main() -> None:
    """Runs as `kernel`, or as `template MODULE...`, which forks each kernel after its imports."""
    role, *preloads = sys.argv[1:]
    sys.argv[:] = ["cell"]
    streams.install()
    kernel = build_kernel()
    register_patches(kernel.shell, thread_pools.get_worker_environment)
    stored_names.register_aliases()
    service = Service(kernel)
    if role == "template":
        for name in preloads:
            importlib.import_module(name)
        warm_up_libraries(kernel.shell)
        thread_pools.prepare_for_fork()
        kernel.warm_up()
        # A collection writes to every object it visits, which would unshare the template's pages.
        gc.collect()
        gc.freeze()
        serve_forks()
    service.run()
