"""One task of a stage: how it takes items, and what it can do with them.

Every stage is written once, as a coroutine. A worker that `awaits` runs it on an event loop. Any
other makes blocking calls, so the coroutine never suspends, and one step runs it on a thread.

An item that is passed to `give`, `fail` or `conclude` is theirs to account for, even if they raise.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any

from chankit._core.errors import ChannelClosed, annotate
from chankit._core.outcomes import Outcome
from chankit.channels.ends import Receiver, Sender
from chankit.pipeline.engine import reports
from chankit.pipeline.engine.failures import Failure, Fatal, ending, unless_stopping, unmistakable
from chankit.pipeline.engine.link import Link
from chankit.pipeline.engine.origin import Origin
from chankit.pipeline.engine.tally import BLOCKED, BUSY, IDLE, STARVED, Tally
from chankit.pipeline.engine.wiring import Station
from chankit.select.algorithm import aselect, select
from chankit.tasks.clock import asleep, sleep
from chankit.tasks.task import Task

Body = Callable[[Any], Coroutine[Any, Any, None]]

# A result and `None`, or else the item that failed and its error.
Verdict = tuple[Any, Origin, BaseException | None]


class Worker(Tally):
    """
    Attributes:
        hurries: whether it skips the clock for a call that will not wait, as most do not.
        in_iterator: whether its thread is in a call to a user's iterator.
    """

    inbox: Link
    in_iterator = False

    def __init__(self, station: Station, *, awaits: bool = False, timed: bool = True) -> None:
        wiring, track = station.wiring, station.track() if timed else None
        super().__init__(wiring.runtime.now, track, timed)
        self.station = station
        self.awaits = awaits
        self.outbox: Link = station.outbox
        if station.inputs:
            self.inbox = station.inputs[0]
        self.hurries = not awaits and track is None and wiring.leftovers is None
        station.workers.append(self)

    def plan(self, body: Body, *, leads: bool = True) -> Task[None]:
        """The stage ends when the task that `leads` does, or when any breaks."""
        work = functools.partial(self._work, body, leads)
        return self.station.wiring.plan(self.station, work, self.awaits)

    async def _work(self, body: Body, leads: bool) -> None:
        error = None
        self.switch(BUSY)
        try:
            with self.station.stream or nullcontext():
                await body(self)
        except ChannelClosed as closed:
            error = closed.error
        except BaseException as broken:
            error, leads = self.halt(unless_stopping(broken)).error, True
        finally:
            self.switch(IDLE)
        if leads:
            self.station.end(error)

    # Waits.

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

    async def select(self, *cases: Any, biased: bool = False) -> Outcome:
        """Select, and count the wait as starved."""
        self.switch(STARVED)
        try:
            if self.awaits:
                return await aselect(*cases, biased=biased)
            return select(*cases, biased=biased)
        finally:
            self.switch(BUSY)

    async def pause(self, seconds: float) -> None:
        await asleep(seconds) if self.awaits else sleep(seconds)

    # Items.

    async def take(self, timeout: float | None = None) -> tuple[Any, Origin]:
        """The next item and its origin. At the end of the input, `ChannelClosed`."""
        inbox = self.inbox
        if inbox.gauge.buffered and self.hurries:
            parcel = inbox.unpack(inbox.channel.recv())
        else:
            parcel = await self.wait_for_item(timeout)
        self.position += 1
        return parcel

    async def wait_for_item(self, timeout: float | None = None) -> tuple[Any, Origin]:
        inbox = self.inbox
        if inbox.refill is not None and not inbox.gauge.buffered:
            if self.awaits:  # nothing else may ever suspend it, if it drops every item
                await asleep(0)
            inbox.refill()
        parcel = inbox.unpack(await self.recv(inbox.channel, STARVED, timeout))
        self.at_work = True
        return parcel

    def sends_plainly(self) -> bool:
        """Whether a `give` that finds room is only a send, and a count of the link's `items`."""
        return self.hurries and self.outbox.bare and not self.outbox.recorded

    async def give(self, item: Any, origin: Origin, last: bool = True) -> None:
        """Pass on a result: the `last` that the current item has, or one of several."""
        outbox = self.outbox
        message = item if outbox.bare else (item, origin)
        if outbox.gauge.buffered < outbox.capacity and self.hurries:
            outbox.channel.send(message)
        else:
            try:
                await self.send(outbox.channel, message)
            except BaseException:
                self.station.abandon(item)
                raise
            self.at_work = not last
        outbox.items += 1
        if outbox.recorded:
            outbox.record(origin.weight)

    async def drop(self, weight: int, items: int = 1) -> None:
        """Be done with the current item, without a further result."""
        self.dropped += weight
        self.items_dropped += items

    async def conclude(self, verdicts: deque[Verdict]) -> None:
        """Give or fail each of several items, which are all that the current one has."""
        try:
            while verdicts:
                item, origin, error = verdicts.popleft()
                await (self.give(item, origin) if error is None else self.fail(item, origin, error))
        finally:
            self.station.abandon(*[verdict[0] for verdict in verdicts])

    # Failures.

    async def fail(self, item: Any, origin: Origin, error: BaseException, span: int = 1) -> None:
        """Report the failure of the last `span` items. End the stage, unless the run goes on."""
        station, wiring = self.station, self.station.wiring
        self.stop_if_asked(item, origin, error)
        where = f"index {origin.index} of the data set" if station.loads else self._where(span)
        limit = wiring.options.max_failures
        if not station.survives(error) or (limit is not None and next(wiring.failures) > limit):
            raise self._doom(item, origin, self._blame(self._as_fatal(error), where))
        failure = Failure(station.name, item, self._blame(error, where))
        failure.position = origin.index
        unit = "index" if station.loads else "position"
        try:
            refusal = await reports.report(failure, unit, wiring.options.errors, self.send)
        except BaseException as interruption:
            self.stop_if_asked(item, origin, interruption)
            refusal = interruption
        if refusal is not None:
            raise self._doom(item, origin, self._as_fatal(refusal)) from None
        self.failed += origin.weight

    def stop_if_asked(self, item: Any, origin: Origin, error: BaseException) -> None:
        """Raise if `error`, which ended the work on `item`, came of the task being stopped."""
        try:
            unless_stopping(error)
        except BaseException:
            if origin.weight:  # else its pieces have taken its place
                self.station.abandon(item)
            raise

    def halt(self, error: BaseException, span: int = 0) -> ChannelClosed:
        """What to raise to end the stage with `error`, which is its own and has no item."""
        error = self._blame(self._as_fatal(error), self._where(span))
        self.station.wiring.fatal.append((error, 0))
        return ending(error)

    def halt_after_items(self, error: BaseException) -> None:
        """Likewise end it, once every item is out."""
        raise self.halt(error)

    def _doom(self, item: Any, origin: Origin, error: BaseException) -> ChannelClosed:
        wiring = self.station.wiring
        wiring.fatal.append((error, origin.weight))
        if wiring.leftovers is not None and origin.weight:
            wiring.leftovers.add_unless_met(error, item)
        return ending(error)

    def _as_fatal(self, error: BaseException) -> BaseException:
        return unmistakable(error.error if isinstance(error, Fatal) else error, self.station.name)

    def _where(self, span: int) -> str | None:
        last = self.position
        which = f"item {last}" if span == 1 else f"items {last - span + 1} to {last}"
        return f"{which} (counting from 0)" if span else None

    def _blame(self, error: BaseException, where: str | None) -> BaseException:
        self.items_failed += 1
        annotate(
            error, f"in pipeline stage {self.station.name!r}{f', at {where}' if where else ''}"
        )
        return error
