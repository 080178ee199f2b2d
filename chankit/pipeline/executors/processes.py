"""A stage's calls in a `ProcessPool`: the user's, or one that lasts for the run."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from chankit.pipeline.engine.failures import Fatal
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.executors.routine import opened_with
from chankit.pipeline.executors.work import Remote, Work, submitted, waited_out
from chankit.processes.functions import Resident
from chankit.processes.future import PoolFuture
from chankit.processes.pool import ProcessPool

_open: dict[ProcessPool, Station] = {}


@contextmanager
def in_own_pool(work: Work, station: Station) -> Iterator[Remote]:
    """Leaving kills the calls that still run."""
    resident = _resident(work)
    pool = ProcessPool(work.workers)
    try:
        _open[pool] = station
        yield _remote(pool, resident, work, lambda future: future.exception())
        if work.resource is not None and not station.is_stopped():
            _leave_resources(pool, resident)
    finally:
        _open.pop(pool, None)
        pool._staff.abort()


@contextmanager
def in_pool(pool: ProcessPool, work: Work) -> Iterator[Remote]:
    """Leaving has its workers drop the function."""
    resident = _resident(work)
    try:
        yield _remote(pool, resident, work, waited_out)
    finally:
        if work.resource is None:
            pool._forget(resident)
        else:
            _leave_resources(pool, resident)


def _resident(work: Work) -> Resident:
    if work.resource is None:
        return Resident(functools.partial(nullcontext, work.fn), work.timeout)
    return Resident(functools.partial(opened_with, work.fn, work.resource), work.timeout)


def _remote(
    pool: ProcessPool, resident: Resident, work: Work, wait: Callable[[PoolFuture[Any]], object]
) -> Remote:
    def call(item: Any, began: Callable[[], object] | None = None) -> Any:
        future = submitted(pool._queue, resident, item, began)
        try:
            wait(future)
            return future.result()
        except BaseException as error:
            if future._lacked_its_function and work.resource is not None:
                raise Fatal(error) from None
            raise
        finally:
            del future  # an exception's traceback would refer to this frame, and so to itself

    return call


def _leave_resources(pool: ProcessPool, resident: Resident) -> None:
    for error in [future.exception() for future in pool._forget(resident)]:
        if error is not None:
            raise error


def _end_open_stages() -> None:
    """With an error, since a thread that outlives the main one may be reading the run."""
    for station in _open.copy().values():
        station.end(RuntimeError("worker processes cannot outlive the program's main thread"))


with suppress(RuntimeError):  # it has ended already
    threading._register_atexit(_end_open_stages)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
