"""First-come, first-served queues of waiters."""

from collections import OrderedDict
from typing import Any


class Departure:
    """Something that left a monitor during a step, and is let go of once the lock is free.

    Waking a thread under the lock would send it straight into that lock, and dropping the last
    reference to an item runs user code.
    """

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def wake(self) -> None:
        """Runs outside the lock, perhaps twice."""


class Entry(Departure):
    """A place in a wait queue. A sender's entry holds its `item`."""

    __slots__ = ()

    # Whether `give` and `take` do no more than claim a waiter, so that a shortcut may call them.
    only_claims = False

    def is_live(self) -> bool:
        raise NotImplementedError

    def give(self, result: Any, ticket: int = 0) -> bool:
        """Offer an item, or the news of a close. Return whether it was accepted."""
        raise NotImplementedError

    def take(self) -> bool:
        """Ask a sender for its item. Return whether it is now ours."""
        raise NotImplementedError


class WaitQueue(OrderedDict[Entry, None]):
    """Entries, oldest first, each removable in constant time. Guarded by its monitor.

    An entry whose waiter was claimed elsewhere lingers until that waiter removes it, or a
    hand-off passes over it. It never counts as waiting. An entry is listed in `departed` before
    it is claimed, so that no interrupt can separate a claim from its wake.
    """

    __slots__ = ()

    def has_live(self) -> bool:
        for entry in self:  # noqa: SIM110 (any() costs a generator on a hot path)
            if entry.is_live():
                return True
        return False

    def count_live(self) -> int:
        return sum(entry.is_live() for entry in self)

    def give_to_oldest(self, result: Any, ticket: int, departed: list[Departure]) -> bool:
        """Hand `result` to the oldest entry that accepts it. Return whether one did."""
        while self:
            entry = next(iter(self))
            departed.append(entry)
            accepted = entry.give(result, ticket)
            del self[entry]
            if accepted:
                return True
        return False

    def give_to_all(self, result: Any, departed: list[Departure]) -> None:
        while self.give_to_oldest(result, 0, departed):
            pass

    def take_from_oldest(self, departed: list[Departure]) -> Entry | None:
        """Remove and return the oldest sender's entry that gives up its item."""
        while self:
            entry = next(iter(self))
            departed.append(entry)
            accepted = entry.take()
            del self[entry]
            if accepted:
                return entry
        return None
