"""How other threads reach an event loop."""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from chankit._core.weak import hold_weakly

Callback = Callable[[], object]

_mailboxes: dict[int, weakref.ref[Mailbox]] = {}


class Mailbox:
    """Wakes its loop once for all the callbacks that come before the loop gets to them.

    A poster adds its callback, and then wakes the loop unless this `_round` has been announced.
    The loop begins a new round and then reads the callbacks. One sees the other, so there is no
    lock. A round counts as announced only afterwards, so a signal handler may post, and then wait.
    A callback may be a whole step of a task.

    Attributes:
        is_closed: says whether the loop is. For asyncio's and uvloop's, it runs no Python code.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._callbacks: deque[Callback] = deque()
        self._round, self._announced, self._delivered = 1, 0, 0
        self._queue: Callable[[Callback], object] = loop.call_soon_threadsafe
        self.is_closed: Callable[[], bool] = loop.is_closed
        if isinstance(loop, asyncio.BaseEventLoop):
            self._queue = functools.partial(loop._call_soon, args=(), context=None)  # type: ignore[attr-defined]
        if type(loop).is_closed is asyncio.BaseEventLoop.is_closed:
            self.is_closed = functools.partial(getattr, loop, "_closed")

    def post(self, callback: Callback) -> None:
        """Run `callback` on the loop. A closed loop has nobody left to tell."""
        if self.is_closed():
            self._callbacks.clear()
        else:
            self._callbacks.append(callback)
            if self._round != self._announced:
                self._announce()

    def post_alone(self, callback: Callback) -> None:
        """`post` for a simulation, whose printed schedules count the loop's callbacks."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def _announce(self) -> None:
        if (round_ := self._round) == self._announced:
            return
        try:
            # Twice, with one wake-up. Ctrl-C can make a loop drop a callback, and if that were
            # the only one, nobody would ever announce another round.
            self._queue(deliver := functools.partial(self._deliver, round_))
            self._loop.call_soon_threadsafe(deliver)
            self._announced = round_
        except RuntimeError:
            if not self.is_closed():
                raise

    def _deliver(self, announced: int) -> None:
        if announced <= self._delivered:  # a later round waits its turn, or it would starve the I/O
            return
        round_, callbacks = self._round, self._callbacks
        self._round = round_ + 1
        try:
            for _ in range(len(callbacks)):
                callbacks[0]()  # each is safe to repeat, so it stays until it has surely run
                if self._delivered >= round_:  # a task ran the loop again, as nest_asyncio lets it
                    return
                callbacks.popleft()
            self._delivered = round_
        except BaseException:
            if callbacks:
                self._loop.call_soon(callbacks.popleft())
            self._announce()
            raise


def mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox:
    """It lasts as long as the strands that use it, and keeps the loop alive until then."""
    reference = _mailboxes.get(id(loop))
    if reference is None or (mailbox := reference()) is None:
        mailbox = hold_weakly(_mailboxes, id(loop), Mailbox(loop))
    return mailbox
