"""Calling a stage's function somewhere else.

Each worker has one call in flight, and waits for it as for any chankit event.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from chankit._core.futures import latch_of
from chankit.tasks.cancellation import shielded

Function = Callable[[Any], Any]


class _Default(int):
    """It is 1, but can be told from a 1 that the user gave."""


DEFAULT_WORKERS: Final[int] = _Default(1)


def default_workers(executor: Any) -> int:
    return int(executor.workers) if _is_pool(executor) else 1


def check(executor: object, awaits: bool) -> None:
    if executor != "processes" and not (isinstance(executor, Executor) or _is_client(executor)):
        kind = ValueError if isinstance(executor, str) else TypeError
        raise kind(f"executor must be 'processes', an Executor or a Dask client, not {executor!r}")
    if awaits:
        raise TypeError("an async function runs on an event loop, and takes no executor")


class Placement:
    """A stage's function in its executor, for one run.

    The first of the stage's workers to come puts it there, and the last to leave takes it away.
    """

    def __init__(
        self, executor: Any, fn: Function, workers: int, end: Callable[[BaseException], None]
    ) -> None:
        self._place = functools.partial(_place, executor, fn, workers, end)
        self._lock = threading.Lock()  # never held through a chankit call
        self._users = 0
        self._removal = ExitStack()

    def __enter__(self) -> Function:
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
def _place(
    executor: Any, fn: Function, workers: int, end: Callable[[BaseException], None]
) -> Iterator[Function]:
    """Entering must not wait in chankit. `end` ends the stage."""
    if executor == "processes":
        from chankit.pipeline.executors import processes

        with processes.in_own_pool(fn, workers, end) as call:
            yield call
    elif _is_pool(executor):
        from chankit.pipeline.executors import processes

        with processes.submitting(executor, fn) as submit:
            yield lambda item: _result(submit(item))
    elif _is_client(executor) or _is_client(getattr(executor, "_client", None)):
        from chankit.pipeline.executors import dask

        with dask.submitting(executor, fn) as submit:
            yield lambda item: _result(submit(item))
    else:
        yield lambda item: _result(executor.submit(fn, item))


def _is_pool(executor: object) -> bool:
    # Whoever has one has imported its module, which other pipelines need not pay for.
    return isinstance(
        executor, getattr(sys.modules.get("chankit.processes.pool"), "ProcessPool", ())
    )


def _is_client(executor: object) -> bool:
    return hasattr(executor, "get_executor")


def _result(future: Future[Any]) -> Any:
    done = latch_of(future, "a call in an executor")
    try:
        done.wait()
    except BaseException:
        if not future.cancel():
            with shielded():
                done.wait()
        raise
    return future.result()
