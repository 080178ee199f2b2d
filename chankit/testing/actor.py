"""A thread of the simulation."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from chankit._core.compiled import Turn
from chankit._core.frames import Place
from chankit._core.strand import Strand, ThreadStrand
from chankit.testing.choosers import Site

if TYPE_CHECKING:
    import asyncio
    import weakref
    from concurrent.futures import Future

_here = threading.local()


class Loop(Protocol):
    """The event loop that an actor is running."""

    serving: bool  # whether it runs on when it has no tasks

    def watches_files(self) -> bool: ...

    def unfinished_tasks(self) -> list[asyncio.Task[object]]: ...


class Wait(NamedTuple):
    """A wait in the standard library.

    Attributes:
        call: such as "get on Queue 1".
        holder: says who holds the lock, if it is for one.
        held_outside: whether it waits for a lock's holder, or a thread, that is outside the run.
        futures: those that it waits for.
        idle: whether it is an executor's thread that has nothing to do.
    """

    call: str
    place: Place | None
    holder: Callable[[], str] | None = None
    held_outside: Callable[[], bool] = bool
    futures: Sequence[Future[Any]] = ()
    idle: bool = False


class Actor:
    """A real thread that runs only in its turn. An event loop and all its coroutines are one."""

    thread: threading.Thread

    def __init__(self) -> None:
        self.serial = 0  # until it is admitted
        self.daemon = False  # whether the run may end without it
        self.strand: ThreadStrand | None = None
        self.loop: Loop | None = None  # while it is running one
        # It is blocked while it has `until`: until that holds, or until the deadline.
        self.until: Callable[[], object] | None = None
        self.deadline = math.inf
        self.wait: Wait | None = None
        self.waiting_strand: Strand | None = None  # the thread or coroutine that is in `wait`
        self.subjects: list[weakref.ref[object]] = []  # of its call, if footprints are kept
        self.site: Site = ("start", None)
        self.previous_verb = ""
        self.delayed = False  # whether a choice has ever passed it over
        self.waiting_since = 0  # for a turn that it could use, in the scheduler's `_age`
        self.struck = False  # whether it is to raise `Unwind` when it next runs
        self.unwound = False  # whether it ever was
        self.ended = False
        self.gone = False  # whether it has left the simulation, by ending or by being stuck
        self.calls = self.choices = 0  # how many it has begun, and how many came since the latest
        self.started = False  # whether its thread has been
        self._turn = Turn()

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
            self._turn.give()
        else:
            self.started = True
            self.thread.start()

    def await_turn(self) -> None:
        self._turn.wait()
        self._turn = Turn()  # nobody gives it another until it has passed this one on

    def strands(self) -> list[Strand]:
        return [self.strand, *self.strand.guests.copy().values()] if self.strand else []


def this_actor() -> Actor:
    try:
        actor: Actor = _here.actor
    except AttributeError:
        message = "a simulation's event loop runs only in that simulation's own tasks"
        raise RuntimeError(message) from None
    return actor
