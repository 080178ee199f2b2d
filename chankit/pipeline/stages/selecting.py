"""The stages that pass items on as they are: `buffer`, `take`, `skip` and `shuffle`."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

from chankit._core.errors import ChannelClosed, checked_count
from chankit.channels.channel import Channel
from chankit.channels.state import Overflow
from chankit.pipeline.data import seeds
from chankit.pipeline.engine.failures import ending
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage


class Buffer(Stage):
    def __init__(self, before: Stage, capacity: int, overflow: Overflow, name: str) -> None:
        super().__init__([before], name, capacity)
        self._overflow, self.keeps_place = overflow, overflow == "block"
        with self.checking():
            Channel(checked_count(capacity, "capacity", 0), overflow=overflow)

    def length(self, given: int) -> int | None:
        return given if self._overflow == "block" else None

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        return Station(wiring, self, inputs, self._overflow)


class _Counting(Stage):
    def __init__(self, before: Stage, n: int, name: str, capacity: int | None) -> None:
        super().__init__([before], name, capacity)
        with self.checking():
            self._n = checked_count(n, "n", 0)


class Take(_Counting):
    def length(self, given: int) -> int:
        return min(given, self._n)

    def total(self, given: int) -> int | None:
        return None if self.bulky else self.length(given)

    async def work(self, worker: Worker) -> None:
        for left in reversed(range(self._n)):
            parcels = [await worker.take()]
            if not left:  # now, since the reader may be slow to make room
                worker.inbox.stop()
            await worker.give(*parcels.pop())


class Skip(_Counting):
    def length(self, given: int) -> int:
        return max(0, given - self._n)

    async def work(self, worker: Worker) -> None:
        for _ in range(self._n):
            await worker.drop((await worker.take())[1].weight)
        await super().work(worker)


class Shuffle(Stage):
    def __init__(
        self, before: Stage, buffer: int, seed: int, name: str, capacity: int | None
    ) -> None:
        super().__init__([before], name, capacity)
        with self.checking():
            self._size = checked_count(buffer, "buffer")
            self._seed = checked_count(seed, "seed", 0)

    async def work(self, worker: Worker) -> None:
        epoch = worker.station.wiring.options.epoch
        chance = random.Random(seeds.number("shuffle", (self._seed, epoch)))
        held: list[tuple[Any, Origin]] = []
        end = None
        try:
            while end is None or held:
                try:
                    while end is None and len(held) < self._size:
                        held.append(await worker.take())
                except ChannelClosed as closed:
                    end = ending(closed.error)
                    continue
                lot = chance.randrange(len(held))
                held[lot], held[-1] = held[-1], held[lot]
                await worker.give(*held.pop())
        finally:
            worker.station.abandon(*[item for item, _ in held])
            held.clear()  # `end` will refer to this frame, and the frame to `end`
        raise end
