"""The stations, links and tasks of one run: how they start, and how they stop.

An end travels downstream as the close of each link, behind the last item. It travels upstream as
cancellation. The tasks are in no group, so that the consumer is in no cancel scope of ours.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from chankit._core.caller import current_strand, visit
from chankit._core.compiled import running_loop
from chankit._core.scope import CancelScope
from chankit.channels.channel import Channel
from chankit.channels.state import Overflow
from chankit.pipeline.engine.leftovers import Leftovers
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.options import RunOptions
from chankit.pipeline.engine.tally import Tally, Track
from chankit.tasks.task import Task, prepare

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from chankit.pipeline.engine.trace import Trace


class Described(Protocol):
    """What a station needs of its stage."""

    name: str
    capacity: int
    device: Any
    has_origins: bool


class Station:
    """A stage in one run.

    Attributes:
        elsewhere: a test of whether its thread may be blocked outside chankit, for good.
        device_seconds: how long others have waited for the work on its stream.
        loads: whether its items are indices of a data set.
        replaces: whether it makes up for an item that fails, so that the run can go on.
    """

    loads = replaces = False

    def __init__(
        self, wiring: Wiring, stage: Described, inputs: Sequence[Link], overflow: Overflow = "block"
    ) -> None:
        self.wiring = wiring
        self.name = stage.name
        self.inputs = inputs
        self.workers: list[Tally] = []
        output: Channel[Any] = Channel(
            stage.capacity, name=f"output of {self.name}", overflow=overflow
        )
        self.outbox: Link = wiring.link(output, self.cut, stage.has_origins)
        self.stream = stage.device and stage.device.stream(self.name, traced=bool(wiring.trace))
        self.device_seconds = 0.0
        self.elsewhere: Callable[[], bool] | None = None
        self.ended_at: float | None = None
        self.scope = CancelScope()
        self.scope.attach(wiring.scope)
        wiring.stations.append(self)

    def track(self) -> Track | None:
        """The next worker's place in the trace."""
        trace = self.wiring.trace
        return trace.track(self.name, self.stream) if trace else None

    def is_stopped(self) -> bool:
        return self.scope.cause() is not None

    def stop(self) -> None:
        """Cancel its tasks, and those of the stages that feed it."""
        for link in self.cut():
            link.stop()

    def cut(self) -> Sequence[Link]:
        """Cancel its own tasks, and return the links that they will no longer read."""
        if self.is_stopped():
            return ()
        visit("cancel")
        self.scope.cancel()
        return self.inputs

    def end(self, error: BaseException | None) -> None:
        # Upstream first: once the consumer learns of the end, no stage takes another item.
        self.ended_at = self.wiring.runtime.now()
        self.stop()
        self.outbox.channel.close(error)

    def survives(self, error: BaseException) -> bool:
        """Whether the run may go on after an item fails with `error`."""
        return (self.replaces or self.wiring.reports) and isinstance(error, Exception)

    def abandon(self, *items: Any) -> None:
        """Note items that a task holds as it stops."""
        if self.wiring.leftovers is not None:
            self.wiring.leftovers.add(*items)

    def created(self) -> int:
        """The weight that it has added to the run."""
        return sum(worker.created for worker in self.workers)

    def seconds(self, now: float) -> list[float]:
        """Its workers' time so far, by phase."""
        totals = [0.0] * 4
        for worker in self.workers:
            if worker.timed:
                totals = [a + b for a, b in zip(totals, worker.seconds, strict=True)]
                totals[worker.phase] += max(0.0, now - worker.since)
        return totals


class Wiring:
    """Stages add to it, and then it is started.

    Attributes:
        taps: the link from which each branch of a broadcast has yet to read.
        fatal: each error that has ended a stage, and the weight of its item.
        reports: whether an item's failure is reported, and the run goes on.
        failures: numbers those, from 1.
    """

    def __init__(
        self, options: RunOptions, trace: Trace | None, loop: AbstractEventLoop | None
    ) -> None:
        self.runtime = current_strand().runtime
        self.options = options
        self.reports = options.errors is not None or options.max_failures is not None
        self.failures = itertools.count(1)
        self.leftovers = None if options.on_abandon is None else Leftovers(options.on_abandon)
        self.trace = trace
        self.stations: list[Station] = []
        self.sources: list[Tally] = []
        self.links: list[Link] = []
        self.taps: dict[object, Link] = {}
        self.fatal: list[tuple[BaseException, int]] = []
        self.tasks: dict[Task[None], Station | None] = {}
        self.started_at = self.runtime.now()
        self.scope = CancelScope()
        self._loop = loop
        self._consumer_blocks = loop is None
        self._unstarted: list[Callable[[], None]] = []

    def link(self, channel: Any, cut: Callable[[], Sequence[Link]], has_origins: bool) -> Link:
        # A report says where its item came from.
        self.links.append(link := Link(channel, cut, bare=not (has_origins or self.reports)))
        return link

    def plan(
        self, station: Station | None, work: Callable[[], Coroutine[Any, Any, None]], awaits: bool
    ) -> Task[None]:
        call = work if awaits else functools.partial(_run_without_loop, work)
        loop = self._event_loop() if awaits else None
        task = prepare(call, None)
        task.name = station.name if station else "progress"
        task._scope.attach(station.scope if station else self.scope)
        self.tasks[task] = station
        self._unstarted.append(functools.partial(task._start, call, loop))
        return task

    def start(self) -> None:
        # Last stage first, so that each is waiting by the time that it has work.
        self.started_at = self.runtime.now()
        while self._unstarted:
            self._unstarted.pop()()

    def cancel(self) -> None:
        """Ask every task to stop, at one instant. It takes no lock, so it suits a finalizer."""
        self.scope.cancel()

    def abort(self) -> None:
        """End the tasks that a failure or Ctrl-C kept from starting."""
        self._unstarted.clear()
        for task in self.tasks:
            task._abort()

    def includes_caller(self, blocks: bool) -> bool:
        """Whether a task could not end while the caller waits, as a finalizer may find."""
        thread = threading.current_thread()
        if any(task._thread is thread for task in self.tasks):
            return True
        return blocks and self._loop is not None and self._loop is running_loop()

    def _event_loop(self) -> AbstractEventLoop:
        if self._loop is None:
            self._loop = self.runtime.shared_loop()
        if self._consumer_blocks and self._loop is running_loop():
            raise RuntimeError("in a coroutine, run async stages with `async with` or `async for`")
        return self._loop


def _run_without_loop(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    with suppress(StopIteration):
        work().send(None)
        raise AssertionError("a worker that does not await has suspended")
