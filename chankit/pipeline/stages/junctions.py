"""Where items part and meet: `broadcast` and `merge`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from chankit._core.errors import ChannelClosed
from chankit._core.outcomes import Closed, Received
from chankit.channels.channel import Channel
from chankit.pipeline.engine.failures import ending
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import BUSY, STARVED, Worker
from chankit.pipeline.stages.stage import Stage
from chankit.select.algorithm import select


class Merge(Stage):
    def wire_inputs(self, wiring: Wiring) -> list[Link]:
        return [stage.wire(wiring) for stage in self.inputs]

    async def work(self, worker: Worker) -> None:
        await _merge(worker, lambda error: False)


async def _merge(worker: Worker, comes_to_all: Callable[[BaseException], bool]) -> None:
    """Forward until all inputs end, or one fails alone: then the others might never end."""
    inputs = {index: link.channel for index, link in enumerate(worker.station.inputs)}
    shared = None
    while inputs:
        worker.switch(STARVED)
        outcome = select(inputs)
        worker.switch(BUSY)
        if isinstance(outcome, Received):
            await worker.give(*worker.station.inputs[outcome.key].unpack(outcome.value))
        elif isinstance(outcome, Closed):
            del inputs[outcome.key]
            if outcome.error is not None:
                if not comes_to_all(outcome.error):
                    raise ending(outcome.error)
                shared = outcome.error
        del outcome
    raise ending(shared)


class Tap(Stage):
    """Where one branch of a broadcast begins."""

    def __init__(self, before: Stage) -> None:
        super().__init__([before], "branch", None)

    def wire(self, wiring: Wiring) -> Link:
        if self not in wiring.taps:
            raise RuntimeError("a branch can use its pipeline only once, and only in its result")
        return wiring.taps.pop(self)


class Broadcast(Stage):
    """Two stations: one copies each item to every tap, and one merges what the branches give."""

    def __init__(
        self,
        before: Stage,
        taps: Sequence[Tap],
        ends: Sequence[Stage],
        name: str,
        capacity: int | None,
    ) -> None:
        super().__init__(ends, name, capacity)
        self._before, self._taps = before, taps

    def length(self) -> None:
        return None

    def wire(self, wiring: Wiring) -> Link:
        fork = _Fork(wiring, Stage([self._before], self.name, 0), self._before.wire(wiring))
        wiring.taps.update({tap: fork.branch(tap) for tap in self._taps})
        ends = [end.wire(wiring) for end in self.inputs]
        for tap in self._taps:
            if (unread := wiring.taps.pop(tap, None)) is not None:
                unread.stop()
        join = Station(wiring, self, ends)
        join.name = f"{self.name} (merge)"
        join.add(Worker(join), functools.partial(_merge, comes_to_all=fork.passed_on))
        return join.outbox


class _Fork(Station):
    def __init__(self, wiring: Wiring, stage: Stage, before: Link) -> None:
        super().__init__(wiring, stage, [before])
        self._branches: list[Channel[Any]] = []
        self._error: BaseException | None = None
        self.add(Worker(self), self._copy)

    def branch(self, tap: Tap) -> Link:
        channel: Channel[Any] = Channel(tap.capacity, name=f"branch of {self.name}")
        self._branches.append(channel)
        link = self.wiring.link(channel, lambda: self._cut(link), tap.bulky)
        return link

    def passed_on(self, error: BaseException) -> bool:
        return error is self._error

    def _cut(self, link: Link) -> None:
        link.channel.close()
        if all(channel.closed for channel in self._branches):
            self.stop()

    async def _copy(self, worker: Worker) -> None:
        try:
            while True:
                await self._copy_one(worker, *await worker.take())
        except ChannelClosed as closed:
            self._error = closed.error
            for channel in self._branches:
                channel.close(closed.error)

    async def _copy_one(self, worker: Worker, item: Any, weight: int) -> None:
        copies = 0
        for channel in self._branches:
            with suppress(ChannelClosed):  # that branch has ended early
                await worker.send(channel, item if self.outbox.bare else (item, weight))
                worker.created += weight if copies else 0
                self.outbox.items += 1
                copies += 1
