"""Checkpoints: frozen copies of the kernel, taken between cells, from which a new kernel is thawed.

The native library (`native`) copies the memory, the threads and the descriptors. This package deals
with what lies outside the process:

- `capture` flushes `writers` and lists `children`, then takes the checkpoint.
- `thaw` runs in the new kernel. It closes the `files` and `databases` that have changed, reopens
  `duckdb` files, restarts process `pools`, reseeds OpenSSL, and names the variables concerned
  (`holders`).
- `activity` tells whether the kernel has changed since its checkpoint.
- `external` names what an image of the kernel would not hold.
"""

from .activity import BackgroundActivity
from .capture import take_checkpoint
from .external import list_external_resources
from .native import load_image
from .selector import avoid_epoll_if_opaque
from .thaw import Thaw, repair_process
from .threads import list_threads

__all__ = [
    "BackgroundActivity",
    "Thaw",
    "avoid_epoll_if_opaque",
    "list_external_resources",
    "list_threads",
    "load_image",
    "repair_process",
    "take_checkpoint",
]
