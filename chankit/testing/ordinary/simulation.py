"""A simulation that also hears of what its threads do between chankit's calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Final

from chankit._core.compiled import Monitor
from chankit._core.frames import outwards
from chankit.testing.actor import Actor
from chankit.testing.diversion import set_handlers
from chankit.testing.footprints import Shared
from chankit.testing.options import Options
from chankit.testing.ordinary import detours, lines
from chankit.testing.ordinary import stdlib_hooks as hooks
from chankit.testing.ordinary.callers import is_importing
from chankit.testing.ordinary.clocks import Clocks
from chankit.testing.ordinary.locks import Locks
from chankit.testing.ordinary.queues import Queues
from chankit.testing.ordinary.steps import Steps
from chankit.testing.ordinary.threads import Threads
from chankit.testing.scheduler import Scheduler
from chankit.testing.simulation import Simulation
from chankit.testing.story import Story

# The tasks of these packages share plain variables, which their user cannot know of.
_SHARING: Final = ("chankit.gpu", "chankit.graph", "chankit.pipeline")
_THEIR_VARIABLES: Final = Shared()


class OrdinarySimulation(Simulation):
    """With neither `stdlib` nor `lines`, it only notes which locks each step touches."""

    def __init__(self, scheduler: Scheduler, story: Story, options: Options) -> None:
        super().__init__(scheduler, story)
        self._options = options
        steps = Steps(self, options.stdlib)
        self._locks, self._threads = Locks(steps), Threads(steps)
        self._lines = lines.Lines(self, options.lines)
        self._handlers = self._locks.handlers()
        if options.stdlib:
            for part in (self._threads, Queues(steps), Clocks(self)):
                self._handlers |= part.handlers()
        elif not options.lines:
            self._handlers = dict.fromkeys(("acquire", "release", "locked"), self._touch_lock)
        if options.lines:
            self._handlers |= self._lines.handlers()

    def patches(self) -> list[Callable[[ExitStack], None]]:
        return [detours.install, lines.install] if self._options.lines else [detours.install]

    def switch(self, verb: str, subjects: Sequence[Monitor]) -> None:
        if (self._options.stdlib or self._options.lines) and is_importing(sys._getframe()):
            for subject in subjects:
                self.touch(subject)
        else:
            super().switch(verb, subjects)

    def tidy_up(self, failed: bool) -> None:
        self._locks.release_left(failed)
        self._threads.forget_workers()
        del self._locks, self._threads, self._lines, self._handlers
        super().tidy_up(failed)

    def _unseen_subjects(self) -> list[object]:
        subjects = self._lines.subjects(sys._getframe()) if self._options.lines else []
        modules = (str(frame.f_globals.get("__name__")) for frame in outwards(sys._getframe()))
        if any(module.startswith(_SHARING) for module in modules):
            self.touch(_THEIR_VARIABLES)
            subjects.append(_THEIR_VARIABLES)
        return subjects

    def _call(self, bodies: list[Callable[[], object]], actor: Actor) -> None:
        if self._options.stdlib and actor.serial == 1:
            hooks.set_daemon(actor.thread, False)
        if self._options.lines:
            lines.trace_this_thread()
        set_handlers(self._handlers)
        try:
            super()._call(bodies, actor)
        finally:
            set_handlers(None)

    def _touch_lock(self, frame: FrameType, lock: object, /, *_: object, **__: object) -> object:
        self.touch(lock)
        return NotImplemented
