"""The channel between two stages, and the count of what went through it.

A run accounts for every item of its source. So each item travels with a *weight*: how many items
it stands for, which is more than one for a batch.

Stages use only a channel's public calls. Whatever they need of its inner state, they get here.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

from chankit.channels.channel import Duplex

# Room for the weights of items that cancelled receivers put back, on top of a full buffer.
_PUT_BACK = 64


class Link:
    """A channel with one sender, so that it always holds the latest items that were sent.

    It carries `(item, weight)` pairs, unless it is `bare`: because every weight is 1, or because a
    user's code reads it.

    Attributes:
        held: its buffer, to look at without the lock. With one reader and one sender, that tells
            whether a call will wait. A native channel's is always empty.
        stop: tells the sender that nobody will read any more.
        items: how many were sent, as counted by the sender.
        recorded: whether the sender must also call `record`, because weights would be lost.
        refill: if set, the link has no sending task. Its reader calls this when it is empty, and
            learns whether it has items again.
    """

    def __init__(self, channel: Duplex[Any], stop: Callable[[], object], weighty: bool) -> None:
        self.channel, self._state, self.stop = channel, channel._state, stop
        self.held: Sized = self._state.buffer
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
        self._state.buffer.extend(itertools.islice(items, self.capacity))  # only we use the channel
        self.items += (count := len(self.held))
        return count

    def quickest_recv(self) -> Callable[[], Any]:
        """How its one reader receives an item that is `held`."""
        return self._state.buffer.popleft if self.refill else self.channel.recv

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
        self._left_over = len(self._state.run(self._state.recv_some, self.capacity + _PUT_BACK))
