"""The driver's events: a pool of them, the markers that own them, and their times."""

from __future__ import annotations

import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from chankit.gpu.backends import host_threads
from chankit.gpu.backends.cuda_driver import (
    NOT_READY,
    REFUSED_DURING_CAPTURE,
    CudaContext,
    CudaError,
    check,
    driver,
)
from chankit.gpu.backends.interface import Marker, Queue, WorkFailure

EVENT_SLEEPS, EVENT_UNTIMED = 1, 2
SPARE_EVENTS = 1024
RETRY_SECONDS = 0.001

_serials = itertools.count()


class EventLease(weakref.ref[Any]):
    """Refers to an event's owner, and becomes a spare when that goes.

    A finalizer would do the same in Python, where Ctrl-C could strike and be lost.
    """

    __slots__ = ("event",)

    event: Any


class EventPool:
    """The events of one context, which must be current in the caller."""

    def __init__(self, context: CudaContext) -> None:
        self.context = context
        self._spares: tuple[deque[EventLease], ...] = (deque(), deque())  # Untimed, timed.
        self._leases: set[EventLease] = set()

    def take(self, owner: object, timed: bool) -> Any:
        """An event that is `owner`'s for as long as that lives."""
        spares = self._spares[timed]
        if len(spares) > SPARE_EVENTS:
            self._destroy(spares, keep=SPARE_EVENTS)
        if (event := self._pop(spares)) is None:
            flags = EVENT_SLEEPS if timed else EVENT_SLEEPS | EVENT_UNTIMED
            event = check("cuEventCreate", driver.cuEventCreate(flags))
        lease = EventLease(owner, spares.append)
        lease.event = event
        self._leases.add(lease)
        return event

    def trim(self) -> None:
        for spares in self._spares:
            self._destroy(spares, keep=0)

    def _pop(self, spares: deque[EventLease]) -> Any:
        try:
            lease = spares.pop()
        except IndexError:
            return None
        self._leases.discard(lease)
        return lease.event

    def _destroy(self, spares: deque[EventLease], keep: int) -> None:
        while len(spares) > keep and (event := self._pop(spares)) is not None:
            check("cuEventDestroy", driver.cuEventDestroy(event))


class WatchedQueue(Queue):
    watched: CudaMarker | None = None  # The last that the host asked to hear of.


class CudaMarker(Marker):
    """Owns a recorded driver event, which goes back to the pool with it.

    That is safe even if the event is pending: a wait binds to the record made before it.
    """

    __slots__ = ("__weakref__", "_clock", "_context", "_queue", "_serial", "event")

    def __init__(
        self, events: EventPool, queue: WatchedQueue | None, clock: EventClock | None = None
    ) -> None:
        super().__init__()
        self._context = events.context
        self._queue = queue
        self._clock = clock
        self._serial = next(_serials)
        self.event = events.take(self, timed=clock is not None)

    def poll(self) -> bool:
        if not self.finished:
            self._ask("cuEventQuery")
        return self.finished

    def then(self, callback: Callable[[], object]) -> None:
        # A thread sleeps in the driver for each awaited marker; a stream's take turns if they can.
        earlier = None if self._queue is None else self._queue.watched
        if earlier is not None and earlier._serial < self._serial:
            Marker.then(earlier, lambda: host_threads.streams.run(self._watch))
        else:
            host_threads.streams.run(self._watch)
        if self._queue is not None:
            self._queue.watched = self  # Only now, or after Ctrl-C the next might wait for nobody.
        super().then(callback)

    def time(self) -> float:
        assert self._clock is not None
        return self._clock.time_of(self.event)

    def _watch(self) -> None:
        try:
            while not self._ask("cuEventSynchronize"):
                time.sleep(RETRY_SECONDS)
        except CudaError as error:
            self.failure = WorkFailure(error)
        finally:
            self.finish()

    def _ask(self, call: str) -> bool:
        """Whether the work has ended. A refusal to answer does not mean that it has.

        A fault is reported to every later call, so an error counts only if it comes twice.
        """
        with self._context.relaxed():
            returned = getattr(driver, call)(self.event)
            if returned[0] and returned[0] != NOT_READY:
                returned = getattr(driver, call)(self.event)
        if returned[0] in (NOT_READY, REFUSED_DURING_CAPTURE):
            return False
        try:
            check(call, returned)
        except (CudaError, MemoryError) as error:
            error.add_note(f"after work that was queued on {self._context.name}")
            self.failure = WorkFailure(error)
            if self._queue is not None:
                self._queue.failure = self.failure
        self.finished = True
        return True


class EventClock:
    """An event whose time on the host's clock is known."""

    def __init__(self, events: EventPool, idle_stream: Any) -> None:
        self._context = events.context
        self._event = events.take(self, timed=True)
        check("cuEventRecord", driver.cuEventRecord(self._event, idle_stream))
        with self._context.relaxed():
            check("cuEventSynchronize", driver.cuEventSynchronize(self._event))
        self.started = time.perf_counter()

    def time_of(self, event: Any) -> float:
        with self._context.relaxed():
            elapsed = driver.cuEventElapsedTime(self._event, event)
        return self.started + float(check("cuEventElapsedTime", elapsed)) / 1000


def make_wait(stream: Any, marker: Marker) -> None:
    assert isinstance(marker, CudaMarker)
    if not marker.finished:
        check("cuStreamWaitEvent", driver.cuStreamWaitEvent(stream, marker.event, 0))
