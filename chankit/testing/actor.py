"""A thread of the simulation."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from chankit._core.strand import Strand, ThreadStrand
from chankit._core.threads import Daemon
from chankit.testing.choosers import Site

if TYPE_CHECKING:
    from chankit.testing.loop import VirtualLoop


class Actor(Daemon):
    """A real thread that runs only in its turn. An event loop and all its coroutines are one."""

    def __init__(self, live: Callable[[Actor], None], name: str, serial: int) -> None:
        super().__init__(live, name, self)
        self.serial = serial
        self.strand: ThreadStrand | None = None
        self.loop: VirtualLoop | None = None  # while it is running one
        # It is blocked while it has `until`: until that holds, or until the deadline.
        self.until: Callable[[], object] | None = None
        self.deadline = math.inf
        self.site: Site = ("start", None)
        self.previous_verb = ""
        self.delayed = False  # whether a choice has ever passed it over
        self.waiting_since = 0  # for a turn that it could use, in the scheduler's `_age`
        self.struck = False  # whether it is to raise `Unwind` when it next runs
        self.ended = False
        self.gone = False  # whether it has left the simulation, by ending or by being stuck
        self.calls = self.choices = 0  # how many it has begun, and how many came since the latest
        self._begun = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def can_run(self, now: float) -> bool:
        return self.until is None or self.struck or self.deadline <= now or bool(self.until())

    def begin_call(self, site: Site) -> None:
        self.previous_verb, self.site = self.site[0], site
        self.calls, self.choices = self.calls + 1, 0

    def resume(self) -> None:
        """Give it the turn."""
        if self._begun:
            self._gate.release()
        else:
            self._begun = True
            self.start()

    def await_turn(self) -> None:
        self._gate.acquire()

    def strands(self) -> list[Strand]:
        return [self.strand, *self.strand.guests.copy().values()] if self.strand else []


def this_actor() -> Actor:
    actor = threading.current_thread()
    if not isinstance(actor, Actor):
        raise RuntimeError("a simulation's event loop runs only in that simulation's own tasks")
    return actor
