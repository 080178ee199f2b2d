"""Switches inside the code of the modules that `lines=` names.

From Python 3.12 the events come from `sys.monitoring`, for the whole process. Before it, each of
the run's threads has a trace function. Either way they reach the thread's own handlers.
"""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, Final

from chankit.testing.actor import this_actor
from chankit.testing.diversion import handler_for, undiverted
from chankit.testing.footprints import Shared
from chankit.testing.ordinary.bytecode import Point, points_of
from chankit.testing.ordinary.callers import holds_a_monitor, is_importing
from chankit.testing.ordinary.detours import Handlers
from chankit.testing.simulation import Simulation

# A tracer cannot see which object an instruction touches.
_VARIABLES: Final = Shared()


class Lines:
    def __init__(self, simulation: Simulation, modules: tuple[str, ...]) -> None:
        self._simulation = simulation
        self._modules = modules

    def handlers(self) -> Handlers:
        return {"is traced": functools.partial(_is_among, self._modules), "point": self._reach}

    def subjects(self, frame: FrameType | None) -> list[object]:
        """What a step may touch unseen, if it goes on from `frame`."""
        while frame is not None and not _is_among(self._modules, frame.f_globals.get("__name__")):
            frame = frame.f_back
        return [] if frame is None else [_VARIABLES]

    def _reach(self, frame: FrameType, point: Point) -> None:
        if not _is_among(self._modules, frame.f_globals.get("__name__")):  # another run's
            return
        if is_importing(frame) or holds_a_monitor(frame):
            self._simulation.touch(_VARIABLES)
        elif point.repeats or not this_actor().struck:
            self._simulation.pause(point.site, point.text, (), unwinds=point.repeats)


@functools.cache
def _is_among(modules: tuple[str, ...], module: str | None) -> bool:
    name = f"{module}."
    named = any(name.startswith(f"{each}.") for each in modules)
    return named and not name.startswith("chankit.testing.")


def _is_traced(frame: FrameType) -> bool:
    is_traced = handler_for("is traced")
    return is_traced is not None and bool(is_traced(frame.f_globals.get("__name__")))


def _before(frame: FrameType, point: Point | None) -> None:
    if point is not None and (reach := handler_for("point")) is not None:
        with undiverted:
            reach(frame, point)


if sys.version_info >= (3, 12):
    # By `id`, since code is slow to hash. Each is kept alive, so that its `id` stays its own.
    _monitored: dict[int, tuple[CodeType, dict[int, Point]]] = {}

    def install(undo: ExitStack) -> None:
        monitoring, events = sys.monitoring, sys.monitoring.events
        # The first three numbers and the last are set aside for debuggers and their like.
        free = [tool for tool in (4, 3, 2, 1, 0) if monitoring.get_tool(tool) is None]
        if not free:
            raise RuntimeError("lines= needs a tool number of sys.monitoring, and all are in use")
        tool = free[0]

        def entered(code: CodeType, offset: int) -> None:
            if id(code) not in _monitored and _is_traced(sys._getframe(1)):
                with undiverted:
                    _monitored[id(code)] = code, points_of(code)
                monitoring.set_local_events(tool, code, events.INSTRUCTION)

        def instruction(code: CodeType, offset: int) -> None:
            if (known := _monitored.get(id(code))) and offset in known[1]:
                _before(sys._getframe(1), known[1][offset])

        def forget() -> None:
            while _monitored:
                monitoring.set_local_events(tool, _monitored.popitem()[1][0], 0)

        monitoring.use_tool_id(tool, "chankit")
        undo.callback(monitoring.free_tool_id, tool)
        undo.callback(forget)
        callbacks = {events.PY_START: entered, events.PY_RESUME: entered}
        for event, callback in (*callbacks.items(), (events.INSTRUCTION, instruction)):
            monitoring.register_callback(tool, event, callback)
            undo.callback(monitoring.register_callback, tool, event, None)
        monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
        undo.callback(monitoring.set_events, tool, 0)

    def trace_this_thread() -> None:
        """Nothing is left to do."""

else:

    def install(undo: ExitStack) -> None:
        """Nothing changes for the whole process."""

    def trace_this_thread() -> None:
        sys.settrace(_entered)

    def _entered(frame: FrameType, event: str, argument: object) -> Any:
        if not _is_traced(frame):
            return None
        with undiverted:
            points = points_of(frame.f_code)

        def instruction(frame: FrameType, event: str, argument: object) -> Any:
            if event == "opcode" and frame.f_lasti in points:
                _before(frame, points[frame.f_lasti])

        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return instruction
