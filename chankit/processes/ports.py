"""How calls and selects wait on a `ProcessChannel`.

Other processes ignore the monitor, so a port can become ready while that is held. The step's
`settle` looks again, and serves it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chankit._core.compiled import BLOCKED, Port
from chankit.processes.shared import CLOSED, Delivery, Parcel

if TYPE_CHECKING:
    from chankit.processes.state import ProcessState


class RingPort(Port):
    __slots__ = ("_changes",)

    monitor: ProcessState

    @property
    def external(self) -> bool:  # type: ignore[override]
        return self.monitor.is_shared()  # which it may become during the wait

    def ready(self) -> bool:
        self._changes = self.monitor.ring.changes()
        can_act = self.monitor.can_send if self.sends else self.monitor.can_recv
        return can_act() or self.monitor.is_closed()

    def has_stirred(self) -> bool:
        return self._changes != self.monitor.ring.changes()

    def act(self, accept: Callable[[Any], bool] | None) -> Any:
        """The ring's transition."""
        raise NotImplementedError

    def attempt(self) -> Any:
        if self.queue:  # an older call could not be served as this step began
            return BLOCKED
        result = self.act(None)
        return self.monitor.shut_result() if result is CLOSED else result


class SendPort(RingPort):
    __slots__ = ("_parcel",)

    def __init__(self, state: ProcessState, item: Any, parcel: Parcel | None = None) -> None:
        super().__init__(state, state.senders)
        self.item, self.sends = item, True
        self._parcel: Parcel | None = parcel or state.courier.pack(item)

    def again(self) -> SendPort:
        parcel = self.monitor.run(self._hand_on)  # it can be sent only once
        return SendPort(self.monitor, self.item, parcel)

    def _hand_on(self) -> Parcel | None:
        parcel, self._parcel = self._parcel, None
        return parcel

    def act(self, accept: Callable[[Any], bool] | None) -> Any:
        assert self._parcel is not None
        return self.monitor.ring.put(self._parcel, accept)


class SealedPort(RingPort):
    """It gives the `Delivery`."""

    __slots__ = ()

    def __init__(self, state: ProcessState) -> None:
        super().__init__(state, state.receivers)

    def act(self, accept: Callable[[Any], bool] | None) -> Any:
        return self.monitor.ring.take(accept)

    def put_back(self, item: Delivery, ticket: int) -> None:
        self.monitor.run(item.put_back)


class ReceivePort(SealedPort):
    __slots__ = ()

    # No Python frame, in which Ctrl-C could strike with the item opened.
    unwrap = staticmethod(Delivery.open)  # type: ignore[assignment]
