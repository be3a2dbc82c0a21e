"""Applies a patch right after its module is imported, so that patching never loads a library.

Every Python process in a session imports this module, so it imports only `sys`.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Patch = Callable[[Any], object]

# For each module name, its patches and the versions that each is limited to.
_patches: dict[str, dict[Patch, Sequence[str] | None]] = {}

skipped_patches: list[str] = []
"""The names of the patches that were skipped because of their library's version."""


def patch_on_import(module_name: str, patch: Patch, versions: Sequence[str] | None = None) -> None:
    """Calls `patch(module)` now if the module is loaded, and after each later import of it.

    `versions` limits the patch to those `MAJOR.MINOR` versions of the module's top-level package.
    """
    if not _patches:
        sys.meta_path.insert(0, _PatchingFinder())
    patches = _patches.setdefault(module_name, {})
    if patch in patches:
        return
    patches[patch] = versions
    if module := sys.modules.get(module_name):
        _apply_patch(patch, versions, module)


def is_tested_version(module_name: str, versions: Sequence[str]) -> bool:
    """Whether the loaded top-level package of `module_name` has one of these `MAJOR.MINOR`s."""
    package = sys.modules.get(module_name.partition(".")[0])
    return ".".join(str(getattr(package, "__version__", "")).split(".")[:2]) in versions


def _apply_patch(patch: Patch, versions: Sequence[str] | None, module: ModuleType) -> None:
    try:
        if versions is None or is_tested_version(module.__name__, versions):
            patch(module)
        else:
            skipped_patches.append(f"{patch.__module__}.{patch.__name__}")
    except Exception as error:
        # A session may install any version of the library, and it must still import.
        print(f"Cellblock could not patch {module.__name__}: {error!r}", file=sys.stderr)


class _PatchingFinder:
    """Delegates to the other finders, then wraps the loader of a module that has patches."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _patches:
            return None
        # Only the later finders: an earlier one that also wraps loaders may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _PatchingLoader:
    """A proxy for a module's loader. It restores the original before the module executes."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for patch, versions in _patches[self._spec.name].items():
            _apply_patch(patch, versions, module)
