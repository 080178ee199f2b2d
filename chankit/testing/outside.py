"""Work that a simulation cannot see: devices, executors, sockets and plain threads.

It takes real time, which is never the same twice. So a task that is about to wait for such work
first gives it a moment to finish, with everyone else held still. Then the run repeats itself
however long the work took. Work that outlasts the moment is waited for when nobody can run.
"""

from __future__ import annotations

import enum
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Final

from chankit._core.compiled import Latch, Monitor
from chankit.processes.future import PoolFuture
from chankit.testing.actor import Actor

if TYPE_CHECKING:
    import asyncio

# In real seconds: how long work may take to begin, and how long it may hold everyone still.
TO_BEGIN: Final = 0.02
_TO_FINISH: Final = 1.0


class Prospect(enum.IntEnum):
    """How likely it is that something outside will wake a task."""

    NONE = 0
    POSSIBLE = 1  # a future that has not begun may be one that another task is to finish
    UNDER_WAY = 2


class Outside:
    def __init__(self, simulated: Container[threading.Thread]) -> None:
        self._simulated = simulated
        self._earlier_threads = set(threading.enumerate())
        self._outlasted: weakref.WeakSet[Latch] = weakref.WeakSet()
        self._wrapped: list[tuple[Future[Any], asyncio.Future[Any]]] = []

    def let_finish(self, subjects: Iterable[Monitor]) -> bool:
        """Give the outside work among `subjects` its moment. Return whether any is finished."""
        finished = False
        for latch in subjects:
            if isinstance(latch, Latch) and latch.external:
                if not latch.is_set and latch not in self._outlasted:
                    self._outlasted.add(latch)
                    _give_a_moment(latch)
                finished |= latch.is_set
        return finished

    def watch(self, future: Future[Any], wrapper: asyncio.Future[Any]) -> None:
        """Note that a coroutine may await `future`, by way of `wrapper`."""
        self._wrapped = [pair for pair in self._wrapped if not pair[1].done()]
        self._wrapped.append((future, wrapper))

    def prospect(self, actors: list[Actor]) -> Prospect:
        """Ask this before looking at who can run: the work that ends in between has woken them."""
        prospects = [_of(future) for future, wrapper in self._wrapped if not wrapper.done()]
        for actor in actors:
            if actor.loop is not None and actor.loop.watches_files():
                prospects.append(Prospect.POSSIBLE)
            for strand in actor.strands():
                # A strand keeps its waiter until it runs again, so no wake is in between.
                for port in strand.waiter.ports if strand.waiter else ():
                    if port.external:
                        prospects.append(_of(_future_behind(port.monitor)))
        if not prospects and self.plain_threads():
            return Prospect.POSSIBLE
        return max(prospects, default=Prospect.NONE)

    def plain_threads(self) -> list[threading.Thread]:
        """Threads that began during the run, outside it, and so may use its channels."""
        return [
            thread
            for thread in threading.enumerate()
            if thread not in self._earlier_threads
            and thread not in self._simulated
            and not thread.name.startswith("chankit")
        ]


def holds_within(seconds: float, condition: Callable[[], object]) -> bool:
    """Poll in real time. The simulation stands still meanwhile, so there is nobody to disturb."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) >= seconds:
            return False
        time.sleep(min(waited / 4, 0.005))
    return True


def _give_a_moment(latch: Latch) -> None:
    future = _future_behind(latch)
    if holds_within(TO_BEGIN, lambda: _of(future) is Prospect.UNDER_WAY):
        holds_within(_TO_FINISH, lambda: latch.is_set)


def _future_behind(monitor: Monitor) -> Future[Any] | None:
    return monitor.future() if isinstance(monitor, Latch) and monitor.future else None


def _of(future: Future[Any] | None) -> Prospect:
    # A pool's workers will come to its pending calls, whatever the simulation does.
    begun = future is None or isinstance(future, PoolFuture) or future.running() or future.done()
    return Prospect.UNDER_WAY if begun else Prospect.POSSIBLE
