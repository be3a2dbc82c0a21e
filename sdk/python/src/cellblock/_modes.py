"""Derives the blocking and the asynchronous classes from one definition of each method.

Each method is a coroutine on a base class that both inherit. In a blocking class, nothing that the
coroutine awaits ever suspends, so one `send` completes it without a thread or event loop.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    ParamSpec,
    TypeVar,
    overload,
)

P = ParamSpec("P")
T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    coroutine.close()
    raise RuntimeError("a blocking call awaited something that needs an event loop")


def iterate_blocking(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = run_blocking(anext(items))
            except StopAsyncIteration:
                return
            yield item
    finally:
        run_blocking(items.aclose())


class Blocking:
    """Replaces each operation that a subclass inherits with a function that blocks."""

    _is_blocking: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if method in _OPERATIONS:
                setattr(cls, name, _wrap_blocking(method))


class Asynchronous:
    """Keeps the inherited operations as coroutine functions."""

    _is_blocking: ClassVar[bool] = False


def _wrap_blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    run: Callable[[Any], Any] = (
        iterate_blocking if inspect.isasyncgenfunction(method) else run_blocking
    )

    @functools.wraps(method)
    def blocking(*arguments: Any, **options: Any) -> Any:
        return run(method(*arguments, **options))

    return blocking


_OPERATIONS: set[Callable[..., Any]] = set()

if TYPE_CHECKING:
    # A type checker sees descriptors that select a signature by the instance's class. A shared base
    # class matches neither overload, so it cannot call an operation by mistake and must await
    # private coroutines instead.

    class operation(Generic[P, T]):
        def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]): ...
        @overload
        def __get__(self, instance: Blocking, owner: Any) -> Callable[P, T]: ...
        @overload
        def __get__(
            self, instance: Asynchronous, owner: Any
        ) -> Callable[P, Coroutine[Any, Any, T]]: ...
        @overload
        def __get__(self, instance: None, owner: Any) -> Callable[..., Any]: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...

    class streaming(Generic[P, T]):
        def __init__(self, method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]]): ...
        @overload
        def __get__(
            self, instance: Blocking, owner: Any
        ) -> Callable[P, Generator[T, None, None]]: ...
        @overload
        def __get__(
            self, instance: Asynchronous, owner: Any
        ) -> Callable[P, AsyncGenerator[T, None]]: ...
        @overload
        def __get__(self, instance: None, owner: Any) -> Callable[..., Any]: ...
        def __get__(self, instance: Any, owner: Any) -> Any: ...

else:

    def operation(method):
        _OPERATIONS.add(method)
        return method

    streaming = operation


async def invoke_callback(callback: Callable[..., object] | None, *arguments: object) -> None:
    """Calls `callback` if it is set. In an asynchronous class it may be a coroutine function."""
    if callback is not None and inspect.isawaitable(result := callback(*arguments)):
        await result
