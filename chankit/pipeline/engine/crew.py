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
from typing import Any, Final

from chankit._core.errors import ChannelClosed
from chankit.channels.channel import Channel
from chankit.pipeline.engine.wiring import Body, Station
from chankit.pipeline.engine.worker import STARVED, Worker

# Each place costs a channel before the first item comes, so a vast capacity must not set them.
MOST_SPARE_PLACES: Final = 1024


class _News(enum.Enum):
    PIECE = enum.auto()
    RESULT = enum.auto()
    DROPPED = enum.auto()
    FAILED = enum.auto()
    ENDED = enum.auto()


class Crew:
    def __init__(self, station: Station, size: int, ordered: bool) -> None:
        places = 2 * size + min(station.outbox.capacity, MOST_SPARE_PLACES)
        self.window: Channel[None] = Channel(places, name=f"window of {station.name}")
        self.turn: Channel[int] = Channel(1, name=f"input of {station.name}")
        self.turn.send(0)
        self.lanes: list[Channel[Any]] = [
            Channel(1 if ordered else size, name=f"results of {station.name}")
            for _ in range(places if ordered else 1)
        ]
        for lane in self.lanes:
            station.wiring.link(lane, station.stop)  # so that leaving the run empties it
        self.unfinished: set[int] = set()
        self._station, self._size = station, size

    def staff(self, body: Body, awaits: bool) -> None:
        station = self._station
        for _ in range(self._size):
            station.add(_Member(station, self, awaits), body, leads=False)
        station.add(Worker(station, awaits=awaits, timed=False), self._collect)

    async def _collect(self, worker: Worker) -> None:
        # The earliest end so far, and the items before it, which must come out first.
        end: ChannelClosed | None = None
        end_at, awaited = 0, set[int]()
        lanes = itertools.cycle(self.lanes)
        lane = next(lanes)
        while end is None or awaited:
            position, news, details = await worker.recv(lane, STARVED)
            if end is not None and position > end_at:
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
        raise end


async def _act(worker: Worker, news: _News, details: Any) -> None:
    if news is _News.DROPPED:
        await worker.drop(*details)
    elif news is _News.FAILED:
        await worker.fail(*details)
    elif news is _News.ENDED:
        raise details
    else:
        await worker.give(*details)


class _Member(Worker):
    def __init__(self, station: Station, crew: Crew, awaits: bool) -> None:
        super().__init__(station, awaits=awaits)
        self._crew, self.hurries = crew, False

    async def take(self, timeout: float | None = None) -> tuple[Any, int]:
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
        await self.send(crew.turn, self.position + 1)
        self.at_work = True
        return parcel

    async def give(self, item: Any, weight: int, last: bool = True) -> None:
        await self._post(_News.RESULT if last else _News.PIECE, (item, weight))

    async def drop(self, weight: int, items: int = 1) -> None:
        await self._post(_News.DROPPED, (weight, items))

    async def fail(self, item: Any, weight: int, error: BaseException, span: int = 1) -> None:
        if not self.station.wiring.survives(error):
            self._crew.turn.close()  # no later item can come out, so begin none
        await self._post(_News.FAILED, (item, weight, error, span))

    async def _post(self, news: _News, details: Any) -> None:
        lanes = self._crew.lanes
        await self.send(lanes[self.position % len(lanes)], (self.position, news, details))
        self.at_work = news is _News.PIECE
