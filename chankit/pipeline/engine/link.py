"""The channel between two stages, and the count of what went through it.

A run accounts for every item of its source. So each item travels with a *weight*: how many items
it stands for, which is more than one for a batch.

Stages use only a channel's public calls. Whatever they need of its inner state, they get here.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from chankit.channels.channel import Duplex

# Room for the weights of items that cancelled receivers put back, on top of a full buffer.
_PUT_BACK = 64


class Gauge(Protocol):
    @property
    def buffered(self) -> int: ...


class Link:
    """A channel with one sender, so that it always holds the latest items that were sent.

    It carries `(item, weight)` pairs, unless it is `bare`: because every weight is 1, or because a
    user's code reads it.

    Attributes:
        gauge: says how many items are `buffered`, without the lock. With one reader and one sender,
            that tells whether a call will wait. A native channel's always says 0.
        stop: tells the sender that nobody will read any more.
        items: how many were sent, as counted by the sender.
        recorded: whether the sender must also call `record`, because weights would be lost.
        refill: if set, the link has no sending task. Its reader calls this when it is empty, and
            learns whether it has items again.
    """

    def __init__(self, channel: Duplex[Any], stop: Callable[[], object], weighty: bool) -> None:
        self.channel, self._state, self.stop = channel, channel._state, stop
        self.gauge: Gauge = self._state
        self.capacity = int(channel.capacity)
        self.bare = not weighty
        self.recorded = self._state.overflow != "block"
        self.refill: Callable[[], bool] | None = None
        self.items = self.dropped_items = self.dropped = 0
        self._sent = 0
        self._left_over: int | None = None
        self._latest: deque[int] = deque(maxlen=self.capacity + _PUT_BACK)

    def expose(self) -> Link:
        """Make it bare, before anything is sent."""
        self.recorded |= not self.bare
        self.bare = True
        return self

    def unpack(self, message: Any) -> tuple[Any, int]:
        """The item and the weight of something that was received."""
        return (message, 1) if self.bare else message

    def stock(self, items: Iterator[Any]) -> int:
        """For `refill`: fill the empty buffer from `items`, and return how many that took."""
        batch = list(itertools.islice(items, self.capacity))
        self._state.run(self._state.send_some, batch, 0)
        self.items += len(batch)
        return len(batch)

    def quickest_recv(self) -> Callable[[], Any]:
        """How its one reader receives an item that is buffered."""
        return self._state.poll if self.refill else self.channel.recv

    def record(self, weight: int) -> None:
        """Note a send that has happened, and whatever it pushed out."""
        self._sent += weight
        self._latest.append(weight)
        state = self._state
        if state.dropped > self.dropped_items:
            self.dropped_items += 1
            if state.overflow == "drop_newest":
                self.dropped += self._latest.pop()
            else:
                self.dropped += self._latest[-1 - self.capacity]

    def unread(self) -> int:
        """How many items it holds, or held when it was discarded."""
        state = self._state
        return state.run(state.size) if self._left_over is None else self._left_over

    def received(self) -> int:
        """The weight that readers have taken from a bare link."""
        sent = self._sent if self.recorded else self.items
        latest_first = itertools.chain(reversed(self._latest.copy()), itertools.repeat(1))
        return max(0, sent - self.dropped - sum(itertools.islice(latest_first, self.unread())))

    def shut(self, error: BaseException) -> None:
        """Close it. Unlike the channel's own call, this is no place for a simulation to switch."""
        self._state.run(self._state.close, error)

    def discard(self, error: BaseException) -> None:
        """Close it, and let go of what it holds."""
        self.shut(error)
        left_over: list[Any] = []
        self._state.run(self._state.recv_some, left_over, self.capacity + _PUT_BACK)
        self._left_over = len(left_over)
