"""The runtime that a run's tasks live in: each call on the seam, turned over to the scheduler."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final

from chankit._core.caller import adopt_thread, current_strand
from chankit._core.compiled import Monitor, Port, Waiter
from chankit._core.frames import callers_place
from chankit._core.runtime import Runtime
from chankit._core.threads import Daemon
from chankit._core.timer_heap import Alarm
from chankit.testing.actor import Actor, this_actor
from chankit.testing.choosers import CHECKS
from chankit.testing.errors import Unwind
from chankit.testing.loop import VirtualLoop
from chankit.testing.outside import Outside
from chankit.testing.scheduler import POLL, Scheduler
from chankit.testing.story import Story

_POLLS: Final = CHECKS | {"sleep"}
_ENDINGS: Final = frozenset({"return", "raise"})


class Simulation(Runtime):
    """The world of one run.

    Attributes:
        actors, loops: all that it has made. Each actor is listed under its thread.
        failures: those of tasks in no group, which nobody has asked for.
    """

    simulated = True

    def __init__(self, scheduler: Scheduler, story: Story) -> None:
        self.scheduler = scheduler
        self.actors: dict[threading.Thread, Actor] = {}
        self.outside = Outside(self.actors)
        self.loops: list[VirtualLoop] = []
        self.failures: list[tuple[str, BaseException]] = []
        self._story = story
        self._shared_loop: VirtualLoop | None = None
        self._selects: Counter[object] = Counter()

    def now(self) -> float:
        return self.scheduler.clock.now

    def call_at(self, deadline: float, callback: Callable[[], object]) -> Alarm:
        return self.scheduler.clock.call_at(deadline, callback)

    def expect(self, deadline: float) -> None:
        self.scheduler.clock.expect(deadline)

    def switch(self, verb: str, subjects: Sequence[Monitor]) -> None:
        actor = this_actor()
        if actor.gone and not actor.ended and verb not in _ENDINGS:
            raise Unwind("this thread was stuck, and its run is over")
        if actor.gone or self.scheduler.deciding:
            return
        # Whether finished work is waited for at all depends on its timing, so that is no step.
        if verb == "wait" and self.outside.let_finish(subjects):
            return
        if verb == "select":
            self.outside.let_finish(subjects)
        actor.begin_call((verb, callers_place()))
        strand = current_strand()
        line = self._story.announce(actor, strand, verb, subjects)
        self.scheduler.offer_turn(actor, POLL if verb in _POLLS else 1)
        if actor.struck and verb not in _ENDINGS:
            self._raise_if_struck(actor)
        self._story.call(actor, strand, line)

    def turn_loop(self) -> None:
        """An event loop is about to run its next callbacks."""
        actor = this_actor()
        actor.begin_call(("event loop", None))
        self.scheduler.offer_turn(actor)
        self._raise_if_struck(actor)

    def block(self, until: Callable[[], object], deadline: float = math.inf) -> None:
        actor = this_actor()
        self.scheduler.block(actor, until, deadline)
        self._raise_if_struck(actor)

    def choose(self, count: int) -> int:
        # The default goes round, or a select in a loop would never take its second case.
        actor = this_actor()
        first = self._selects[actor.serial, actor.site]
        self._selects[actor.serial, actor.site] += 1
        return self.scheduler.choose(actor, [(first + i) % count for i in range(count)], count)

    def choose_coroutine(self, count: int) -> int:
        return self.scheduler.choose(this_actor(), range(count), count)

    def chose(self, port: Port) -> None:
        self._story.chose(port)

    def sleep(self, waiter: Waiter, timeout: float) -> None:
        self.block(waiter.is_claimed, self.now() + timeout)

    def start_thread(self, body: Callable[[], object], name: str) -> None:
        actor = Actor(len(self.actors) + 1)
        actor.thread = Daemon(self._live, name, [body], actor)
        self.actors[actor.thread] = actor
        self.scheduler.add(actor)

    def join_thread(self, thread: threading.Thread) -> None:
        if (actor := self.actors.get(thread)) is None:
            return
        if not actor.gone:
            self.block(lambda: actor.gone)
        # Without the GIL, objects that it made and others dropped last are freed as it exits.
        if actor.ended and thread is not threading.current_thread():
            thread.join()

    def shared_loop(self) -> VirtualLoop:
        if self._shared_loop is None:
            self._shared_loop = VirtualLoop(self)
            self.start_thread(self._shared_loop.serve, "chankit-loop")
        return self._shared_loop

    def report(self, what: str, error: BaseException) -> None:
        if not self.scheduler.strikes:
            self.failures.append((what, error))

    def collected(self, error: BaseException) -> None:
        self.failures = [failure for failure in self.failures if failure[1] is not error]

    def _live(self, bodies: list[Callable[[], object]], actor: Actor) -> None:
        actor.settle_in()
        try:
            actor.strand = adopt_thread(self)
            bodies.pop()()  # popped, so that it is let go of during the actor's own turn
        except BaseException as error:
            self.report(f"thread {actor.name!r}", error)
        actor.ended, actor.strand = True, None
        with self.scheduler.lock:
            if actor.gone:
                return
            successor = self.scheduler.remove(actor)
        self.scheduler.hand_over(successor)

    def _raise_if_struck(self, actor: Actor) -> None:
        if actor.struck:
            actor.struck = False
            raise Unwind("the run is over")
