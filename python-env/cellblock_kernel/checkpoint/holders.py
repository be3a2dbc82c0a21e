"""Finds the session's objects by type, and the variables that hold them."""

import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, Literal

from ..losses import Loss

# The search for holders is bounded: what lies beyond it is named by description instead.
_MAX_DEPTH = 7
_MAX_OBJECTS_PER_VARIABLE = 500
_MAX_OBJECTS = 30_000
_OPAQUE_TYPES = (type, types.ModuleType, types.FunctionType, types.CodeType, str, bytes, int, float)

# These are repaired or named as a whole, so their inner pipes and locks are of no interest.
_OPAQUE_CLASSES = (
    ("concurrent.futures", "Executor"),
    ("multiprocessing.pool", "Pool"),
    ("multiprocessing.process", "BaseProcess"),
    ("threading", "Thread"),
)


def _filter_instances(objects: Iterable[Any], module: str, name: str) -> list[Any]:
    """The instances of a class among `objects`, without importing it or running their code."""
    expected_type = getattr(sys.modules.get(module), name, None)
    if expected_type is None:
        return []
    type_ids, unvisited = set(), [expected_type]
    while unvisited:
        member = unvisited.pop()
        type_ids.add(id(member))
        unvisited += type.__subclasses__(member)
    return [each for each in objects if id(type(each)) in type_ids]


class Holders:
    """One thaw's view of the session. Each search is made when it is first needed."""

    def __init__(self) -> None:
        self._namespace = vars(sys.modules["__main__"])
        self._opaque_classes = tuple(
            getattr(sys.modules[module], name)
            for module, name in _OPAQUE_CLASSES
            if module in sys.modules
        )

    def find_instances(self, module: str, name: str) -> list[Any]:
        if module not in sys.modules:
            return []
        samples = [group[0] for group in self._by_type.values()]
        matches = _filter_instances(samples, module, name)
        return [each for sample in matches for each in self._by_type[id(type(sample))]]

    def find_reachable_instances(self, module: str, name: str) -> list[Any]:
        """For a class that the garbage collector does not track. Searches the variables only."""
        objects = {
            key: each for reached in self._reachable.values() for key, each in reached.items()
        }
        return _filter_instances(objects.values(), module, name)

    def forget_instances(self) -> None:
        """Call it when done: the results refer to this object, a cycle that keeps all alive."""
        vars(self).pop("_by_type", None)
        vars(self).pop("_reachable", None)

    def find_names(self, held: Iterable[object]) -> list[str]:
        """The variables through which any of the objects is reached."""
        return sorted({name for each in held for name in self._names.get(id(each), ())})

    def create_losses(
        self,
        held: Collection[object],
        description: str,
        reason: str,
        outcome: Literal["lost", "changed"] = "lost",
    ) -> list[Loss]:
        """A loss for each variable that holds one of the objects, or one under `description`."""
        names = self.find_names(held) or [description]
        return [Loss(name, reason, outcome) for name in names]

    @functools.cached_property
    def _by_type(self) -> dict[int, list[Any]]:
        objects = gc.get_objects()  # First, or the groups would hold themselves and never be freed.
        groups = defaultdict(list)
        for each in objects:
            groups[id(type(each))].append(each)
        return groups

    @functools.cached_property
    def _names(self) -> dict[int, list[str]]:
        names = defaultdict(list)
        for name, reached in self._reachable.items():
            for identity in reached:
                names[identity].append(name)
        return names

    @functools.cached_property
    def _reachable(self) -> dict[str, dict[int, Any]]:
        """For each variable, the objects that it refers to, by id."""
        reachable, visited_count = {}, 0
        for name, value in list(self._namespace.items()):
            if type(name) is str and not name.startswith("__") and not self._is_ipython_name(name):
                depth = _MAX_DEPTH if visited_count < _MAX_OBJECTS else 1
                reachable[name] = self._find_reachable(value, depth)
                visited_count += len(reachable[name])
        return reachable

    @staticmethod
    def _is_ipython_name(name: str) -> bool:
        history = name.startswith("_") and (name[1:].isdigit() or name in ("_", "_oh"))
        return history or name in ("In", "Out", "exit", "quit", "get_ipython")

    def _find_reachable(self, value: object, depth: int) -> dict[int, Any]:
        reached: dict[int, Any] = {id(self._namespace): None}
        level = [value]
        for _ in range(depth):
            next_level = []
            for each in level[: _MAX_OBJECTS_PER_VARIABLE - len(reached)]:
                kind = type(each)
                if id(each) in reached or issubclass(kind, _OPAQUE_TYPES):
                    continue
                reached[id(each)] = each
                if not _is_large(each) and not issubclass(kind, self._opaque_classes):
                    next_level += gc.get_referents(each)
            level = next_level
        return reached


def _is_large(value: Any) -> bool:
    for container in (list, tuple, dict, set, frozenset):
        if issubclass(type(value), container):
            return container.__len__(value) > _MAX_OBJECTS_PER_VARIABLE
    return False
