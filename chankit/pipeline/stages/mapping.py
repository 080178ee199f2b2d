"""The stages that call a function on each item: `map`, `filter` and `flat_map`."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterable, Iterable
from types import CoroutineType
from typing import Any, Final, NoReturn

from chankit.pipeline.engine.failures import refuse
from chankit.pipeline.engine.iterators import give_each
from chankit.pipeline.engine.origin import ONE, Origin
from chankit.pipeline.engine.tally import BLOCKED, BUSY, STARVED
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.executors.placement import Function
from chankit.pipeline.stages.calling import Caller
from chankit.pipeline.stages.calls import Call

WHOLE: Final[Any] = object()


class _Counted(Call):
    """A `map` or a `filter`. Each has its own random numbers, by how many came before it."""

    def __init__(self, *args: Any, bulky: bool = False) -> None:
        super().__init__(*args, bulky=bulky)
        self.keeps_place = self._ordered
        self.calls += not bulky  # a transfer is no `map` to its user


class Map(_Counted):
    def __init__(self, *args: Any, at: Any = WHOLE, bulky: bool = False) -> None:
        super().__init__(*args, bulky=bulky)
        self._at = at

    async def apply(self, call: Caller, worker: Worker) -> None:
        at, fn, is_plain = self._at, call.fn, call.is_plain
        if is_plain and at is WHOLE and worker.inbox.bare and worker.sends_plainly():
            await _map_in_a_hurry(fn, worker)
        while True:
            item, origin = await worker.take()
            try:
                part = item if at is WHOLE else item[at]
                if not is_plain:
                    result, failure = await call(part, self.key_of(origin, worker))
                    if failure is not None:
                        raise failure
                elif type(result := fn(part)) is CoroutineType:
                    result = await result if worker.awaits else refuse(result)
                if at is not WHOLE:
                    result = _replaced(item, at, result)
            except BaseException as error:
                await worker.fail(item, origin, error)
            else:
                item = part = None  # neither is held through a wait: it may be a device's memory
                await worker.give(result, origin)
            finally:
                item = part = result = failure = None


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
            await worker.fail(item, ONE, error)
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


class Filter(_Counted):
    def length(self, given: int) -> None:
        return None

    async def apply(self, call: Caller, worker: Worker) -> None:
        fn, is_plain = call.fn, call.is_plain
        while True:
            item, origin = await worker.take()
            try:
                if not is_plain:
                    answer, failure = await call(item, self.key_of(origin, worker))
                    if failure is not None:
                        raise failure
                elif type(answer := fn(item)) is CoroutineType:
                    answer = await answer if worker.awaits else refuse(answer)
                keep = bool(answer)
            except BaseException as error:
                await worker.fail(item, origin, error)
            else:
                await (worker.give(item, origin) if keep else worker.drop(origin.weight))
            finally:
                item = failure = None


class FlatMap(Call):
    def length(self, given: int) -> None:
        return None

    total = length

    async def apply(self, call: Caller, worker: Worker) -> None:
        while True:
            await self._expand(call.fn, worker, *await worker.take())

    async def _expand(self, fn: Function, worker: Worker, item: Any, origin: Origin) -> None:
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
            count, failure = 0, error
        else:
            count, failure = await give_each(pieces, awaits, worker, item, origin)
        try:
            left = max(0, origin.weight - count)
            if failure is None:
                await worker.drop(left, items=count == 0)
            else:
                await worker.fail(item, origin.weighing(left), failure)
        finally:
            del failure  # its traceback refers to this frame, so the cycle would keep `item`


def _replaced(item: Any, key: Any, value: Any) -> Any:
    """A copy of `item` with `value` at `key`."""
    changed = list(item) if isinstance(item, tuple) else copy.copy(item)
    changed[key] = value
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))(changed)
    return changed
