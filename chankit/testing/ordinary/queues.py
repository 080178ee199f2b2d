"""`queue.SimpleQueue`, the one queue that is not built on locks."""

from __future__ import annotations

import functools
import math
from contextlib import suppress
from queue import SimpleQueue
from types import FrameType
from typing import Any

from chankit.testing.actor import Wait
from chankit.testing.errors import Unwind
from chankit.testing.ordinary import stdlib_hooks as hooks
from chankit.testing.ordinary.callers import CallerKind
from chankit.testing.ordinary.detours import Handlers
from chankit.testing.ordinary.steps import Steps


class Queues:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._simulation = steps.simulation

    def handlers(self) -> Handlers:
        return {
            "SimpleQueue.get": self._get,
            "SimpleQueue.get_nowait": functools.partial(self._get, block=False),
            "SimpleQueue.put": self._put,
            "SimpleQueue.put_nowait": functools.partial(self._pass_on, "put"),
            "SimpleQueue.empty": functools.partial(self._pass_on, "empty"),
            "SimpleQueue.qsize": functools.partial(self._pass_on, "qsize"),
        }

    def _pass_on(
        self, verb: str, frame: FrameType, queue: object, /, *args: Any, **kwargs: Any
    ) -> object:
        self._steps.begin(self._steps.call_from(frame), queue, "SimpleQueue", verb)
        return NotImplemented

    def _put(self, frame: FrameType, queue: object, /, *args: Any, **kwargs: Any) -> object:
        outside = self._simulation.outside
        future = hooks.future_submitted(frame, args[0]) if args else None
        if future is not None and future not in outside.inside:
            outside.calls.add(args[0])
        return self._pass_on("put", frame, queue)

    def _get(
        self, frame: FrameType, queue: SimpleQueue[Any], /, block: bool = True, timeout: Any = None
    ) -> object:
        simulation, call = self._simulation, self._steps.call_from(frame)
        idle = hooks.is_workers_loop(frame)
        if idle and simulation.scheduler.strikes:  # the call that it was in caught `Unwind`
            raise Unwind("the run is over")
        self._steps.begin(call, queue, "SimpleQueue", "get")
        if call.role is CallerKind.OUTSIDE or not block:
            return NotImplemented
        # A subclass's methods are not ours to call, and a copy of the module has its own `Empty`.
        plain: Any = next(kind for kind in type(queue).__mro__ if kind.__module__ == "_queue")
        (spare := plain()).put(None)
        spare.get(block, timeout)  # raises as the real call would
        deadline = simulation.now() + (math.inf if timeout is None else timeout)
        has_items = functools.partial(plain.qsize, queue)
        while True:
            with suppress(Exception):  # only ever `Empty`
                return plain.get_nowait(queue)
            wait = Wait(self._steps.told(call, queue, "SimpleQueue", "get"), call.place, idle=idle)
            if timeout == 0 or not simulation.wait(wait, queue, has_items, deadline):
                return spare.get_nowait()  # raises `Empty`
