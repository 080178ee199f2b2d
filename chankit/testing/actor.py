"""A thread of the simulation."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from chankit._core.strand import Strand, ThreadStrand
from chankit.testing.choosers import Site

if TYPE_CHECKING:
    import asyncio

_here = threading.local()


class Loop(Protocol):
    """The event loop that an actor is running."""

    serving: bool  # whether it runs on when it has no tasks

    def watches_files(self) -> bool: ...

    def unfinished_tasks(self) -> list[asyncio.Task[object]]: ...


class Actor:
    """A real thread that runs only in its turn. An event loop and all its coroutines are one."""

    thread: threading.Thread

    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.strand: ThreadStrand | None = None
        self.loop: Loop | None = None  # while it is running one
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
        self.started = False  # whether its thread has been
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def name(self) -> str:
        return self.thread.name

    def can_run(self, now: float) -> bool:
        return self.until is None or self.struck or self.deadline <= now or bool(self.until())

    def begin_call(self, site: Site) -> None:
        self.previous_verb, self.site = self.site[0], site
        self.calls, self.choices = self.calls + 1, 0

    def settle_in(self) -> None:
        """On its own thread, become `this_actor()`."""
        _here.actor = self

    def resume(self) -> None:
        """Give it the turn."""
        if self.started:
            self._gate.release()
        else:
            self.started = True
            self.thread.start()

    def await_turn(self) -> None:
        self._gate.acquire()

    def strands(self) -> list[Strand]:
        return [self.strand, *self.strand.guests.copy().values()] if self.strand else []


def this_actor() -> Actor:
    try:
        actor: Actor = _here.actor
    except AttributeError:
        message = "a simulation's event loop runs only in that simulation's own tasks"
        raise RuntimeError(message) from None
    return actor
