"""Loads the remaining records of a snapshot in which some objects fail to unpickle.

The records share a memo, so one cannot be skipped: a later record may refer to any object in it.
This unpickler substitutes a placeholder for each failed object and records the members of every
container, so that each object that contains a placeholder, directly or not, can be omitted.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from .failures import describe_error

_TO_MARK = -1

# How many stack items each opcode pops to construct an object, or to mutate the one below them.
_CONSTRUCTING_OPCODES = {
    **dict.fromkeys((pickle.STACK_GLOBAL, pickle.REDUCE, pickle.NEWOBJ, pickle.TUPLE2), 2),
    **dict.fromkeys((pickle.NEWOBJ_EX, pickle.TUPLE3), 3),
    **dict.fromkeys((pickle.TUPLE, pickle.FROZENSET), _TO_MARK),
    pickle.TUPLE1: 1,
}
_MUTATING_OPCODES = {
    # POP discards the result of a call that set the state of the object below.
    **dict.fromkeys((pickle.BUILD, pickle.APPEND, pickle.POP), 1),
    **dict.fromkeys((pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS), _TO_MARK),
    pickle.SETITEM: 2,
}
_ATOMIC_TYPES = (str, bytes, int, float, bool, type(None))


class _Placeholder:
    """Replaces an object whose construction failed."""


def _wrap_opcode_handler(opcode: bytes, count: int, constructs: bool) -> Callable[[Any], None]:
    base_handler: Any = pickle._Unpickler.dispatch[opcode[0]]

    def handle_opcode(self: Any) -> None:
        pops_to_mark = count == _TO_MARK
        operands = self.stack[:] if pops_to_mark else self.stack[-count:]
        target_stack = self.metastack[-1] if pops_to_mark else self.stack
        height, mark_count = (
            len(target_stack) - (0 if pops_to_mark else count),
            len(self.metastack) - pops_to_mark,
        )
        if not constructs and height == 0:
            base_handler(self)
            return
        inputs = operands if constructs else [target_stack[height - 1], *operands]
        reason = next(filter(None, map(self.get_error, inputs)), None)
        if reason is None:
            try:
                base_handler(self)
            except BaseException as error:
                reason = describe_error(error)
        if reason is not None:
            del self.metastack[mark_count:], target_stack[height:]
            self.stack, self.append = target_stack, target_stack.append
            if constructs:
                target_stack.append(_Placeholder())
            self.mark_incomplete(target_stack[-1], reason)
        self.record_members(target_stack[-1], operands)

    return handle_opcode


class PartialUnpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        **{
            code[0]: _wrap_opcode_handler(code, count, constructs=True)
            for code, count in _CONSTRUCTING_OPCODES.items()
        },
        **{
            code[0]: _wrap_opcode_handler(code, count, constructs=False)
            for code, count in _MUTATING_OPCODES.items()
        },
    }

    def __init__(self, file: Any, buffers: list[memoryview]) -> None:
        super().__init__(file, buffers=buffers)
        self._errors: dict[int, str] = {}
        self._containers: dict[int, list[object]] = defaultdict(list)
        self._references: list[object] = []  # Prevents the reuse of an `id`.

    def get_error(self, value: object) -> str | None:
        """Returns why `value` is incomplete, or `None` if it loaded."""
        return self._errors.get(id(value))

    def mark_incomplete(self, value: object, reason: str) -> None:
        unvisited = [value]
        while unvisited:
            current = unvisited.pop()
            if id(current) not in self._errors and type(current) not in _ATOMIC_TYPES:
                self._errors[id(current)] = reason
                self._references.append(current)
                unvisited += self._containers.pop(id(current), ())

    def record_members(self, container: object, operands: list[object]) -> None:
        for operand in operands:
            if type(operand) not in _ATOMIC_TYPES:
                self._containers[id(operand)].append(container)
                self._references.append(operand)

    def release(self) -> None:
        vars(self).clear()
