"""One direction between a pool and a worker, on Linux: a `ProcessChannel` that leaves items sealed.

So an error in unpickling an item cannot be taken for a timeout or a close.
"""

from __future__ import annotations

from typing import Any, Final

from chankit._core.compiled import Port
from chankit.channels.channel import Duplex
from chankit.channels.elements import ANYTHING
from chankit.processes.ports import SealedPort
from chankit.processes.shared import Delivery, Ring
from chankit.processes.state import ProcessState

CAPACITY: Final = 32


class _SealedState(ProcessState):
    def __init__(self, ring: Ring) -> None:
        super().__init__(ring, ANYTHING, "a ProcessPool's lane", "block")
        self.recv_at_once = self.courier.take_at_once  # type: ignore[method-assign]

    def receiving(self) -> Port:
        return SealedPort(self)


class Lane(Duplex[Any]):
    _state: ProcessState

    def __init__(self, ring: Ring | None = None) -> None:
        self._state = _SealedState(ring or Ring(-1, CAPACITY))
        self.ring, self.courier = self._state.ring, self._state.courier


def opened(delivery: Delivery) -> Any:
    """Whatever its unpickling raises, it never goes back."""
    try:
        return delivery.open()
    finally:
        delivery.use_up()
