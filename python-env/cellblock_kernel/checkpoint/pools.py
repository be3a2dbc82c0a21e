"""Restarts process pools, whose workers ended with the kernel.

A pool's own threads are thawed, find the workers gone, and fail the unfinished tasks. None of these
libraries offers a way to use a pool after that, so this sets their private attributes.
"""

import contextlib
import os
import sys
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

from ..losses import Loss
from .holders import Holders

_LOKY = "joblib.externals.loky"
_STANDARD_EXECUTORS = "concurrent.futures.process"
_EXECUTOR_MODULES = (_STANDARD_EXECUTORS, f"{_LOKY}.process_executor")
_STOPPED = "its worker processes ended with the kernel"
_THREAD_JOIN_TIMEOUT_S = 5
_LOCK_TIMEOUT_S = 1


class PoolState(NamedTuple):
    """What the pools' threads change as soon as they are thawed."""

    worker_pids: set[int]
    futures: list[Any]
    """The executors' unfinished tasks."""
    pools: list[Any]
    """Each `multiprocessing.Pool` that has worker processes."""


def capture_pool_state() -> PoolState:
    state = PoolState(set(), [], [])
    # Another library version, or a thread that changes a collection, must not prevent a checkpoint.
    with contextlib.suppress(AttributeError, RuntimeError):
        state.pools.extend(_list_multiprocessing_pools())
        state.worker_pids.update(worker.pid for pool in state.pools for worker in pool._pool)
        for name in _EXECUTOR_MODULES:
            for thread in list(getattr(sys.modules.get(name), "_threads_wakeups", ())):
                state.worker_pids.update(thread.processes)
                items = list(thread.pending_work_items.values())
                state.futures.extend(item.future for item in items)
    if server := _get_fork_server():
        state.worker_pids.add(server._forkserver_pid)
    return state


def stop_replacing_workers(state: PoolState) -> None:
    """Call it first after a thaw, before a pool's thread finds its workers gone."""
    for pool in state.pools:
        pool._result_handler._state = pool._worker_handler._state = "TERMINATE"


def _list_multiprocessing_pools() -> list[Any]:
    if (module := sys.modules.get("multiprocessing.pool")) is None:
        return []
    finalizers = list(module.util._finalizer_registry.values())
    owners = [each._weakref() for each in finalizers if getattr(each, "_weakref", None)]
    return [
        owner
        for owner in owners
        if issubclass(type(owner), module.Pool) and not isinstance(owner, module.ThreadPool)
    ]


def list_tracker_descriptors() -> list[int]:
    """A resource tracker deletes the session's shared memory when its last client disconnects."""
    return [tracker._fd for tracker in _list_trackers()]


def _list_trackers() -> list[Any]:
    names = ("multiprocessing.resource_tracker", f"{_LOKY}.backend.resource_tracker")
    trackers = [getattr(sys.modules.get(name), "_resource_tracker", None) for name in names]
    return [tracker for tracker in trackers if getattr(tracker, "_fd", None) is not None]


def _get_fork_server() -> Any:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return server if getattr(server, "_forkserver_pid", None) is not None else None


class ProcessPools:
    def __init__(self, holders: Holders, pool_state: PoolState) -> None:
        self._holders = holders
        self._pool_state = pool_state

    def reset_helpers(self) -> list[Loss]:
        """The resource trackers and the fork server start again when they are next needed."""
        for tracker in _list_trackers():
            os.close(tracker._fd)
            tracker._fd = tracker._pid = None
        if server := _get_fork_server():
            os.close(server._forkserver_alive_fd)
            server._forkserver_pid = server._forkserver_alive_fd = None
        return []

    def restart_executors(self) -> list[Loss]:
        """joblib replaces a broken executor by itself. A standard one is initialized again."""
        names = self._holders.find_names(self._pool_state.futures)
        losses = [Loss(name, _STOPPED) for name in names]
        for executor in self._list_executors():
            if (thread := executor._executor_manager_thread) is None:
                continue
            thread.join(_THREAD_JOIN_TIMEOUT_S)
            module = sys.modules.get(_STANDARD_EXECUTORS)
            if module is not None and isinstance(executor, module.ProcessPoolExecutor):
                module.ProcessPoolExecutor.__init__(
                    executor,
                    executor._max_workers,
                    executor._mp_context,
                    executor._initializer,
                    executor._initargs,
                    max_tasks_per_child=executor._max_tasks_per_child,
                )
            else:
                losses += [Loss(name, _STOPPED) for name in self._holders.find_names([executor])]
        return losses

    def stop_multiprocessing_pools(self) -> list[Loss]:
        """A dead worker still holds the lock of the task queue, so new workers would hang."""
        losses = []
        for pool in self._pool_state.pools:
            if pool._state == "RUN" or pool._cache:
                held = [pool, *pool._cache.values()]
                losses += self._holders.create_losses(held, "a multiprocessing pool", _STOPPED)
            pool._terminate.cancel()
            pool._state = "TERMINATE"
            pool._change_notifier.put(None)
            pool._worker_handler.join(_THREAD_JOIN_TIMEOUT_S)
            for worker in pool._pool:
                worker.kill()
            # The pool's threads exit through these queues, and a dead worker may hold the lock.
            pool._outqueue._wlock.acquire(timeout=_LOCK_TIMEOUT_S)
            pool._outqueue._wlock.release()
            pool._taskqueue.put(None)
            for result in list(pool._cache.values()):
                _fail_pool_result(result)
            pool._cache.clear()
        return losses

    def _list_executors(self) -> list[Any]:
        find_instances = self._holders.find_instances
        return [
            each
            for name in _EXECUTOR_MODULES
            for each in find_instances(name, "ProcessPoolExecutor")
        ]


def _fail_pool_result(result: Any) -> None:
    error = BrokenExecutor(_STOPPED)
    if hasattr(result, "_event"):
        result._success, result._value = False, error
        result._event.set()
    else:  # The iterator that `imap` returns.
        result._items.append((False, error))
        result._length = result._index
