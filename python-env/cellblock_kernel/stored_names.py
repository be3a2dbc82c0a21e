"""Resolves the module paths that format-1 snapshots use for this package's classes and functions.

A variable such as `get_ipython().display_formatter` or `image.show` is pickled with a reference to
the module that defined it when the snapshot was written.
"""

import sys
import types

from IPython.display import display

from .kernel import source, zmqshell
from .patches import ipython


def register_aliases() -> None:
    charts = types.ModuleType(f"{__package__}.charts")
    vars(charts)["_display"] = display
    aliases = {"charts": charts, "shortcuts": ipython, "source": source, "zmqshell": zmqshell}
    for name, module in aliases.items():
        sys.modules[f"{__package__}.{name}"] = module
