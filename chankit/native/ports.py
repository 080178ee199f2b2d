"""How Python's calls and selects wait on a compiled channel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from chankit._core.compiled import BLOCKED, Port, Waiter
from chankit.native import layout, operations
from chankit.native.layout import NULL
from chankit.native.sharing import Attempt, SharedClaim, Verdict, leave_native_queues
from chankit.native.state import NativeState
from chankit.native.threads import this_thread


class NativePort(Port):
    """One direction of a compiled channel.

    Its place in `parked` keeps the waiter alive while the native queues may point at it.
    """

    __slots__ = ("side",)

    monitor: NativeState

    def __init__(self, state: NativeState, sends: bool) -> None:
        super().__init__(state, state.parked[sends])
        self.side, self.sends, self.volatile = state.sides[sends], sends, True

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

    def join(self, waiter: Waiter) -> None:
        self.monitor.retire_dead(self.sends)  # Compiled peers never do.
        super().join(waiter)

    def confirm(
        self, cases: Sequence[tuple[int, Any]], waiter: Waiter | None, shuffle: bool
    ) -> Verdict | None:
        attempt, me = Attempt(cases), this_thread().address
        if waiter is None:
            done = operations.begin(me, attempt.address, attempt.count, NULL, shuffle)
            return attempt.verdict(done) if done else None
        claim = SharedClaim(waiter, attempt)
        if operations.begin(me, attempt.address, attempt.count, claim.address, shuffle):
            claim.unlist()
            waiter.wake()
        return None

    def withdraw(self, waiter: Waiter) -> None:
        leave_native_queues(waiter)
        super().withdraw(waiter)


class NativeSendPort(NativePort):
    __slots__ = ()

    item: NDArray[Any]

    def __init__(self, state: NativeState, items: NDArray[Any]) -> None:
        super().__init__(state, True)
        self.item = items

    def again(self) -> NativeSendPort:
        return NativeSendPort(self.monitor, self.item)

    def storage(self) -> NDArray[Any]:
        return self.item


class NativeReceivePort(NativePort):
    __slots__ = ()

    def __init__(self, state: NativeState) -> None:
        super().__init__(state, False)

    def storage(self) -> NDArray[Any]:
        return self.monitor.element.empty(1)

    def put_back(self, item: Any, ticket: int) -> None:
        self.monitor.run(self.monitor.put_back, item, ticket)


class StateWithPorts(NativeState):
    """A compiled channel's state, and the ports by which Python waits on it."""

    __slots__ = ()

    def sending(self, item: Any) -> Port:
        self.warn_if_inherited()
        return NativeSendPort(self, self.element.pack([item], self))

    def receiving(self) -> Port:
        return NativeReceivePort(self)
