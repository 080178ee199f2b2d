"""The stages that call a function on each item: `map`, `filter` and `flat_map`."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import AsyncIterable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import CoroutineType
from typing import Any, Final, NoReturn

from chankit._core.errors import checked_count
from chankit.pipeline.engine.crew import Crew
from chankit.pipeline.engine.failures import refuse, unless_stopping
from chankit.pipeline.engine.iterators import give_each
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.engine.worker import BLOCKED, BUSY, STARVED, Worker
from chankit.pipeline.executors import placement
from chankit.pipeline.executors.placement import Function
from chankit.pipeline.stages.stage import Stage, check_callable
from chankit.tasks.task import is_async

WHOLE: Final[Any] = object()


class Call(Stage):
    """A stage whose workers each call `fn`, here or through an executor."""

    def __init__(
        self,
        before: Stage,
        fn: Function,
        name: str,
        capacity: int | None,
        workers: int = 1,
        ordered: bool = True,
        executor: Any = None,
        *,
        bulky: bool = False,
    ) -> None:
        super().__init__([before], name, capacity, bulky=bulky)
        self.device = self.device_after
        self._fn, self._ordered, self._executor = fn, ordered, executor
        with self.checking():
            check_callable(fn)
            if workers is placement.DEFAULT_WORKERS:
                workers = placement.default_workers(executor)
            self._workers = checked_count(workers, "workers")
            self._awaits = is_async(fn) or _is_async_generator(fn)
            if executor is not None:
                placement.check(executor, self._awaits)

    def staff(self, station: Station) -> None:
        work = functools.partial(self._work_with, self._placement(station))
        if self._workers == 1:
            station.add(Worker(station, awaits=self._awaits), work)
        else:
            Crew(station, self._workers, self._ordered).staff(work, self._awaits)

    async def _work_with(self, placed: AbstractContextManager[Function], worker: Worker) -> None:
        with placed as fn:
            await self.apply(fn, worker)

    def _placement(self, station: Station) -> AbstractContextManager[Function]:
        """Each worker of the run enters this, to get what it calls."""
        if self._executor is None:
            return nullcontext(self._fn)
        return placement.Placement(self._executor, self._fn, self._workers, station.end)

    async def apply(self, fn: Function, worker: Worker) -> None:
        raise NotImplementedError


class Map(Call):
    def __init__(self, *args: Any, at: Any = WHOLE, bulky: bool = False) -> None:
        super().__init__(*args, bulky=bulky)
        self._at = at

    async def apply(self, fn: Function, worker: Worker) -> None:
        at = self._at
        if worker.hurries and at is WHOLE and not self.bulky:
            await _map_in_a_hurry(fn, worker)
        while True:
            item, weight = await worker.take()
            try:
                result = fn(item if at is WHOLE else item[at])
                if type(result) is CoroutineType:
                    result = await result if worker.awaits else refuse(result)
                if at is not WHOLE:
                    result = _replaced(item, at, result)
            except BaseException as error:
                await worker.fail(item, weight, unless_stopping(error))
            else:
                item = None  # neither is held through a wait: it may be a device's memory
                await worker.give(result, weight)
            item = result = None


async def _map_in_a_hurry(fn: Function, worker: Worker) -> NoReturn:
    """`Map.apply` for one thread between bare links, with `take` and `give` spelled out.

    For a cheap function, those two calls would cost more than all the rest.
    """
    inbox, outbox, switch = worker.inbox, worker.outbox, worker.switch
    ready, held, capacity = inbox.gauge, outbox.gauge, outbox.capacity
    pop, recv, send = inbox.quickest_recv(), inbox.channel.recv, outbox.channel.send
    while True:
        if ready.buffered or (inbox.refill and inbox.refill()):
            item = pop()
        else:
            switch(STARVED)
            item = recv()
            switch(BUSY)
        try:
            if type(result := fn(item)) is CoroutineType:
                refuse(result)
        except BaseException as error:
            worker.position = outbox.items + worker.items_failed
            await worker.fail(item, 1, unless_stopping(error))
            del item
            continue
        del item
        if held.buffered < capacity:
            send(result)
        else:
            switch(BLOCKED)
            send(result)
            switch(BUSY)
        outbox.items += 1
        del result


class Filter(Call):
    async def apply(self, fn: Function, worker: Worker) -> None:
        while True:
            item, weight = await worker.take()
            try:
                answer = fn(item)
                if type(answer) is CoroutineType:
                    answer = await answer if worker.awaits else refuse(answer)
                keep = bool(answer)
            except BaseException as error:
                await worker.fail(item, weight, unless_stopping(error))
            else:
                await (worker.give(item, weight) if keep else worker.drop(weight))
            item = None


class FlatMap(Call):
    def length(self) -> None:
        return None

    async def apply(self, fn: Function, worker: Worker) -> None:
        while True:
            await self._expand(fn, worker, *await worker.take())

    async def _expand(self, fn: Function, worker: Worker, item: Any, weight: int) -> None:
        failure: BaseException | None
        try:
            pieces = fn(item)
            if type(pieces) is CoroutineType:
                pieces = await pieces if worker.awaits else refuse(pieces)
            # A channel or a pipeline is both kinds of iterable, and must not block a loop.
            awaits = isinstance(pieces, AsyncIterable)
            if awaits and not worker.awaits:
                awaits = False if isinstance(pieces, Iterable) else refuse(pieces)
            pieces = aiter(pieces) if awaits else iter(pieces)
        except BaseException as error:
            count, failure = 0, unless_stopping(error)
        else:
            count, failure = await give_each(pieces, awaits, worker, weight)
        try:
            if failure is None:
                await worker.drop(max(0, weight - count), items=count == 0)
            else:
                await worker.fail(item, max(0, weight - count), failure)
        finally:
            del failure  # its traceback refers to this frame, so the cycle would keep `item`


def _is_async_generator(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.isasyncgenfunction(fn) or inspect.isasyncgenfunction(type(fn).__call__)


def _replaced(item: Any, key: Any, value: Any) -> Any:
    """A copy of `item` with `value` at `key`."""
    changed = list(item) if isinstance(item, tuple) else copy.copy(item)
    changed[key] = value
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))(changed)
    return changed
