"""Where items come from."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from typing import Any

from chankit._core.errors import ChannelClosed
from chankit.channels.ends import Receiver
from chankit.pipeline.engine.failures import ending, unless_stopping, unmistakable
from chankit.pipeline.engine.iterators import give_each
from chankit.pipeline.engine.origin import ONE, Origin
from chankit.pipeline.engine.tally import STARVED
from chankit.pipeline.engine.wiring import Station, Wiring
from chankit.pipeline.engine.worker import Worker
from chankit.pipeline.stages.stage import Stage, Wires
from chankit.tasks.task import is_async

_KINDS = "an iterable, an async iterable or a channel"


class Source(Stage):
    def __init__(self, source: Any, name: str, capacity: int | None) -> None:
        super().__init__((), name, capacity)
        self._source = source
        self._spent: object = None
        self._spending = threading.Lock()
        if not _has_items(source) and (not callable(source) or is_async(source)):
            raise TypeError(
                f"stage {name!r}: the source must be {_KINDS}, or a plain function that returns "
                f"one, not a {type(source).__name__}"
            )

    def length(self, given: int) -> int | None:
        if not isinstance(self._source, Sized) or isinstance(self._source, Receiver):
            return None
        try:
            return len(self._source)
        except (TypeError, NotImplementedError, OverflowError):  # a stream, or a vast range
            return None

    total = length

    def wire(self, wiring: Wiring, may_refill: bool = False) -> Wires:
        # Reading these runs no user code and cannot block, so it needs no thread of its own.
        if not may_refill or type(self._source) not in (list, tuple, range) or self.capacity == 0:
            return (yield from super().wire(wiring))
        station = Station(wiring, self, ())
        wiring.sources.append(worker := Worker(station))
        messages: Iterator[Any] = iter(self._source)
        if not station.outbox.bare:
            messages = ((item, Origin(1, index)) for index, item in enumerate(messages))
        station.outbox.refill = functools.partial(_refill, messages, worker)
        return station.outbox

    def staff(self, station: Station) -> None:
        items = self._items()
        awaits = isinstance(items, AsyncIterable) and not isinstance(items, Iterable)
        worker = _Reader(station, awaits=awaits)
        station.wiring.sources.append(worker)
        station.elsewhere = lambda: worker.in_iterator
        body = _receive if isinstance(items, Receiver) else _iterate
        worker.plan(functools.partial(body, items))

    def _items(self) -> Any:
        items = self._source if _has_items(self._source) else self._source()
        if not _has_items(items):
            raise TypeError(
                f"stage {self.name!r}: the source function must return {_KINDS}, "
                f"not a {type(items).__name__}"
            )
        if isinstance(items, Iterator | AsyncIterator) and not isinstance(items, Receiver):
            with self._spending:
                spent, self._spent = self._spent, items
            if spent is items:
                raise RuntimeError(
                    f"stage {self.name!r}: its {type(items).__name__} is an iterator that an "
                    "earlier run has used. To run again, give a function that returns a new one"
                )
        return items


class _Reader(Worker):
    at_work = True

    def switch(self, phase: int) -> None:
        self.position = self.outbox.items  # it has no input, so a trace numbers what it gives
        super().switch(phase)


def _has_items(source: object) -> bool:
    indexed = hasattr(type(source), "__getitem__")  # `iter` takes a data set with nothing more
    return indexed or isinstance(source, Iterable | AsyncIterable)


def _refill(items: Iterator[Any], worker: Worker) -> bool:
    if not (messages := list(itertools.islice(items, worker.outbox.capacity))):
        worker.station.end(None)
        return False
    worker.created += (count := worker.outbox.stock(messages))
    return count > 0


async def _receive(channel: Receiver[Any], worker: Worker) -> None:
    while True:
        try:
            item = await worker.recv(channel, STARVED)
        except ChannelClosed as closed:
            if closed.error is None:
                return
            raise ending(unmistakable(closed.error, worker.station.name)) from None
        worker.created += 1
        await worker.give(item, ONE if worker.outbox.bare else Origin(1, worker.created - 1), False)
        del item


async def _iterate(items: Any, worker: Worker) -> None:
    worker.in_iterator = not worker.awaits
    try:
        iterator = aiter(items) if worker.awaits else _iter(items)
    except BaseException as error:  # even `ChannelClosed`, which would pass for the end
        worker.in_iterator = False
        raise worker.halt(unless_stopping(error)) from None
    worker.position, failure = await give_each(iterator, worker.awaits, worker)
    if failure is not None:
        raise worker.halt(unless_stopping(failure), 1)


def _iter(items: Any) -> Any:
    # `iter` would read a data set until an `IndexError`, which may come early, or never.
    if isinstance(items, Sized) and not isinstance(items, Iterable):
        return (items[index] for index in range(len(items)))  # type: ignore[index]
    return iter(items)
