"""The stages whose results may overlap: `window`, of items, and `frames`, of the rows of arrays.

An item is *unspent* until it is in a result, which takes over its weight. If it can no longer get
into one, it is dropped.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from chankit._core.errors import ChannelClosed, checked_count
from chankit.pipeline.data.framing import Cutter
from chankit.pipeline.engine.origin import Origin, joined
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage

Unspent = deque[tuple[Any, Origin]]


class _Sliding(Stage):
    def __init__(self, before: Stage, size: int, hop: int, name: str, capacity: int | None) -> None:
        super().__init__([before], name, capacity)
        self.has_origins = True
        with self.checking():
            self._size, self._hop = checked_count(size, "size"), checked_count(hop, "hop")

    def total(self, given: int) -> None:
        return None

    async def work(self, worker: Worker) -> None:
        unspent: Unspent = deque()
        try:
            await self._slide(worker, unspent)
        except ChannelClosed:
            if not worker.station.is_stopped():
                while unspent:
                    await worker.drop(unspent.pop()[1].weight)
            raise
        finally:
            worker.station.abandon(*[item for item, _ in unspent])
            unspent.clear()

    async def _slide(self, worker: Worker, unspent: Unspent) -> None:
        raise NotImplementedError


def _spend(unspent: Unspent, origin: Origin, worker: Worker) -> Origin:
    """Let a result with that `origin` take over the unspent weight, and add what is lacking."""
    inherited = sum(each.weight for _, each in unspent)
    unspent.clear()
    weight = max(origin.weight, inherited)
    worker.created += weight - inherited
    return origin.weighing(weight)


class Window(_Sliding):
    def length(self, given: int) -> int:
        return max(0, (given - self._size) // self._hop + 1)

    async def _slide(self, worker: Worker, unspent: Unspent) -> None:
        window: deque[tuple[Any, Origin]] = deque(maxlen=self._size)
        needed = self._size
        while True:
            for _ in range(needed - self._size):
                await worker.drop((await worker.take())[1].weight)
            for _ in range(min(needed, self._size)):
                unspent.append(await worker.take())
                window.append(unspent[-1])
            origin = _spend(unspent, joined([origin for _, origin in window]), worker)
            await worker.give([item for item, _ in window], origin)
            needed = self._hop


class Frames(_Sliding):
    def length(self, given: int) -> None:
        return None

    async def _slide(self, worker: Worker, unspent: Unspent) -> None:
        cutter = Cutter(self._size, self._hop)
        while True:
            item, origin = await worker.take()
            try:
                is_used = cutter.add(item)
            except Exception as error:
                await worker.fail(item, origin, error)
                continue
            if not is_used:
                await worker.drop(origin.weight)
                continue
            unspent.append((item, origin))
            for number, frame in enumerate(cutter.frames()):
                await worker.give(frame, _spend(unspent, origin.part(number, 1), worker), False)
