"""All that the kit uses of asyncio's private parts. `tests/testing/test_hooks.py` checks each."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import Any


class OpenLoop(asyncio.SelectorEventLoop):
    """Asyncio's loop, with public names for what a simulation has to see and to replace."""

    _ready: deque[asyncio.Handle]
    _scheduled: list[asyncio.TimerHandle]
    _stopping: bool

    def queue_callbacks_in(self, ready: deque[asyncio.Handle]) -> None:
        """The loop takes each callback that it runs from `ready.popleft()`."""
        self._ready = ready

    def has_callbacks(self) -> bool:
        return bool(self._ready)

    def next_timer(self) -> float:
        return self._scheduled[0].when() if self._scheduled else math.inf

    def is_stopping(self) -> bool:
        return self._stopping

    def make_timers_exact(self) -> None:
        """The loop adds its resolution to the time to see what is due. The sum must be greater."""
        self._clock_resolution = math.ulp(self.time())

    def posted(self) -> None:
        """`call_soon_threadsafe` calls this, where it would wake the loop through its pipe."""

    def _write_to_self(self) -> None:
        self.posted()


def task_behind(handle: Any) -> asyncio.Task[Any] | None:
    """The task whose next step `handle` is, if it is one."""
    owner = getattr(handle._callback, "__self__", None)
    return owner if isinstance(owner, asyncio.Task) else None


def failed_unnoticed(task: asyncio.Task[Any]) -> bool:
    """Whether `task` has failed, and nobody has asked for its outcome."""
    return task._log_traceback
