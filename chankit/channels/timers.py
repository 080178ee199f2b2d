"""Channels that receive the time."""

from __future__ import annotations

import math

from chankit._core.caller import current_strand, visit
from chankit._core.compiled import ChannelState
from chankit._core.errors import checked_seconds
from chankit._core.timer_heap import Alarm
from chankit.channels.elements import ElementType
from chankit.channels.ends import Receiver

_READINGS = ElementType(float)


class _TimerState(ChannelState):
    """A buffer of one, filled by whoever looks once the deadline has passed.

    An alarm is set only while a receiver waits, so a timer that nobody reads costs nothing and
    is collected like any other object.
    """

    __slots__ = ("_alarm", "_deadline", "_period", "_repeats", "_runtime")

    def __init__(self, repeats: bool) -> None:
        super().__init__(1, _READINGS)
        self._runtime = current_strand().runtime
        self._repeats = repeats
        self._period = self._deadline = math.inf
        self._alarm: Alarm | None = None

    def __str__(self) -> str:
        return super().__str__().replace("channel", "timer", 1)

    def restart(self, seconds: float) -> None:
        self.forget()
        self._period = seconds
        self._aim(self._runtime.now() + seconds)

    def checked(self, seconds: float) -> float:
        checked = checked_seconds(seconds, "seconds")
        if self._repeats and checked == 0:
            raise ValueError(f"seconds must be more than 0 for a ticker, not {seconds}")
        return checked

    def refresh(self) -> None:
        if (now := self._runtime.now()) >= self._deadline:
            self._fire(now)

    def settle(self) -> None:
        super().settle()
        wanted = self._deadline if self.receivers else math.inf
        alarm = self._alarm
        if alarm is not None and (alarm.deadline != wanted or alarm.callback is None):
            alarm.cancel()
            self._alarm = None
        if self._alarm is None and wanted != math.inf:
            self._alarm = self._runtime.call_at(wanted, lambda: self.run(bool))

    def _fire(self, now: float) -> None:
        due = self._deadline
        if self._repeats:
            # Ticks keep to their grid. The floor matters only to periods too short for a float.
            following = now + self._period - (now - due) % self._period
            self._aim(max(following, math.nextafter(now, math.inf)))
        else:
            self._deadline = math.inf
        self.send_some([due], 0)  # if the last tick is still unread, this one is dropped

    def _aim(self, deadline: float) -> None:
        self._deadline = deadline
        if deadline != math.inf:
            self._runtime.expect(deadline)


class Timer(Receiver[float]):
    """What `after` and `tick` return: a receiver of the `now()` at which it fired."""

    _state: _TimerState

    def __init__(self, seconds: float, *, repeats: bool = False) -> None:
        state = self._state = _TimerState(repeats)
        state.run(state.restart, state.checked(seconds))

    def reset(self, seconds: float) -> None:
        """Start again from now, with a new delay. An unread tick is discarded."""
        state, seconds = self._state, self._state.checked(seconds)
        visit("reset", state)
        state.run(state.restart, seconds)

    def stop(self) -> None:
        """Fire no more until `reset`. An unread tick is discarded; the channel stays open."""
        state = self._state
        visit("stop", state)
        state.run(state.restart, math.inf)


def after(seconds: float) -> Timer:
    """Return a channel that receives the time once, `seconds` from now. It never closes."""
    return Timer(seconds)


def tick(seconds: float) -> Timer:
    """Return a channel that receives the time every `seconds`. A slow reader misses ticks."""
    return Timer(seconds, repeats=True)
