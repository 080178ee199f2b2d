"""Several workers on one stage.

Members take turns at the input, so that each item gets a position. They post what becomes of it
in a *lane*, and one collector acts on those reports as a lone worker would. In order, each
position has a lane to itself, which the collector reads in turn. Otherwise all share one.

A member needs a place in the *window* for each item, and keeps it until the collector is done
with that item. So a slow item holds up at most a window's worth behind it.
"""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, Final

from chankit._core.errors import ChannelClosed
from chankit.channels.channel import Channel
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.tally import STARVED
from chankit.pipeline.engine.wiring import Station
from chankit.pipeline.engine.worker import Body, Verdict, Worker
from chankit.tasks.task import Task

# Each place costs a channel before the first item comes, so a vast capacity must not set them.
MOST_SPARE_PLACES: Final = 1024


class _News(enum.Enum):
    PIECE = enum.auto()
    RESULT = enum.auto()
    VERDICTS = enum.auto()
    DROPPED = enum.auto()
    FAILED = enum.auto()
    ENDED = enum.auto()


class _Lane(Link):
    def items_in(self, message: Any) -> Sequence[Any]:
        return _items_in(*message[1:])


def _items_in(news: _News, details: Any) -> Sequence[Any]:
    if news is _News.VERDICTS:
        return [verdict[0] for verdict in details]
    return [] if news in (_News.DROPPED, _News.ENDED) or not details[1].weight else details[:1]


class Crew:
    """It has two places for each member, and `spare` more."""

    def __init__(self, station: Station, size: int, ordered: bool, spare: int) -> None:
        places = 2 * size + min(spare, MOST_SPARE_PLACES)
        self.window: Channel[None] = Channel(places, name=f"window of {station.name}")
        self.turn: Channel[int] = Channel(1, name=f"input of {station.name}")
        self.turn.send(0)
        self.lanes: list[Channel[Any]] = [
            Channel(1 if ordered else size, name=f"results of {station.name}")
            for _ in range(places if ordered else 1)
        ]
        # So that leaving the run empties them.
        station.wiring.links += [_Lane(lane, station.cut, bare=True) for lane in self.lanes]
        self.unfinished: set[int] = set()
        self.last_errors: list[BaseException] = []
        self._station, self._size = station, size
        self._awaited: list[Task[None]] = []

    def staff(self, body: Body, awaits: bool, may_fail_last: bool = False) -> None:
        """If a member `may_fail_last`, after its items, the stage's end waits for them all."""
        station = self._station
        tasks = [_Member(station, self, awaits).plan(body, leads=False) for _ in range(self._size)]
        self._awaited = tasks if may_fail_last else []
        Worker(station, awaits=awaits, timed=False).plan(self._collect)

    async def _collect(self, worker: Worker) -> None:
        # The earliest end so far, and the items before it, which must come out first.
        end: ChannelClosed | None = None
        end_at, awaited = 0, set[int]()
        lanes = itertools.cycle(self.lanes)
        lane = next(lanes)
        while end is None or awaited:
            position, news, details = await worker.recv(lane, STARVED)
            if end is not None and position > end_at:
                self._station.abandon(*_items_in(news, details))
                continue
            worker.position = position
            try:
                await _act(worker, news, details)
            except ChannelClosed as closed:
                self.turn.close()
                end, end_at = closed, position
                awaited = {earlier for earlier in self.unfinished.copy() if earlier < position}
            del details
            if news is not _News.PIECE:
                awaited.discard(position)
                self.unfinished.discard(position)
                await worker.recv(self.window, STARVED)
                lane = next(lanes)
        if end.error is None:
            for task in self._awaited:
                await worker.select(task)
            for error in self.last_errors:
                worker.halt_after_items(error)
        raise end


async def _act(worker: Worker, news: _News, details: Any) -> None:
    if news is _News.FAILED:
        await worker.fail(*details)
    elif news is _News.VERDICTS:
        await worker.conclude(details)
    elif news is _News.ENDED:
        raise details
    elif news is not _News.DROPPED:
        await worker.give(*details)


class _Member(Worker):
    def __init__(self, station: Station, crew: Crew, awaits: bool) -> None:
        super().__init__(station, awaits=awaits)
        self._crew, self.hurries = crew, False

    async def take(self, timeout: float | None = None) -> tuple[Any, Origin]:
        crew = self._crew
        await self.send(crew.window, None)
        self.position = await self.recv(crew.turn, STARVED)
        try:
            parcel = await self.wait_for_item()
        except ChannelClosed as closed:
            crew.turn.close()
            await self._post(_News.ENDED, closed)
            raise
        crew.unfinished.add(self.position)
        self.at_work = False
        try:
            await self.send(crew.turn, self.position + 1)
        except BaseException:
            self.station.abandon(*self.inbox.items_in(parcel[0] if self.inbox.bare else parcel))
            raise
        self.at_work = True
        return parcel

    async def give(self, item: Any, origin: Origin, last: bool = True) -> None:
        await self._post(_News.RESULT if last else _News.PIECE, (item, origin))

    async def drop(self, weight: int, items: int = 1) -> None:
        await super().drop(weight, items)  # here, since a lane that is left could not give it back
        await self._post(_News.DROPPED, None)

    async def conclude(self, verdicts: deque[Verdict]) -> None:
        await self._post(_News.VERDICTS, verdicts)

    async def fail(self, item: Any, origin: Origin, error: BaseException, span: int = 1) -> None:
        self.stop_if_asked(item, origin, error)
        if not self.station.survives(error):
            self._crew.turn.close()  # no later item can come out, so begin none
        await self._post(_News.FAILED, (item, origin, error, span))

    def halt_after_items(self, error: BaseException) -> None:
        self._crew.last_errors.append(error)

    async def _post(self, news: _News, details: Any) -> None:
        lanes = self._crew.lanes
        try:
            await self.send(lanes[self.position % len(lanes)], (self.position, news, details))
        except BaseException:
            self.station.abandon(*_items_in(news, details))
            raise
        self.at_work = news is _News.PIECE
