"""The stages that only hold items: `buffer` and `batch`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any

from chankit._core.errors import ChannelClosed, checked_count, checked_timeout
from chankit.channels.channel import Channel
from chankit.channels.state import Overflow
from chankit.pipeline.engine.failures import ending, refuse, unless_stopping
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage, check_callable
from chankit.tasks.task import is_async


class Buffer(Stage):
    def __init__(self, before: Stage, capacity: int, overflow: Overflow, name: str) -> None:
        super().__init__([before], name, capacity)
        self._overflow = overflow
        with self.checking():
            Channel(checked_count(capacity, "capacity", 0), overflow=overflow)

    def station(self, wiring: Wiring, inputs: Sequence[Link]) -> Station:
        return Station(wiring, self, inputs, self._overflow)


class Batch(Stage):
    def __init__(
        self,
        before: Stage,
        size: int,
        timeout: float | None,
        collate: Callable[[list[Any]], Any] | None,
        drop_last: bool,
        name: str,
        capacity: int | None,
    ) -> None:
        super().__init__([before], name, capacity, bulky=True)
        with self.checking():
            self._size = checked_count(size, "size")
            self._timeout = checked_timeout(timeout)
            if collate is not None:
                check_callable(collate, "collate")
        self._collate = collate
        self._drop_last = drop_last
        self.device = self.device_after

    def staff(self, station: Station) -> None:
        station.add(Worker(station, awaits=is_async(self._collate)), self.work)

    async def work(self, worker: Worker) -> None:
        end = None
        while end is None:
            items, weight, end = await self._gather(worker)
            if end is not None and self._drop_last:
                await worker.drop(weight, len(items))
                del items  # `end` will refer to this frame, and the frame to `end`
                break
            try:
                batch: Any = items if self._collate is None else self._collate(items)
                if type(batch) is CoroutineType:
                    batch = await batch if worker.awaits else refuse(batch)
            except BaseException as error:
                await worker.fail(items, weight, unless_stopping(error), len(items))
            else:
                items = []  # a collated batch does not wait beside a second copy
                await worker.give(batch, weight)
            items = batch = []
        raise end

    async def _gather(self, worker: Worker) -> tuple[list[Any], int, ChannelClosed | None]:
        """At least one item, their weight, and the stage's end if the input ended after them."""
        item, weight = await worker.take()
        items, now = [item], worker.station.wiring.runtime.now
        deadline = None if self._timeout is None else now() + self._timeout
        try:
            while len(items) < self._size:
                item, more = await worker.take(None if deadline is None else deadline - now())
                items.append(item)
                weight += more
        except TimeoutError:
            pass
        except ChannelClosed as closed:
            return items, weight, ending(closed.error)
        return items, weight, None
