"""A `ProcessChannel` as one process sees it: the ring, and the calls that are parked on it here.

- A step serves the parked calls, oldest first, as it begins and as it ends. It leaves a request for
  a wake on behalf of those that remain.
- Nothing that a state holds refers back to it. So the process gives up its seat as soon as it drops
  the channel.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from chankit._core.compiled import BLOCKED, ChannelState, Port, Shut
from chankit._core.errors import ChannelClosed
from chankit._core.frames import Place
from chankit.channels.elements import ElementType
from chankit.processes import arrivals, errors, pickling, watcher
from chankit.processes.definitions import Reduced
from chankit.processes.ports import ReceivePort, RingPort, SendPort
from chankit.processes.shared import CLOSED, Courier, Parcel, Ring


class ProcessState(ChannelState, pickling.Crossing):
    """The base class's buffer stays empty."""

    def __init__(self, ring: Ring, element: ElementType, name: str | None, overflow: str) -> None:
        self.ring, self.has_crossed = ring, False
        self._shut: Shut | None = None
        super().__init__(ring.capacity, element, name, overflow)
        self.courier = courier = Courier(ring, self.senders, self.receivers, pickling.wrap)
        self.retype(element)
        for call in "send_at_once", "recv_at_once", "send_some", "recv_some":
            setattr(self, call, getattr(courier, call))
        watcher.channels[ring.key] = self
        self._take_a_seat()

    def __reduce__(self) -> Reduced:
        context = sys.modules.get("multiprocessing.context")
        if context is None or context.get_spawning_popen() is None:
            raise TypeError(
                f"cannot pickle or copy {self} here: a ProcessChannel reaches another process only "
                "as an argument of spawn, of a ProcessPool, or of a multiprocessing.Process"
            )
        return _inherit, (context.reduction.DupFd(self.ring.fd), self._cross())

    # None of these is a transition.

    def reduce_with(self, ticket: int) -> Reduced:
        return _claim, (ticket, self._cross())

    def _cross(self) -> _Settings:
        self.has_crossed = True
        declared = self.element.declared
        return _Settings(self.ring.capacity, declared, self.name, self.overflow, self.made_at)

    def is_shared(self) -> bool:
        """Whether another process may have it, now or later."""
        return self.has_crossed or self.ring.was_forked()

    def note_use(self) -> None:
        """For a call that needs no step. In a forked child, the first step takes a seat."""
        if not self.ring.is_seated():
            self.run(tuple)

    def retype(self, element: ElementType) -> None:
        super().retype(element)
        if element.classes is not None and hasattr(self, "courier"):
            self.courier.check = functools.partial(element.check, channel=str(self))

    def sending(self, item: Any) -> Port:
        return SendPort(self, item)

    def receiving(self) -> Port:
        return ReceivePort(self)

    def batch(self, items: Iterable[Any]) -> list[Parcel]:
        return list(map(self.courier.pack, list(items)))

    def is_closed(self) -> bool:
        self.note_use()
        return self.ring.is_closed()

    def closed_error(self, shut: Shut) -> BaseException:
        if isinstance(shut.error, errors.ProcessDied):
            return ChannelClosed(f"{self} is closed, because {shut.error}", shut.error)
        return super().closed_error(shut)

    def attend(self) -> None:
        if self.senders or self.receivers:
            self.run(tuple)

    def close_for(self, death: errors.ProcessDied) -> None:
        self.run(self.close, death)

    # The questions.

    def size(self) -> int:
        return self.ring.size()

    def stats(self) -> tuple[int, int, int, int]:
        _, senders, receivers, _ = super().stats()
        far_senders, far_receivers = self.ring.waiting_elsewhere()
        return self.size(), senders + far_senders, receivers + far_receivers, self.ring.dropped

    def can_send(self) -> bool:
        return not self.senders and self.ring.can_send()

    def can_recv(self) -> bool:
        return not self.receivers and self.ring.size() > 0

    def shut_result(self) -> Shut:
        """The result of meeting the close."""
        if self._shut is None:
            raised = self.ring.error()
            self._shut = Shut(raised and errors.rebuilt(raised))
        return self._shut

    # The changes.

    def close(self, error: BaseException | None, crew: int = 0, member: int = 0) -> None:
        """With a `crew`, as one of its members."""
        parcel = Parcel(self.ring.heap)
        pickling.wrap(None if error is None else errors.packed(error), parcel)
        if self.ring.close(parcel, crew, member, error is not None or not crew):
            self._shut = Shut(error)

    def refresh(self) -> None:
        self._take_a_seat()
        self._serve()

    def settle(self) -> None:
        if self.ring.is_seated():  # else `refresh` has failed, and nobody waits
            self._serve()
            while self.ring.expect(len(self.senders), len(self.receivers)):
                self._serve()

    def _take_a_seat(self) -> None:
        if not self.ring.is_seated():  # as in a forked child
            watcher.seat(self.ring)

    def _serve(self) -> None:
        for queue in self.senders, self.receivers:
            while queue:
                port = cast("RingPort", next(iter(queue)))
                if port.is_live():
                    if (result := port.act(port.accept)) is BLOCKED:
                        break
                    if result is CLOSED:
                        port.give(self.shut_result(), 0)
                self.dismiss(queue, port)


class _Settings(NamedTuple):
    capacity: int
    declared: Any
    name: str | None
    overflow: str
    made_at: Place | None


def _claim(ticket: int, settings: _Settings) -> ProcessState:
    return _state_over(arrivals.claim(ticket), settings)


def _inherit(descriptor: Any, settings: _Settings) -> ProcessState:
    os.set_inheritable(fd := descriptor.detach(), False)
    return _state_over(Ring(fd, settings.capacity), settings)


def _state_over(ring: Ring, settings: _Settings) -> ProcessState:
    """A process has one state for each channel, however often that comes."""
    if (known := watcher.channels.get(ring.key)) is not None:
        return cast("ProcessState", known)
    state = ProcessState(ring, ElementType(settings.declared), settings.name, settings.overflow)
    state.made_at, state.has_crossed = settings.made_at, True
    state.retype(state.element)  # its errors say where it was made
    return state
