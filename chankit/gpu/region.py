"""`Region`: an array as copies and exchanges see it, without its public methods."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from chankit.gpu.backends.interface import Shape, View
from chankit.gpu.engine import Engine
from chankit.gpu.event import Event
from chankit.gpu.pool import Memory
from chankit.gpu.stream import Stream


class Region:
    """A view of a device's memory, which keeps that memory from the pool."""

    __slots__ = ("__weakref__", "_engine", "_memory", "_view", "_writeable", "device")

    def __init__(self, engine: Engine, memory: Memory, view: View, writeable: bool = True) -> None:
        self.device = engine.device
        self._engine = engine
        self._memory = memory
        self._view = view
        self._writeable = writeable

    @classmethod
    def _new(cls, engine: Engine, shape: Shape, dtype: np.dtype[Any], stream: Stream) -> Self:
        """One of unspecified values, which `stream` will use first."""
        memory = engine.memory.take(math.prod(shape) * dtype.itemsize, stream)
        return cls(engine, memory, View(memory.allocation, shape, dtype))

    def _written(self) -> Event:
        return self._memory.usage.written or self._engine.nothing_pending

    def _pending(self) -> list[Event]:
        """The work that another library must follow, before it uses this array as it may."""
        usage = self._memory.usage
        with self._engine.lock:
            return list(usage.before_write() if self._writeable else usage.before_read())

    def _settle(self) -> None:
        """Wait until it can be used on any stream. Raise the error of the work that made it."""
        for event in self._pending():
            event._settle()
        self._written().wait()
