"""A link's channel, when its sender or its run must know what the readers do.

Readers are anyone's code, in any kind of call, so they can be seen only here. That costs the core's
quickest path, so other links have plain channels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from chankit._core.compiled import ChannelState, Port, ReceivePort
from chankit.pipeline.engine.origin import Origin


class ObservedState(ChannelState):
    """The methods are transitions.

    Attributes:
        when_asked: if set, it is called, in a step, when a reader finds nothing to receive. If
            Ctrl-C cuts that short, the next reader calls it again.
        unpacks: whether readers get items without their origins.
        latest: if so, the origin of the last that one has got.
    """

    when_asked: Callable[[], object] | None = None
    unpacks = False
    latest: Origin | None = None

    def offer(self, when_asked: Callable[[], object] | None) -> None:
        self.when_asked = when_asked
        if self.stats()[2]:  # a reader is waiting already
            self.ask()

    def ask(self) -> None:
        if self.when_asked is not None and not self.size():
            self.when_asked()
            self.when_asked = None

    def can_recv(self) -> bool:
        self.ask()
        return super().can_recv()

    def receiving(self) -> Port:
        return ObservedPort(self)

    def empty_into(self, messages: list[Any], limit: int) -> None:
        """`recv_some`, but as no reader."""
        super().recv_some(messages, limit)

    def recv_some(self, items: list[Any], limit: int) -> None:
        start = len(items)
        super().recv_some(items, limit)
        if self.unpacks and len(items) > start:
            self.latest = items[-1][1]
            items[start:] = [item for item, _ in items[start:]]


class ObservedPort(ReceivePort):
    """A select asks by way of `can_recv`."""

    __slots__ = ()

    monitor: ObservedState

    def attempt(self) -> Any:
        self.monitor.ask()
        [result] = map(ReceivePort.attempt, [self])  # after a plain call, Ctrl-C could lose it
        return result

    def unwrap(self, result: Any) -> Any:
        if self.monitor.unpacks:
            result, self.monitor.latest = result
        return result
