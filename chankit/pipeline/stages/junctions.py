"""Where items part and meet: `broadcast` and `merge`."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Final

from chankit._core.errors import ChannelClosed
from chankit._core.outcomes import Closed, Received
from chankit.channels.channel import Channel
from chankit.pipeline.engine.failures import ending
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.tally import STARVED
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage, Wires

# A select costs as much as it has cases. More inputs than this are read in groups.
MOST_CASES: Final = 32

Shared = Callable[[BaseException], bool]


class Merge(Stage):
    refills = False

    def staff(self, station: Station) -> None:
        _staff_merge(station, lambda error: False)


def _staff_merge(station: Station, comes_to_all: Shared) -> None:
    """It forwards until all inputs end, or one fails alone: then the others might never end."""
    inputs, leader = list(enumerate(station.inputs)), Worker(station)
    if len(inputs) <= MOST_CASES:
        leader.plan(functools.partial(_forward, dict(inputs), comes_to_all, leader.give))
        return
    funnel = _Funnel(station)
    groups = [dict(inputs[at : at + MOST_CASES]) for at in range(0, len(inputs), MOST_CASES)]
    for group in groups:
        pour = functools.partial(funnel.pour, group, comes_to_all)
        Worker(station, timed=False).plan(pour, leads=False)
    leader.plan(functools.partial(funnel.drain, len(groups), comes_to_all))


async def _forward(
    inputs: dict[int, Link],
    comes_to_all: Shared,
    give: Callable[[Any, Origin], Awaitable[None]],
    worker: Worker,
) -> None:
    channels, shared = {number: link.channel for number, link in inputs.items()}, None
    while channels:
        outcome = await worker.select(channels)
        if isinstance(outcome, Received):
            item, origin = inputs[outcome.key].unpack(outcome.value)
            if origin.first is not None:  # other inputs have the same positions
                origin = origin.part(outcome.key, origin.weight)
            await give(item, origin)
            del item
        elif isinstance(outcome, Closed):
            del channels[outcome.key]
            if outcome.error is not None:
                shared = _if_shared(outcome.error, comes_to_all)
        del outcome
    raise ending(shared)


def _if_shared(error: BaseException, comes_to_all: Shared) -> BaseException:
    if not comes_to_all(error):
        raise ending(error)
    return error


class _Funnel(Link):
    """Carries the items of every group of a merge's inputs, and then each group's end."""

    def __init__(self, station: Station) -> None:
        super().__init__(Channel(MOST_CASES, name=f"inputs of {station.name}"), station.cut, False)
        station.wiring.links.append(self)

    def items_in(self, message: Any) -> Sequence[Any]:
        return [] if isinstance(message, ChannelClosed) else message[:1]

    async def pour(self, group: dict[int, Link], comes_to_all: Shared, worker: Worker) -> None:
        async def give(item: Any, origin: Origin) -> None:
            try:
                await worker.send(self.channel, (item, origin))
            except BaseException:
                worker.station.abandon(item)
                raise

        try:
            await _forward(group, comes_to_all, give, worker)
        except ChannelClosed as closed:
            await worker.send(self.channel, ending(closed.error))

    async def drain(self, groups: int, comes_to_all: Shared, worker: Worker) -> None:
        shared = None
        while groups:
            message = await worker.recv(self.channel, STARVED)
            if isinstance(message, ChannelClosed):
                groups -= 1
                if message.error is not None:
                    shared = _if_shared(message.error, comes_to_all)
            else:
                await worker.give(*message)
            del message
        raise ending(shared)


class Tap(Stage):
    """Where one branch of a broadcast begins."""

    def __init__(self, before: Stage) -> None:
        super().__init__([before], "branch", None)

    def wire(self, wiring: Wiring, may_refill: bool = False) -> Wires:
        if self not in wiring.taps:
            raise RuntimeError("a branch can use its pipeline only once, and only in its result")
        yield from ()
        return wiring.taps.pop(self)


class FanOut(Stage):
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

    def total(self, given: int) -> None:
        return None

    def wire(self, wiring: Wiring, may_refill: bool = False) -> Wires:
        before = yield self._before.wire(wiring)
        fork = _Fork(wiring, Stage([self._before], self.name, 0), before)
        wiring.taps.update({tap: fork.branch(tap) for tap in self._taps})
        ends = []
        for end in self.inputs:
            ends.append((yield end.wire(wiring)))
        for tap in self._taps:
            if (unread := wiring.taps.pop(tap, None)) is not None:
                unread.stop()
        join = Station(wiring, self, ends)
        join.name = f"{self.name} (merge)"
        _staff_merge(join, fork.passed_on)
        return join.outbox


class _Fork(Station):
    def __init__(self, wiring: Wiring, stage: Stage, before: Link) -> None:
        super().__init__(wiring, stage, [before])
        self._branches: list[Link] = []
        self._error: BaseException | None = None
        self._ended = 0  # no branch before this one is still open
        Worker(self).plan(self._copy)

    def branch(self, tap: Tap) -> Link:
        channel: Channel[Any] = Channel(tap.capacity, name=f"branch of {self.name}")
        link = self.wiring.link(channel, functools.partial(self._cut, channel), tap.has_origins)
        self._branches.append(link)
        return link

    def passed_on(self, error: BaseException) -> bool:
        return error is self._error

    def _cut(self, channel: Channel[Any]) -> Sequence[Link]:
        channel.close()
        # A simulation counts each look as a step, so there it starts from the first every time.
        first = 0 if self.wiring.runtime.simulated else self._ended
        for number in range(first, len(self._branches)):
            if not self._branches[number].channel.closed:
                self._ended = number
                return ()
        return self.cut()

    async def _copy(self, worker: Worker) -> None:
        try:
            while True:
                await self._copy_one(worker, *await worker.take())
        except ChannelClosed as closed:
            self._error = closed.error
            for link in self._branches:
                link.channel.close(closed.error)

    async def _copy_one(self, worker: Worker, item: Any, origin: Origin) -> None:
        copies = 0
        try:
            for number, link in enumerate(self._branches):
                with suppress(ChannelClosed):  # that branch has ended early
                    message = item if link.bare else (item, origin.part(number, origin.weight))
                    await worker.send(link.channel, message)
                    worker.created += origin.weight if copies else 0
                    self.outbox.items += 1
                    copies += 1
        finally:
            if not copies:
                self.abandon(item)
