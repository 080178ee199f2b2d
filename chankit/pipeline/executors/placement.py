"""Calling a stage's function somewhere else.

Each worker has one call in flight, and waits for it as for any chankit event.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from chankit._core.caller import shielded
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.executors.work import Remote, Work, remote_by

Function = Callable[[Any], Any]


class _Default(int):
    """It is 1, but can be told from a 1 that the user gave."""


DEFAULT_WORKERS: Final[int] = _Default(1)


def default_workers(executor: Any) -> int:
    return int(executor.workers) if _is_pool(executor) else 1


def check(executor: object, awaits: bool, has_resource: bool) -> None:
    if executor != "processes" and not isinstance(executor, Executor) and not _is_client(executor):
        kind = ValueError if isinstance(executor, str) else TypeError
        raise kind(f"executor must be 'processes', an Executor or a Dask client, not {executor!r}")
    if awaits:
        raise TypeError("an async function runs on an event loop, and takes no executor")
    if has_resource and not is_ours(executor):
        raise TypeError(
            "resource needs workers that chankit keeps: give no executor, 'processes' or a "
            f"ProcessPool, not a {type(executor).__name__}"
        )


def is_ours(executor: object) -> bool:
    return executor == "processes" or _is_pool(executor)


def may_seed_globals(executor: object) -> bool:
    """Threads, a Dask worker's too, share their global generators with others' calls."""
    return not (executor is None or _is_dask(executor) or isinstance(executor, ThreadPoolExecutor))


class Placement:
    """A stage's function in its executor, for one run.

    The first of the stage's workers to come puts it there, and the last to leave takes it away.
    """

    def __init__(self, executor: Any, work: Work, station: Station) -> None:
        self._place = functools.partial(_place, executor, work, station)
        self._lock = threading.Lock()  # never held through a chankit call
        self._users = 0
        self._removal = ExitStack()

    def __enter__(self) -> Remote:
        with self._lock:
            if not self._users:
                self._call = self._removal.enter_context(self._place())
            self._users += 1
            return self._call

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            removal = self._removal.pop_all()
            del self._call
        with shielded():
            removal.close()


@contextmanager
def _place(executor: Any, work: Work, station: Station) -> Iterator[Remote]:
    """Entering must not wait in chankit."""
    if is_ours(executor):
        from chankit.pipeline.executors import processes

        if executor == "processes":
            placed = processes.in_own_pool(work, station)
        else:
            placed = processes.in_pool(executor, work)
        with placed as call:
            yield call
    elif _is_dask(executor):
        from chankit.pipeline.executors import dask

        with dask.submitting(executor, work.fn) as submit:
            yield remote_by(submit)
    elif _has_our_threads(executor):
        yield remote_by(lambda item: executor.submit(contextvars.copy_context().run, work.fn, item))
    else:
        yield remote_by(functools.partial(executor.submit, work.fn))


def _is_pool(executor: object) -> bool:
    return _is_loaded_instance(executor, "chankit.processes.pool", "ProcessPool")


def _has_our_threads(executor: object) -> bool:
    apart = _is_loaded_instance(
        executor, "concurrent.futures.interpreter", "InterpreterPoolExecutor"
    )
    return isinstance(executor, ThreadPoolExecutor) and not apart


def _is_loaded_instance(executor: object, module: str, name: str) -> bool:
    # Whoever has one has imported its module, which other pipelines need not pay for.
    return isinstance(executor, getattr(sys.modules.get(module), name, ()))


def _is_dask(executor: object) -> bool:
    is_its_executor = _is_loaded_instance(executor, "distributed.cfexecutor", "ClientExecutor")
    return is_its_executor or _is_client(executor)


def _is_client(executor: object) -> bool:
    return hasattr(executor, "get_executor")
