"""The functions of `time`, on the simulation's clock."""

from __future__ import annotations

import functools
import operator
import threading
from types import FrameType
from typing import Any, Final

from chankit.testing.actor import Wait
from chankit.testing.ordinary.callers import CallerKind, call_from
from chankit.testing.ordinary.detours import CLOCKS, Handlers
from chankit.testing.simulation import Simulation

# What each clock reads when a run starts. For `time`, that is the start of 2025 in UTC.
_STARTS: Final = dict.fromkeys(CLOCKS, 0) | {"time": 1_735_689_600}


class Clocks:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def handlers(self) -> Handlers:
        handlers: Handlers = {"sleep": self._sleep}
        for name, start in _STARTS.items():
            handlers[name] = functools.partial(self._read, start, False)
            handlers[f"{name}_ns"] = functools.partial(self._read, start, True)
        return handlers

    def _read(self, start: int, nanoseconds: bool, frame: FrameType, module: object) -> object:
        if call_from(frame).role is CallerKind.OUTSIDE:
            return NotImplemented
        now = self._simulation.now()
        return start * 10**9 + round(now * 1e9) if nanoseconds else start + now

    def _sleep(self, frame: FrameType, module: object, seconds: Any) -> object:
        simulation, call = self._simulation, call_from(frame)
        if hasattr(seconds, "__index__"):
            seconds = operator.index(seconds)
        is_valid = isinstance(seconds, int | float) and 0 <= seconds <= threading.TIMEOUT_MAX
        if call.role is CallerKind.OUTSIDE or not is_valid:
            return NotImplemented  # the real function knows what to raise
        if call.pinned:
            simulation.scheduler.skip_time(seconds)
            return None
        simulation.pause(("sleep", call.place), "time.sleep", ())
        if seconds:
            simulation.wait(Wait("time.sleep", call.place), None, bool, simulation.now() + seconds)
        return None
