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
from functools import partial
from typing import TYPE_CHECKING, Any, Final, TypeVar

from chankit._core.compiled import Latch, Monitor
from chankit.processes.future import PoolFuture
from chankit.testing.actor import Actor

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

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
        self.inside: weakref.WeakSet[Future[Any]] = weakref.WeakSet()  # which the run finishes
        # Those that tasks gave to executors outside. Each lives until its callbacks have run.
        self.calls: weakref.WeakSet[object] = weakref.WeakSet()
        self._watcher = threading.current_thread()
        self._earlier_threads = set(threading.enumerate())
        self._outlasted: weakref.WeakSet[object] = weakref.WeakSet()
        self._wrapped: list[tuple[Future[Any], asyncio.Future[Any]]] = []

    def let_finish(self, subjects: Iterable[Monitor]) -> bool:
        """Give the outside work among `subjects` its moment. Return whether any is finished."""
        finished = False
        for latch in subjects:
            if isinstance(latch, Latch) and latch.external and self._is_outside(latch):
                if not latch.is_set and latch not in self._outlasted:
                    self._outlasted.add(latch)
                    _give_a_moment(_future_behind(latch), partial(getattr, latch, "is_set"))
                finished |= latch.is_set
        return finished

    def let_futures_finish(self, futures: Iterable[Future[Any]]) -> None:
        for future in self._outside(futures):
            if not future.done() and future not in self._outlasted:
                self._outlasted.add(future)
                _give_a_moment(future, future.done)

    def let_go(self, subject: T, is_free: Callable[[T], bool], patience: float) -> bool:
        """Give a lock's holder, or a thread, its moment. Return whether that was enough."""
        if subject in self._outlasted or not self._has_threads():
            return False
        if not (free := holds_within(min(patience, _TO_FINISH), lambda: is_free(subject))):
            self._outlasted.add(subject)
        return free

    def watch(self, future: Future[Any], wrapper: asyncio.Future[Any]) -> None:
        """Note that a coroutine may await `future`, by way of `wrapper`."""
        self._wrapped = [pair for pair in self._wrapped if not pair[1].done()]
        if future not in self.inside:
            self._wrapped.append((future, wrapper))

    def prospect(self, actors: list[Actor]) -> Prospect:
        """Ask this before looking at who can run: the work that ends in between has woken them."""
        prospects = [_of(future) for future, wrapper in self._wrapped if not wrapper.done()]
        for actor in actors:
            if actor.loop is not None and actor.loop.watches_files():
                prospects.append(Prospect.POSSIBLE)
            if (wait := actor.wait) is not None:
                prospects.extend(map(_of, self._outside(wait.futures)))
                if wait.held_outside() and self._has_threads():
                    prospects.append(Prospect.UNDER_WAY)
            for strand in actor.strands():
                # A strand keeps its waiter until it runs again, so no wake is in between.
                for port in strand.waiter.ports if strand.waiter else ():
                    if port.external and self._is_outside(port.monitor):
                        prospects.append(_of(_future_behind(port.monitor)))
        if not prospects and (self.calls or self.plain_threads()):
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

    def _has_threads(self) -> bool:
        """Whether any thread is outside, besides the one that only watches the run."""
        threads = threading.enumerate()
        return any(each is not self._watcher and each not in self._simulated for each in threads)

    def _outside(self, futures: Iterable[Future[Any]]) -> list[Future[Any]]:
        others = [future for future in futures if future not in self.inside]
        return others if others and self._has_threads() else []

    def _is_outside(self, monitor: Monitor) -> bool:
        return not self.inside or _future_behind(monitor) not in self.inside


def holds_within(seconds: float, condition: Callable[[], object]) -> bool:
    """Poll in real time. The simulation stands still meanwhile, so there is nobody to disturb."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) >= seconds:
            return False
        time.sleep(min(waited / 4, 0.005))
    return True


def _give_a_moment(future: Future[Any] | None, is_finished: Callable[[], bool]) -> None:
    if holds_within(TO_BEGIN, lambda: _of(future) is Prospect.UNDER_WAY):
        holds_within(_TO_FINISH, is_finished)


def _future_behind(monitor: Monitor) -> Future[Any] | None:
    return monitor.future() if isinstance(monitor, Latch) and monitor.future else None


def _of(future: Future[Any] | None) -> Prospect:
    # A pool's workers will come to its pending calls, whatever the simulation does.
    begun = future is None or isinstance(future, PoolFuture) or future.running() or future.done()
    return Prospect.UNDER_WAY if begun else Prospect.POSSIBLE
