"""Loads a session's `matplotlibrc`, which did not exist when the template imported matplotlib.

It uses public names only, and was tested with matplotlib 3.11.
"""

from typing import Any

from ..import_hooks import patch_on_import

# As in a stock kernel, the kernel decides these.
_IGNORED_KEYS = ("backend", "interactive")


def register_patches(shell: Any) -> None:
    def watch_for_rc_file(matplotlib: Any) -> None:
        initial_path = matplotlib.matplotlib_fname()

        def load_new_rc_file(_info: object) -> None:
            if (path := matplotlib.matplotlib_fname()) != initial_path:
                # matplotlib reads one file, once.
                shell.events.unregister("pre_run_cell", load_new_rc_file)
                _load_rc_file(matplotlib, path)

        shell.events.register("pre_run_cell", load_new_rc_file)

    patch_on_import("matplotlib", watch_for_rc_file)


def _load_rc_file(matplotlib: Any, path: str) -> None:
    current, original = matplotlib.rcParams, matplotlib.rcParamsOrig
    for key, value in matplotlib.rc_params_from_file(path, use_default_template=False).items():
        if key not in _IGNORED_KEYS:
            # A value that a cell has set takes precedence over the file.
            if current[key] == original[key]:
                current[key] = value
            original[key] = value
