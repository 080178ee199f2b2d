"""The channel between two stages, and the count of what went through it.

Stages use only a channel's public calls. Whatever they need of its inner state, they get here.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from chankit.channels.channel import Channel, Duplex
from chankit.pipeline.engine.observed import ObservedState
from chankit.pipeline.engine.origin import ONE, Origin

# Room for the weights of items that cancelled receivers put back, on top of a full buffer.
_PUT_BACK = 64


class Gauge(Protocol):
    @property
    def buffered(self) -> int: ...


class Link:
    """A channel with one sender, so that it always holds the latest items that were sent.

    It carries `(item, origin)` pairs, unless it is `bare`: because every origin is `ONE`, or
    because a user's code reads it.

    Attributes:
        gauge: says how many items are `buffered`, without the lock. With one reader and one sender,
            that tells whether a call will wait. A native channel's always says 0.
        cut: stops the sender, and returns the links that this leaves with no reader.
        items: how many were sent, as counted by the sender.
        recorded: whether the sender must also call `record`, because weights would be lost.
        refill: if set, the link has no sending task. Its reader calls this when it is empty, and
            learns whether it has items again.
    """

    def __init__(self, channel: Duplex[Any], cut: Callable[[], Sequence[Link]], bare: bool) -> None:
        self.channel, self._state, self.cut = channel, channel._state, cut
        self.gauge: Gauge = self._state
        self.capacity = int(channel.capacity)
        self.bare = bare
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

    def expose_and_follow(self) -> ObservedState:
        """Instead, unpack each item as it is received, and return what knows the latest origin."""
        self.recorded = True
        (state := self.observe()).unpacks = True
        return state

    def observe(self) -> ObservedState:
        """Before anything is sent."""
        if not isinstance(state := self._state, ObservedState):
            state = ObservedState(state.capacity, state.element, state.name, state.overflow)
            self.channel, self._state, self.gauge = Channel._over(state), state, state
        return state

    def stop(self) -> None:
        """Tell every stage before it that nobody will read any more."""
        links = [self]
        while links:
            links += reversed(links.pop().cut())

    def unpack(self, message: Any) -> tuple[Any, Origin]:
        return (message, ONE) if self.bare else message

    def put(self, item: Any, origin: Origin, receipt: list[int]) -> None:
        """Send from inside a step of its own channel, if that needs no waiting.

        `receipt` gets how many went, for the sender to `count`. Ctrl-C could lose a return value.
        """
        receipt += map(self._state.send_some, [[item if self.bare else (item, origin)]], [0])

    def count(self, origin: Origin) -> None:
        self.items += 1
        if self.recorded:
            self.record(origin.weight)

    def stock(self, messages: list[Any]) -> int:
        """For `refill`: put them in the empty buffer. Return how many: none if the run is left."""
        count: int = self._state.run(self._state.send_some, messages, 0)
        self.items += count
        return count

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

    def discard(self, error: BaseException) -> list[Any]:
        """Close it, and take out the items that it holds."""
        self.shut(error)
        left_over: list[Any] = []
        state = self._state
        empty_into = state.empty_into if isinstance(state, ObservedState) else state.recv_some
        state.run(empty_into, left_over, self.capacity + _PUT_BACK)
        self._left_over = len(left_over)
        return [item for message in left_over for item in self.items_in(message)]

    def items_in(self, message: Any) -> Sequence[Any]:
        return [self.unpack(message)[0]]
