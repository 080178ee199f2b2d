"""How Python's calls and selects wait on a compiled channel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from chankit._core.selectable import BLOCKED, Port
from chankit._core.wait_queue import Entry
from chankit._core.waiter import Verdict, Waiter
from chankit.native import layout, operations
from chankit.native.compiler import NULL
from chankit.native.sharing import Attempt, SharedCell
from chankit.native.threads import this_thread

if TYPE_CHECKING:
    from chankit.native.state import NativeState


class Parked(Entry):
    """Keeps a waiter alive while the native queues may point at it."""

    __slots__ = ("waiter",)

    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter

    def leave_native_queues(self) -> None:
        """The waiter must be decided. Safe to repeat, from any thread."""
        if isinstance(cell := self.waiter._cell, SharedCell):
            cell.withdraw()


class NativePort(Port):
    """One direction of a compiled channel."""

    __slots__ = ("side",)

    monitor: NativeState
    volatile = True

    def __init__(self, state: NativeState) -> None:
        self.monitor = state
        self.queue, self.side = state.parked[self.sends], state.sides[self.sends]

    def storage(self) -> NDArray[Any]:
        """A row of one item, to send or to fill."""
        raise NotImplementedError

    def result(self, items: NDArray[Any], closed: bool) -> Any:
        """The result of a finished operation on `storage()`."""
        if closed:
            return self.monitor.shut_result()
        return None if self.sends else self.monitor.element.unpack(items)[0]

    def ready(self) -> bool:
        return any(self.monitor.readiness(self.sends))

    def attempt(self) -> Any:
        items = self.storage()
        moved = self.monitor.move(self.sends, items)
        return self.result(items, moved == layout.MET_CLOSE) if moved else BLOCKED

    def enqueue(self, waiter: Waiter, key: int) -> Entry:
        self.monitor.retire_dead(self.sends)  # Compiled peers never do.
        return Parked(waiter)

    def confirm(
        self, cases: Sequence[tuple[int, Any]], waiter: Waiter | None, shuffle: bool
    ) -> Verdict | None:
        attempt, me = Attempt(cases), this_thread().address
        if waiter is None:
            done = operations.begin(me, attempt.address, attempt.count, NULL, shuffle)
            return attempt.verdict(done) if done else None
        waiter.share(cell := SharedCell(waiter, attempt))
        if operations.begin(me, attempt.address, attempt.count, cell.address, shuffle):
            cell.unlist()
            waiter.wake()
        return None

    def withdraw(self, entry: Any) -> None:
        entry.leave_native_queues()
        super().withdraw(entry)


class NativeSendPort(NativePort):
    __slots__ = ("_items",)

    sends = True

    def __init__(self, state: NativeState, items: NDArray[Any]) -> None:
        super().__init__(state)
        self._items = items

    def storage(self) -> NDArray[Any]:
        return self._items


class NativeReceivePort(NativePort):
    __slots__ = ()

    def storage(self) -> NDArray[Any]:
        return self.monitor.element.empty(1)

    def put_back(self, item: Any, ticket: int) -> None:
        self.monitor.run(self.monitor.put_back, item, ticket)
