"""A compiled channel as Python's `Sender`, `Receiver` and `select` see it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from chankit._core.compiled import ABANDONED, BLOCKED, ChannelState, Shut, WaitQueue, is_alert
from chankit.channels.state import Overflow
from chankit.native import layout, operations
from chankit.native.items import ItemType
from chankit.native.layout import NULL, address_of, allocate, allocate_bytes
from chankit.native.sharing import leave_native_queues
from chankit.native.threads import states, this_thread

_CLEAN = Shut(None)
_BYTES_AT_ONCE = 1 << 20
_OVERFLOWS = {
    "block": layout.BLOCK,
    "drop_oldest": layout.DROP_OLDEST,
    "drop_newest": layout.DROP_NEWEST,
}

# Channels that compiled code may still use, although Python has let go of them.
_pinned: list[NativeState] = []


class NativeState(ChannelState):
    """Owns the native memory. Each step is one call of `operations`, which is atomic by itself.

    Compiled code ignores the monitor, so the ports are volatile. The base class's buffer and
    queues stay empty.
    """

    __slots__ = ("_error", "_memory", "_returned", "ends", "parked", "ring", "sides")

    element: ItemType

    def __init__(
        self, capacity: int, element: ItemType, name: str | None, overflow: Overflow = "block"
    ) -> None:
        self.ends: list[layout.End] = []
        super().__init__(capacity, element, name, overflow)
        slots = allocate_bytes(capacity * element.size)
        ring, senders, receivers = (
            allocate(layout.Ring),
            allocate(layout.Side),
            allocate(layout.Side),
        )
        ring.senders, ring.receivers = address_of(senders), address_of(receivers)
        ring.start, ring.end = slots.ctypes.data, slots.ctypes.data + slots.size
        ring.item_size, ring.capacity = element.size, capacity
        ring.overflow = _OVERFLOWS[overflow]
        for side, other in (senders, receivers), (receivers, senders):
            side.ring, side.other, side.cursor = address_of(ring), address_of(other), ring.start
        senders.sends, senders.lead = True, capacity
        self.ring = address_of(ring)
        self._memory: list[object] = [slots, ring, senders, receivers]
        if capacity == 0 and element.size <= layout.LARGEST_MEETING_ITEM:
            self._memory.append(place := allocate(layout.Meeting))
            place.state, ring.meeting = layout.VACANT, address_of(place)
        self._returned: list[object] = []
        self._error: BaseException | None = None
        # Both are indexed by whether it sends.
        self.sides = ring.receivers, ring.senders
        self.parked = WaitQueue(), WaitQueue()
        self.new_end(NULL)
        states[self.ring] = self

    def __del__(
        self,
        pinned: list[NativeState] = _pinned,
        finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        if any(end.pinned for end in self.ends):
            pinned.append(self)
            if finalizing():  # The names of this module and of `weakref` may be gone.
                return
            for state in self, *self._memory:  # The cycle collector has cleared weak references.
                if isinstance(state, NativeState):
                    states[state.ring] = state

    def new_end(self, siblings: layout.Siblings) -> layout.End:
        """Not a step. Return something for compiled code to hold. The first is the whole."""
        self.ends.append(end := layout.End(ring=self.ring, siblings=siblings))
        return end

    def new_siblings(self, count: int) -> tuple[layout.Siblings, NativeState]:
        """Not a step. Return the address of what `count` senders share, and their stand-in."""
        stand_in = type(self)(0, self.element, self.name)
        stand_in.capacity, stand_in.made_at = self.capacity, self.made_at
        stand_in.close(None)
        siblings = layout.Siblings(still_open=count, stand_in=stand_in.ring)
        self._memory += siblings, stand_in
        return address_of(siblings), stand_in

    def batch(self, items: Any) -> Any:
        self.warn_if_inherited()
        return self.element.pack(items, self)

    def is_closed(self) -> bool:
        return self._census(0)[3] != layout.OPEN

    def shut_result(self) -> Shut:
        """Not a step. The result of meeting the close."""
        failed = self._census(0)[3] == layout.CLOSED_WITH_ERROR
        return Shut(self._error) if failed else _CLEAN

    def size(self) -> int:
        return self._census(0)[0]

    def stats(self) -> tuple[int, int, int, int]:
        for sends in False, True:
            self.retire_dead(sends, everywhere=True)
        held, senders, receivers, _, dropped = self._census(sys.maxsize)
        return held, senders, receivers, dropped

    def can_send(self) -> bool:
        return self.readiness(sends=True) == (True, False)

    def can_recv(self) -> bool:
        return self.readiness(sends=False)[0]

    def readiness(self, sends: bool) -> tuple[bool, bool]:
        """Whether there is room or an item, as `sends` asks, and whether it is closed."""
        self.retire_dead(not sends)
        held, senders, receivers, closed, _ = self._census(1)
        room = held < self.capacity or receivers or self.overflow != "block"
        return bool(room if sends else held or senders), bool(closed)

    def move(self, sends: bool, items: NDArray[Any]) -> int:
        """Send or fill as many of `items` as needs no waiting. Return how many, or MET_CLOSE."""
        self.retire_dead(not sends)
        entry = layout.Entry(self.sides[sends], items.ctypes.data, len(items))
        operations.begin(this_thread().address, address_of(entry), 1, NULL, False)
        return layout.MET_CLOSE if entry.closed else entry.moved

    def move_number(self, sends: bool, number: Any) -> bool:
        """Not a step. Send or fill a ctypes number, if that needs no waiting."""
        if self.parked[not sends] or is_alert():
            return False
        entry = layout.Entry(self.sides[sends], ctypes.addressof(number), 1)
        operations.begin(this_thread().address, address_of(entry), 1, NULL, False)
        return entry.moved > 0

    def send_at_once(self, item: Any, may_spin: bool = False) -> bool:
        """Not a step. Try `move_number`, if `item` plainly fits."""
        plain = self.element.plain
        if plain and type(item) is plain.python and plain.low <= item <= plain.high:
            self.warn_if_inherited()
            return self.move_number(True, plain.native(item))
        return False

    def recv_at_once(self, may_spin: bool = False) -> Any:
        """Not a step. Try `move_number`, and return the item or `BLOCKED`."""
        plain = self.element.plain
        if plain and self.move_number(False, number := plain.native()):
            return number.value
        return BLOCKED

    def send_some(self, items: Any, start: int) -> int:
        return start + max(0, self.move(True, items[start:]))

    def recv_some(self, items: list[Any], limit: int) -> None:
        while len(items) < limit:
            most = min(limit - len(items), 1 + _BYTES_AT_ONCE // self.element.size)
            count = max(0, self.move(False, rows := self.element.empty(most)))
            items += self.element.unpack(rows[:count].copy())
            if count < most:
                break

    def put_back(self, item: Any, ticket: int) -> None:
        items = self.element.pack([item], self)
        entry = layout.Entry(self.sides[True], items.ctypes.data, 1, ticket=ticket)
        self._returned.append((entry, items))
        self.retire_dead(sends=False)
        if operations.put_back(this_thread().address, address_of(entry)):
            del self._returned[:-1]

    def close(self, error: BaseException | None, end: layout.End | None = None) -> None:
        # Only a step closes with an error, so nobody can be reading the one that this replaces.
        if not self.is_closed():
            self._error = error
            how = layout.CLOSED if error is None else layout.CLOSED_WITH_ERROR
            if not operations.close(address_of(end or self.ends[0]), how):
                self._error = None

    def retire_dead(self, sends: bool, everywhere: bool = False) -> None:
        """Drop the oldest coroutines that wait no more, among the senders or the receivers.

        The extension cannot tell that asyncio has cancelled one. And one whose loop is closed never
        comes to withdraw: only once it is collected does it put back an item that it was handed.
        """
        queue: Any = self.parked[sends]
        dead = []
        for entry in queue:
            if entry.waiter.is_live():
                if not everywhere:
                    break
            elif entry.waiter.orphan_signs:
                dead.append(entry)
        for entry in dead:
            entry.waiter.end(ABANDONED)
            leave_native_queues(entry.waiter)
            self.dismiss(queue, entry)

    def _census(self, limit: int) -> tuple[int, int, int, int, int]:
        """Items held, senders waiting, receivers waiting, `Ring.closed` and items dropped."""
        return operations.census(this_thread().address, self.ring, limit)
