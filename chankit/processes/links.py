"""A pool's way to one worker: two lanes in shared memory, or else the worker's line.

Both tell which calls the worker never began, so that its death fails only the one that it had.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from chankit._core.errors import ChannelClosed
from chankit.processes import support, worker
from chankit.processes.launch import GRACE, Child
from chankit.processes.pickling import CallPickler, ItemPickler
from chankit.processes.surroundings import Surroundings

Message = tuple[object, tuple[Any, ...], dict[str, Any]]


class WorkerLink:
    child: Child
    depth: int  # how many calls may be sent before the first is answered
    open: Callable[[Any], Any]  # unpickles what `recv` gave

    def send(self, message: Message, is_item: bool) -> None:
        """It raises only if the message cannot be pickled. A dead worker just never begins it."""
        raise NotImplementedError

    def recv(self, *, timeout: float | None) -> Any:
        """The next answer, sealed. `ChannelClosed` comes after the last that a dead worker gave."""
        raise NotImplementedError

    def retract(self) -> int:
        """Take back the calls that it has not begun, which are the last, and return how many."""
        raise NotImplementedError

    def trim(self) -> None:
        """Give back the memory that calls have used."""

    def close(self) -> None:
        """Let the worker exit in order, if it has not died, and wait for that."""
        self.child.dismiss(GRACE)
        self.child.close()


class _Lanes(WorkerLink):
    def __init__(self, surroundings: Surroundings) -> None:
        from chankit.processes import lanes, shared

        self._calls, self._answers = lanes.Lane(), lanes.Lane()
        self._new_parcel = shared.Parcel
        self._refused = 0
        self.depth, self.open = lanes.CAPACITY, lanes.opened
        self.recv = self._answers.recv  # type: ignore[method-assign]
        luggage = [(-1, self._calls.ring), (-2, self._answers.ring)]
        self.child = Child(worker.__name__, (-1, -2), luggage, surroundings, self._answers.close)

    def send(self, message: Message, is_item: bool) -> None:
        calls = self._calls
        parcel = (calls.courier.pack if is_item else calls.courier.pack_if_plain)(message)
        if parcel is None:
            pickler = CallPickler(self._new_parcel(calls.ring.heap))
            parcel = pickler.filled_with(message)
            self.child.send_rings(pickler.luggage)
        try:
            calls.send(parcel)
        except ChannelClosed:
            self._refused += 1

    def retract(self) -> int:
        refused, self._refused = self._refused, 0
        return refused + self._calls.ring.retract()

    def trim(self) -> None:
        with suppress(MemoryError):  # it may have to map some, and no call should fail for that
            self._calls.ring.heap.trim()

    def close(self) -> None:
        self._calls.close()
        super().close()


class _Line(WorkerLink):
    def __init__(self, surroundings: Surroundings) -> None:
        self._is_waiting = False  # whether a call is sent, and not begun
        self.depth, self.open = 1, pickle.loads
        self.child = Child(worker.__name__, (), [], surroundings)

    def send(self, message: Message, is_item: bool) -> None:
        self.child.send((ItemPickler if is_item else CallPickler)().dumps(message))
        self._is_waiting = True

    def recv(self, *, timeout: float | None) -> Any:
        while (answer := self.child.messages.recv(timeout=timeout)) is None:
            self._is_waiting = False
        return answer

    def retract(self) -> int:
        return int(self._is_waiting)  # with a depth of 1, it is asked only after a death


def new_link(surroundings: Surroundings) -> WorkerLink:
    """Its child is not yet started."""
    return (_Lanes if support.has_rings() else _Line)(surroundings)
