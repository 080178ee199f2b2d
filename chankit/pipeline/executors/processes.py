"""A stage's calls in a `ProcessPool`: the user's, or one that lasts for the run."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from chankit.processes.functions import Resident
from chankit.processes.pool import ProcessPool

End = Callable[[BaseException], None]

_open: dict[ProcessPool, End] = {}


@contextmanager
def in_own_pool(fn: Callable[[Any], Any], workers: int, end: End) -> Iterator[Callable[[Any], Any]]:
    """Give a function that has `fn` called there. Leaving kills the calls that still run."""
    resident = Resident(fn)
    pool = ProcessPool(workers)
    try:
        _open[pool] = end
        yield lambda item: pool._queue(resident, item).result()
    finally:
        _open.pop(pool, None)
        pool._staff.abort()


@contextmanager
def submitting(
    pool: ProcessPool, fn: Callable[[Any], Any]
) -> Iterator[Callable[[Any], Future[Any]]]:
    """Give a function that starts `fn(item)` in `pool`, whose workers drop `fn` afterwards."""
    resident = Resident(fn)
    try:
        yield lambda item: pool._queue(resident, item)
    finally:
        pool._forget(resident)


def _end_open_stages() -> None:
    """With an error, since a thread that outlives the main one may be reading the run."""
    for end in _open.copy().values():
        end(RuntimeError("worker processes cannot outlive the program's main thread"))


with suppress(RuntimeError):  # it has ended already
    threading._register_atexit(_end_open_stages)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
