"""The stage that gathers items in batches."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any

from chankit._core.compiled import Latch, Port, Selectable
from chankit._core.errors import ChannelClosed, checked_count, checked_timeout
from chankit._core.outcomes import Closed, Received
from chankit.pipeline.data.stacking import Allocate, stack, stack_into
from chankit.pipeline.engine.failures import ending, refuse
from chankit.pipeline.engine.origin import Origin, joined
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage, check_callable
from chankit.tasks.task import is_async


class Batch(Stage):
    keeps_place = True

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

    def stacking_into(self, allocate: Allocate) -> Batch | None:
        """This stage with its arrays in memory from `allocate`, if `stack` is what makes them."""
        if self._collate is not stack:
            return None
        twin = copy.copy(self)
        twin._collate = partial(stack_into, allocate)
        return twin

    def length(self, given: int) -> int | None:
        if self._timeout is not None:
            return None
        return given // self._size if self._drop_last else -(-given // self._size)

    def staff(self, station: Station) -> None:
        if self._timeout is not None:
            station.outbox.observe()
        Worker(station, awaits=is_async(self._collate)).plan(self.work)

    async def work(self, worker: Worker) -> None:
        gathered, end = _Gathered(worker, leaves_by_itself=self._collate is None), None
        try:
            while end is None:
                try:
                    is_due = await self._gather(gathered, worker)
                except ChannelClosed as closed:
                    is_due, end = gathered.is_late or not self._drop_last, ending(closed.error)
                if gathered.items and is_due:
                    await self._pass_on(worker, gathered)
                elif gathered.items and end is not None:
                    await worker.drop(joined(gathered.origins).weight, len(gathered.cut()[0]))
        finally:
            worker.station.abandon(*gathered.cut()[0], *[item for item, _ in gathered.spilled])
        raise end

    async def _gather(self, gathered: _Gathered, worker: Worker) -> bool:
        """Return whether there is a batch to pass on. If not, a reader has taken it already."""
        gathered.add(*(gathered.spilled.pop() if gathered.spilled else await worker.take()))
        items, origins = gathered.items, gathered.origins
        deadline = None if self._timeout is None else worker.now() + self._timeout
        try:
            while len(items) < self._size:
                item, origin = await worker.take(
                    None if deadline is None else deadline - worker.now()
                )
                items.append(item)
                origins.append(origin)
        except TimeoutError:
            pass
        else:
            return True
        item = None
        await gathered.fill_until_asked(self._size)
        return bool(gathered.items)

    async def _pass_on(self, worker: Worker, gathered: _Gathered) -> None:
        items, origins = gathered.cut()
        try:
            batch: Any = items if self._collate is None else self._collate(items)
            if type(batch) is CoroutineType:
                batch = await batch if worker.awaits else refuse(batch)
        except BaseException as error:
            worker.position -= len(gathered.spilled)
            await worker.fail(items, joined(origins), error, len(origins))
            worker.position += len(gathered.spilled)
        else:
            del items  # a collated batch does not wait beside a second copy
            await worker.give(batch, joined(origins))


class _Gathered(Selectable):
    """The next batch. As a case of `select`, it is ready once a reader has asked for it.

    While it is on offer, it changes only in steps of the output. If it needs no collating, it
    `leaves_by_itself` in the step of the reader that asks, so that even a poll gets it.

    Attributes:
        is_late: whether its timeout has passed.
        spilled: an item that came just after a reader had asked, and so begins the next batch.
    """

    def __init__(self, worker: Worker, leaves_by_itself: bool) -> None:
        self._worker, self._leaves_by_itself = worker, leaves_by_itself
        self.items: list[Any] = []
        self.origins: list[Origin] = []
        self.spilled: list[tuple[Any, Origin]] = []
        self.is_late = False
        self._receipt: list[int] = []

    def add(self, item: Any, origin: Origin) -> None:
        self.items.append(item)
        self.origins.append(origin)

    def cut(self) -> tuple[list[Any], list[Origin]]:
        batch = self.items, self.origins
        self.items, self.origins, self.is_late = [], [], False
        return batch

    async def fill_until_asked(self, size: int) -> None:
        worker, output = self._worker, self._worker.outbox.observe()
        self.is_late, self._asked = True, Latch(f"a reader of {worker.station.name}")
        try:
            output.run(output.offer, self._answer)
            while not self._asked.is_set and len(self.items) < size:
                outcome = await worker.select(self, worker.inbox.channel, biased=True)
                if isinstance(outcome, Closed):
                    raise ending(outcome.error)
                if isinstance(outcome, Received) and outcome.channel is not self:
                    worker.position += 1
                    output.run(self._add_if_on_offer, *worker.inbox.unpack(outcome.value))
                del outcome
        finally:
            output.run(output.offer, None)
            if self._receipt and self._receipt.pop():
                worker.outbox.count(joined(self.cut()[1]))

    def _add_if_on_offer(self, item: Any, origin: Origin) -> None:
        if self._asked.is_set:
            self.spilled.append((item, origin))
        else:
            self.add(item, origin)

    def _answer(self) -> None:
        """Safe to repeat. If Ctrl-C comes between its two parts, the worker sends the batch."""
        self._asked.set()
        if self._leaves_by_itself and not self._receipt:
            self._worker.outbox.put(self.items, joined(self.origins), self._receipt)

    def _port(self) -> Port:
        return self._asked.port()
