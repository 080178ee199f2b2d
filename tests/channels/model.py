"""Channels, broadcasts and select with no concurrency: the reference for the real ones.

A case is `("recv", channel)` or `("send", channel, item)`, where `channel` is an index.
A result is `("received", item)`, `SENT` or `CLOSED`.
"""

import copy
from dataclasses import dataclass

from chankit import Closed, Received, Sent

SENT, CLOSED = ("sent",), ("closed",)


@dataclass(eq=False)
class Wait:
    cases: list
    ended: tuple | None = None  # (index of the case, result)


class Model:
    def __init__(self, capacities):
        self.capacities = capacities
        self.buffers = [[] for _ in capacities]
        self.closed = [False for _ in capacities]
        self.parked = []

    def copy(self):
        twin = copy.copy(self)
        vars(twin).update({name: part.copy() for name, part in vars(self).items()})
        twin.buffers = [list(buffer) for buffer in self.buffers]
        return twin

    def waiting(self, side, channel):
        """The parked cases of one queue, oldest first."""
        return [
            (wait, index, case)
            for wait in self.parked
            for index, case in enumerate(wait.cases)
            if case[:2] == (side, channel)
        ]

    def can(self, side, channel):
        if side == "recv":
            return bool(self.buffers[channel] or self.waiting("send", channel))
        room = len(self.buffers[channel]) < self.capacities[channel]
        return not self.closed[channel] and bool(room or self.waiting("recv", channel))

    def ready(self, case):
        return self.can(*case[:2]) or self.closed[case[1]]

    def do(self, case):
        """Carry out a ready case."""
        side, channel = case[:2]
        buffer = self.buffers[channel]
        if not self.can(side, channel):
            return CLOSED
        if side == "send":
            if receivers := self.waiting("recv", channel):
                self._end(*receivers[0][:2], ("received", case[2]))
            else:
                buffer.append(case[2])
            return SENT
        if senders := self.waiting("send", channel):
            buffer.append(senders[0][2][2])
            self._end(*senders[0][:2], SENT)
        return "received", buffer.pop(0)

    def close(self, channel):
        self.closed[channel] = True
        while waits := self.waiting("send", channel) + self.waiting("recv", channel):
            self._end(*waits[0][:2], CLOSED)

    def _end(self, wait, index, result):
        self.parked.remove(wait)
        wait.ended = index, result


BROADCAST = 0


class ModelWithBroadcast(Model):
    """Channel 0 is a broadcast, whose buffer is its replay. `subscribe` turns others to it."""

    def __init__(self, capacities):
        super().__init__(list(capacities))
        self.overflows = {}  # of the open subscriptions, oldest first
        self.allowances = [0 for _ in capacities]  # the room for replayed items, until used

    def subscribe(self, channel, capacity, overflow):
        self.buffers[channel] = list(self.buffers[BROADCAST])
        self.capacities[channel], self.allowances[channel] = capacity, len(self.buffers[channel])
        self.closed[channel] = self.closed[BROADCAST]
        if not self.closed[channel]:
            self.overflows[channel] = overflow

    def is_full(self, channel):
        return len(self.buffers[channel]) >= self.capacities[channel] + self.allowances[channel]

    def can(self, side, channel):
        if channel != BROADCAST:
            return super().can(side, channel)
        blockers = [each for each, overflow in self.overflows.items() if overflow == "block"]
        return not self.closed[BROADCAST] and not any(map(self.is_full, blockers))

    def do(self, case):
        channel = case[1]
        if channel == BROADCAST and self.can("send", BROADCAST):
            self._publish(case[2])
            return SENT
        result = super().do(case)
        self.allowances[channel] = max(0, self.allowances[channel] - 1)
        self._admit_senders()
        return result

    def close(self, channel):
        for each in [*self.overflows, BROADCAST] if channel == BROADCAST else [channel]:
            self._shut(each)
        self._admit_senders()

    def _shut(self, channel):
        self.overflows.pop(channel, None)
        super().close(channel)

    def _admit_senders(self):
        while (senders := self.waiting("send", BROADCAST)) and self.can("send", BROADCAST):
            self._end(*senders[0][:2], SENT)
            self._publish(senders[0][2][2])

    def _publish(self, item):
        for channel, overflow in list(self.overflows.items()):
            buffer = self.buffers[channel]
            if receivers := self.waiting("recv", channel):
                self._end(*receivers[0][:2], ("received", item))
            elif not self.is_full(channel):
                buffer.append(item)
            elif overflow == "drop_oldest":
                buffer[:] = *buffer[1:], item
            elif overflow == "disconnect":
                self._shut(channel)
        replay = self.buffers[BROADCAST]
        replay.append(item)
        del replay[: max(0, len(replay) - self.capacities[BROADCAST])]


def real_cases(channels, cases):
    return [channels[c[1]] if c[0] == "recv" else channels[c[1]].sending(c[2]) for c in cases]


def as_result(outcome):
    """An outcome of select as `(index, result)`, or `None` if it timed out."""
    match outcome:
        case Received(key, item):
            return key, ("received", item)
        case Sent(key):
            return key, SENT
        case Closed(key):
            return key, CLOSED
    return None
