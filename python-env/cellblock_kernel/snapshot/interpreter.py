"""Captures and restores interpreter state that is not in the user namespace."""

import importlib
import linecache
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..kernel import source
from ..losses import Loss


class Setting(NamedTuple):
    """A module's global state. The first argument of both functions is the module."""

    capture: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]


def _get_changed_rc_params(matplotlib: Any) -> dict[str, Any]:
    # Bypass `RcParams.__getitem__`, which resolves the backend when that key is read.
    original = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        key: value
        for key, value in dict.items(matplotlib.rcParams)
        if key not in ("backend", "interactive") and value != original.get(key)
    }


def _get_changed_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    current = set(config._registered_options) - set(config._deprecated_options)
    values = {key: pandas.get_option(key) for key in sorted(current)}
    return {
        key: value
        for key, value in values.items()
        if value != config._registered_options[key].defval
    }


def _set_options(pandas: Any, options: dict[str, Any]) -> None:
    for key, value in options.items():
        pandas.set_option(key, value)


def _set_numpy_random(module: Any, state: dict[str, Any]) -> None:
    if type(module.get_bit_generator()).__name__ != state["bit_generator"]:
        module.set_bit_generator(getattr(module, state["bit_generator"])())
    module.set_state(state)


SETTINGS = {
    "random": Setting(
        lambda module: module.getstate(), lambda module, state: module.setstate(state)
    ),
    "numpy.random": Setting(lambda module: module.get_state(legacy=False), _set_numpy_random),
    "matplotlib": Setting(
        _get_changed_rc_params, lambda module, state: module.rcParams.update(state)
    ),
    "pandas": Setting(_get_changed_options, _set_options),
}


def capture_process(values: Iterable[Any], base: Mapping[str, str]) -> dict[str, Any]:
    environment: dict[str, str | None] = {name: None for name in base if name not in os.environ}
    environment |= {name: value for name, value in os.environ.items() if base.get(name) != value}
    try:
        working_directory = os.getcwd()
    except FileNotFoundError:
        working_directory = None
    return {
        "path": _get_added_path_entries(),
        "folder": working_directory,
        "home": base.get("HOME"),
        "environment": environment,
        "submodules": _list_submodules(values),
    }


def restore_process(saved: dict[str, Any]) -> list[Loss]:
    saved_home, home = saved.get("home"), os.environ.get("HOME", "")

    def relocate_path(path: str) -> str:
        """Without isolation, each session's workspace has a path of its own."""
        is_in_workspace = saved_home and f"{path}/".startswith(f"{saved_home}/")
        return home + path.removeprefix(saved_home or "") if is_in_workspace else path

    losses = []
    for name, value in saved["environment"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in saved["environment"]:
        time.tzset()
    front, back = saved["path"]
    entries = [*map(relocate_path, front), *sys.path, *map(relocate_path, back)]
    sys.path[:] = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
    # Import before and after `chdir`: a module may be in either working directory.
    missing = _import_modules(saved["submodules"])
    try:
        if saved["folder"] is not None:
            os.chdir(relocate_path(saved["folder"]))
    except OSError as error:
        losses.append(Loss("the working directory", f"{saved['folder']}: {error.strerror}"))
    for name in _import_modules(missing):
        # A package that is missing entirely is reported through its variable.
        if "." in name and name.partition(".")[0] in sys.modules:
            losses.append(Loss(name, "this module can no longer be imported"))
    return losses


def capture_shell(shell: Any) -> dict[str, Any]:
    sources = [
        [name, number, "".join(linecache.getlines(name))]
        for name, number in shell.compile._filename_map.items()
        if name in linecache.cache
    ]
    return {"execution_count": shell.execution_count, "sources": sources}


def restore_shell(shell: Any, saved: dict[str, Any]) -> None:
    shell.execution_count = saved["execution_count"]
    for name, number, text in saved["sources"]:
        shell.compile._filename_map[name] = number
        source.cache_source(name, text)


def _get_added_path_entries() -> tuple[list[str], list[str]]:
    """Returns the `sys.path` entries before and after the interpreter's own, which may change."""
    prefixes = tuple(
        f"{prefix}/{sys.platlibdir}/python" for prefix in (sys.base_prefix, sys.prefix)
    )
    entries = [os.fspath(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]
    first_index = next(
        (index for index, entry in enumerate(entries) if entry.startswith(prefixes)), 0
    )
    return entries[:first_index], [
        entry for entry in entries[first_index:] if not entry.startswith(prefixes)
    ]


def _list_submodules(values: Iterable[Any]) -> list[str]:
    """Lists the modules in `values` and their public submodules: `import a.b` binds only `a`."""
    module_names = {value.__name__ for value in values if type(value) is types.ModuleType}
    prefixes = tuple(f"{name}." for name in module_names)
    return [
        name
        for name, module in list(sys.modules.items())
        if (name in module_names or (name.startswith(prefixes) and "._" not in name))
        and type(module) is types.ModuleType
        and getattr(vars(module).get("__spec__"), "name", None) == name
    ]


def _import_modules(names: list[str]) -> list[str]:
    """Imports each of `names`, and returns the names whose import raised an exception."""
    failed = []
    for name in names:
        try:
            if name not in sys.modules:
                importlib.import_module(name)
        except Exception:
            failed.append(name)
    return failed
