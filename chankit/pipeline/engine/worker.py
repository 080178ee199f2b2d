"""One task of a stage: how it waits, and what it counts.

Every stage is written once, as a coroutine. A worker that `awaits` runs it on an event loop. Any
other makes blocking calls, so the coroutine never suspends, and one step runs it on a thread.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from chankit._core.errors import ChannelClosed, annotate
from chankit.channels.ends import Receiver, Sender
from chankit.pipeline.engine.failures import Failure, ending, unmistakable
from chankit.tasks.clock import asleep

if TYPE_CHECKING:
    from chankit.pipeline.engine.link import Link
    from chankit.pipeline.engine.wiring import Station

BUSY: Final = 0
STARVED: Final = 1
BLOCKED: Final = 2
IDLE: Final = 3


class Worker:
    """Only its own task changes it, so the counts need no lock.

    Attributes:
        position: of the item last taken, in the stage's input.
        hurries: whether it skips the clock for a call that will not wait, as most do not.
        at_work: whether being busy now is work on an item, which a trace should show.
        in_iterator: whether its thread is in a call to a user's iterator.
        seconds: by phase, up to `since`, when the current `phase` began.
        created, dropped, failed: the weight that it has added to the run, and taken out.
        items_dropped, items_failed: those items, with a batch counted as one.
    """

    inbox: Link
    at_work = False
    in_iterator = False

    def __init__(self, station: Station, *, awaits: bool = False, timed: bool = True) -> None:
        self.station = station
        self.awaits = awaits
        self.timed = timed
        self.outbox: Link = station.outbox
        if station.inputs:
            self.inbox = station.inputs[0]
        self.position = -1
        self.created = self.dropped = self.failed = 0
        self.items_dropped = self.items_failed = 0
        self._now = station.wiring.runtime.now
        self._track = station.track() if timed else None
        self.hurries = not awaits and self._track is None
        self.seconds = [0.0] * 4
        self.phase, self.since = IDLE, self._now()

    def switch(self, phase: int) -> None:
        """End the current phase, and begin another."""
        now, ended, since = self._now(), self.phase, self.since
        self.phase, self.since = phase, now
        self.seconds[ended] += now - since
        if self._track is not None and (self.at_work or ended != BUSY):
            self._track.add(ended, since, now, self.position)

    async def recv(self, channel: Receiver[Any], phase: int, timeout: float | None = None) -> Any:
        """Receive, and count the wait as `phase`."""
        self.switch(phase)
        try:
            if self.awaits:
                return await channel.arecv(timeout=timeout)
            return channel.recv(timeout=timeout)
        finally:
            self.switch(BUSY)

    async def send(self, channel: Sender[Any], message: Any) -> None:
        """Send, and count the wait as blocked."""
        self.switch(BLOCKED)
        try:
            await channel.asend(message) if self.awaits else channel.send(message)
        finally:
            self.switch(BUSY)

    async def take(self, timeout: float | None = None) -> tuple[Any, int]:
        """The next item and its weight. At the end of the input, `ChannelClosed`."""
        inbox = self.inbox
        if inbox.gauge.buffered and self.hurries:
            parcel = inbox.unpack(inbox.channel.recv())
        else:
            parcel = await self.wait_for_item(timeout)
        self.position += 1
        return parcel

    async def wait_for_item(self, timeout: float | None = None) -> tuple[Any, int]:
        inbox = self.inbox
        if inbox.refill is not None and not inbox.gauge.buffered:
            if self.awaits:  # nothing else may ever suspend it, if it drops every item
                await asleep(0)
            inbox.refill()
        parcel = inbox.unpack(await self.recv(inbox.channel, STARVED, timeout))
        self.at_work = True
        return parcel

    async def give(self, item: Any, weight: int, last: bool = True) -> None:
        """Pass on a result: the `last` that the current item has, or one of several."""
        outbox = self.outbox
        message = item if outbox.bare else (item, weight)
        if outbox.gauge.buffered < outbox.capacity and self.hurries:
            outbox.channel.send(message)
        else:
            await self.send(outbox.channel, message)
            self.at_work = not last
        outbox.items += 1
        if outbox.recorded:
            outbox.record(weight)

    async def drop(self, weight: int, items: int = 1) -> None:
        """Be done with the current item, without a further result."""
        self.dropped += weight
        self.items_dropped += items

    async def fail(self, item: Any, weight: int, error: BaseException, span: int = 1) -> None:
        """Report the failure of the last `span` items. End the stage, unless the run goes on."""
        station = self.station
        if not station.wiring.survives(error):
            raise self.halt(weight, error, span)
        self._blame(error, span)
        try:
            await self.send(station.wiring.errors, Failure(station.name, item, error))
        except (ChannelClosed, TypeError) as refusal:
            annotate(error, f"it could not be sent to errors=, because {refusal}")
            raise self._fatal(weight, unmistakable(error, station.name)) from None
        self.failed += weight

    def halt(self, weight: int, error: BaseException, span: int = 0) -> ChannelClosed:
        """What to raise to end the stage with `error`, which is its own."""
        error = unmistakable(error, self.station.name)
        self._blame(error, span)
        return self._fatal(weight, error)

    def _blame(self, error: BaseException, span: int) -> None:
        self.items_failed += 1
        last = self.position
        which = f"item {last}" if span == 1 else f"items {last - span + 1} to {last}"
        where = f", at {which} (counting from 0)" if span else ""
        annotate(error, f"in pipeline stage {self.station.name!r}{where}")

    def _fatal(self, weight: int, error: BaseException) -> ChannelClosed:
        self.station.wiring.fatal.append((error, weight))
        return ending(error)
