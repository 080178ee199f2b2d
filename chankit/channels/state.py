"""A channel's state, and every transition of it."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn

from chankit._core.errors import ChannelClosed
from chankit._core.frames import callers_place, short
from chankit._core.monitor import Monitor
from chankit._core.selectable import BLOCKED, Port, Shut
from chankit._core.wait_queue import Departure, Entry, WaitQueue
from chankit._core.waiter import Waiter, WaiterEntry
from chankit.channels.elements import ANYTHING, ElementType

Overflow = Literal["block", "drop_oldest", "drop_newest"]


class ChannelStats(NamedTuple):
    """A channel at one instant."""

    buffered: int
    waiting_senders: int
    waiting_receivers: int
    dropped: int


class ChannelState(Monitor):
    """The methods are steps, to be called through `run`, unless they say otherwise.

    Between steps, counting only live entries:
    - no receiver waits while an item is held;
    - no sender waits while there is room, so a new sender cannot overtake one;
    - nobody waits once it is closed;
    - the buffer is within the capacity. Items that were put back come on top of that.
    """

    __slots__ = (
        "_made_at",
        "buffer",
        "capacity",
        "classes",
        "dropped",
        "element",
        "may_pop",
        "name",
        "overflow",
        "push_below",
        "receivers",
        "returned",
        "senders",
        "shut",
        "tickets",
    )

    def __init__(
        self,
        capacity: float,
        element: ElementType = ANYTHING,
        name: str | None = None,
        overflow: Overflow = "block",
    ) -> None:
        super().__init__()
        self.capacity = capacity
        self.name = name
        self.overflow = overflow
        self.buffer: deque[Any] = deque()
        # Items that were put back, by ticket: the order in which they were first handed over.
        self.returned: list[tuple[int, Any]] = []
        self.senders = WaitQueue()
        self.receivers = WaitQueue()
        self.shut: Shut | None = None
        self.dropped = 0
        self.tickets = itertools.count(1)
        self._made_at = None if name else callers_place()
        # What shortcuts may do without waking anybody, as `settle` last worked it out.
        self.push_below = capacity
        self.may_pop = True
        self.retype(element)

    def __str__(self) -> str:
        if self.name:
            return f"channel {self.name!r}"
        return f"the channel made at {short(self._made_at)}" if self._made_at else "a channel"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle or copy {self}: a channel joins the threads and coroutines of one "
            "process. Pass its items to other processes instead"
        )

    def retype(self, element: ElementType) -> None:
        self.element, self.classes = element, element.classes

    def sending(self, item: Any) -> Port:
        """Not a step. Check `item`, and return the port that sends it."""
        self.element.check(item, self)
        return SendPort(self, item)

    def receiving(self) -> Port:
        """Not a step."""
        return ReceivePort(self)

    def batch(self, items: Any) -> Sequence[Any]:
        """Not a step. Check all of `items`, and return them in a form for `send_some`."""
        batch = list(items)
        self.element.check_all(batch, self)
        return batch

    def is_closed(self) -> bool:
        """Not a step."""
        return self.shut is not None

    def closed_error(self, shut: Shut) -> BaseException:
        """Not a step. What a call raises on meeting the close."""
        return ChannelClosed(f"{self} is closed", shut.error)

    def size(self) -> int:
        return len(self.buffer) + len(self.returned)

    def stats(self) -> ChannelStats:
        waiting = self.senders.count_live(), self.receivers.count_live()
        return ChannelStats(self.size(), *waiting, self.dropped)

    def can_send(self) -> bool:
        return self.shut is None and (
            self.size() < self.capacity or self.overflow != "block" or self.receivers.has_live()
        )

    def can_recv(self) -> bool:
        return bool(self.buffer or self.returned) or self.senders.has_live()

    def send(self, item: Any) -> Any:
        if self.shut is not None:
            return self.shut
        receivers = self.receivers
        if receivers and receivers.give_to_oldest(item, next(self.tickets), self.departed):
            return None
        if len(self.buffer) + len(self.returned) < self.capacity:
            self.buffer.append(item)
        elif self.overflow == "block":
            return BLOCKED
        else:
            self.dropped += 1
            if self.overflow == "drop_oldest":
                self.departed.append(Departure(self.recv()))
                self.buffer.append(item)
        return None

    def recv(self) -> Any:
        if self.returned:
            return self.returned.pop(0)[1]
        if self.buffer:
            return self.buffer.popleft()
        if self.senders and (entry := self.senders.take_from_oldest(self.departed)):
            return entry.item
        return self.shut or BLOCKED

    def send_some(self, items: Sequence[Any], start: int) -> int:
        """Send from `items[start:]` for as long as that needs no waiting. Return the new start."""
        while start < len(items) and self.shut is None:
            room = 0 if self.receivers else self.capacity - self.size()
            if room > 0:
                stop = int(min(start + room, len(items)))
                self.buffer.extend(items[start:stop])
                start = stop
            elif self.send(items[start]) is BLOCKED:
                break
            else:
                start += 1
        return start

    def recv_some(self, limit: int) -> list[Any]:
        """Take up to `limit` items that need no waiting."""
        items: list[Any] = []
        while len(items) < limit:
            if self.returned or not self.buffer:
                if (item := self.recv()) is BLOCKED or type(item) is Shut:
                    break
                items.append(item)
            elif len(self.buffer) <= limit - len(items):
                items += self.buffer
                self.buffer.clear()
            else:
                items += map(deque.popleft, itertools.repeat(self.buffer, limit - len(items)))
        return items

    def put_back(self, item: Any, ticket: int) -> None:
        bisect.insort(self.returned, (ticket, item), key=operator.itemgetter(0))

    def close(self, error: BaseException | None) -> None:
        if self.shut is None:
            self.shut = Shut(error)

    def settle(self) -> None:
        while self.returned and self.receivers:
            ticket, item = oldest = self.returned.pop(0)
            if not self.receivers.give_to_oldest(item, ticket, self.departed):
                self.returned.insert(0, oldest)
        if self.shut is not None:
            self.senders.give_to_all(self.shut, self.departed)
            self.receivers.give_to_all(self.shut, self.departed)
        while self.senders and len(self.buffer) + len(self.returned) < self.capacity:
            if entry := self.senders.take_from_oldest(self.departed):
                self.buffer.append(entry.item)
        self.push_below = 0 if self.shut or self.receivers or self.returned else self.capacity
        self.may_pop = not (self.senders or self.returned)


class SendPort(Port):
    __slots__ = ("item",)

    monitor: ChannelState
    sends = True

    def __init__(self, state: ChannelState, item: Any) -> None:
        self.monitor = state
        self.queue = state.senders
        self.item = item

    def ready(self) -> bool:
        return self.monitor.shut is not None or self.monitor.can_send()

    def attempt(self) -> Any:
        return self.monitor.send(self.item)

    def enqueue(self, waiter: Waiter, key: int) -> Entry:
        return WaiterEntry(waiter, key, self.item)


class ReceivePort(Port):
    __slots__ = ()

    monitor: ChannelState

    def __init__(self, state: ChannelState) -> None:
        self.monitor = state
        self.queue = state.receivers

    def ready(self) -> bool:
        return self.monitor.can_recv() or self.monitor.shut is not None

    def attempt(self) -> Any:
        return self.monitor.recv()

    def put_back(self, item: Any, ticket: int) -> None:
        self.monitor.run(self.monitor.put_back, item, ticket)
