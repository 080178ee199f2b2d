"""The runtime that a run's tasks live in: each call on the seam, turned over to the scheduler."""

from __future__ import annotations

import asyncio
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Final

from chankit._core.caller import adopt_thread, current_strand
from chankit._core.compiled import Monitor, Port, Waiter
from chankit._core.frames import callers_place
from chankit._core.runtime import Runtime
from chankit._core.threads import HastyDaemon
from chankit._core.timer_heap import Alarm
from chankit.testing.actor import Actor, Wait, this_actor
from chankit.testing.choosers import CHECKS, Site
from chankit.testing.diversion import undiverted
from chankit.testing.errors import Unwind
from chankit.testing.footprints import Shared
from chankit.testing.loop import VirtualLoop
from chankit.testing.outside import Outside
from chankit.testing.scheduler import POLL, Scheduler
from chankit.testing.story import Story, spelled

_POLLS: Final = CHECKS | {"sleep"}
_ENDINGS: Final = frozenset({"return", "raise"})

# Alarms that are due together ring in the order that they were set. Actors are numbered in theirs.
_ALARMS, _SERIALS = Shared(), Shared()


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
        self.touch(_ALARMS)
        return self.scheduler.clock.call_at(deadline, callback)

    def expect(self, deadline: float) -> None:
        self.scheduler.clock.expect(deadline)

    def step(self, monitor: Monitor, step: Callable[..., object], args: Sequence[object]) -> object:
        self.touch(monitor)
        with undiverted:
            return step(*args)

    def touch(self, subject: object) -> None:
        if footprints := self.scheduler.footprints:
            footprints.touch(subject)

    def switch(self, verb: str, subjects: Sequence[Monitor]) -> None:
        if self.scheduler.deciding:
            return
        with undiverted:
            # Whether finished work is waited for at all depends on its timing, so that is no step.
            if verb == "wait" and self.outside.let_finish(subjects):
                return
            if verb == "select":
                self.outside.let_finish(subjects)
            site, text = (verb, callers_place()), spelled(verb, subjects)
            self.pause(site, text, subjects, unwinds=verb not in _ENDINGS)

    def pause(
        self, site: Site, text: str, subjects: Sequence[object], unwinds: bool = True
    ) -> None:
        """Let others run before a call, if the schedule says so. The caller is undiverted."""
        actor = this_actor()
        if actor.gone:
            if unwinds and not actor.ended:
                raise Unwind("this thread was stuck, and its run is over")
            return
        actor.begin_call(site)
        if self.scheduler.footprints:
            actor.subjects = list(map(weakref.ref, (*subjects, *self._unseen_subjects())))
        strand = current_strand()
        line = self._story.announce(actor, strand, text)
        self.scheduler.offer_turn(actor, POLL if site[0] in _POLLS else 1)
        if actor.struck and unwinds:
            self._raise_if_struck(actor)
        self._story.call(actor, strand, line)

    def wait(
        self, wait: Wait, subject: object, until: Callable[[], object], deadline: float
    ) -> bool:
        """`block`, for a call of the standard library. Return whether `until()` holds."""
        actor = this_actor()
        if subject is not None and self.scheduler.footprints:
            actor.subjects.extend(map(weakref.ref, (subject, *self._unseen_subjects())))
        line = self._story.begin_wait(strand := current_strand(), wait)
        actor.wait, actor.waiting_strand = wait, strand
        self.scheduler.count_wait()
        try:
            self.block(until, deadline)
        finally:
            actor.wait = actor.waiting_strand = None
        held = bool(until())
        self._story.end_wait(line, timed_out=not held and subject is not None)
        return held

    def turn_loop(self) -> None:
        """An event loop is about to run its next callbacks."""
        actor = this_actor()
        actor.begin_call(("event loop", None))
        with undiverted:
            self.scheduler.offer_turn(actor)
        self._raise_if_struck(actor)

    def block(self, until: Callable[[], object], deadline: float = math.inf) -> None:
        actor = this_actor()
        with undiverted:
            self.scheduler.block(actor, until, deadline)
        self._raise_if_struck(actor)

    def choose(self, count: int) -> int:
        # The default goes round, or a select in a loop would never take its second case.
        actor = this_actor()
        first = self._selects[actor.serial, actor.site]
        self._selects[actor.serial, actor.site] += 1
        return self._choose_among([(first + i) % count for i in range(count)])

    def choose_coroutine(self, count: int) -> int:
        return self._choose_among(range(count))

    def task_resumes(self, task: asyncio.Task[Any]) -> None:
        self._story.task_resumes(task)

    def posted(self) -> None:
        """Someone has given an event loop a callback, which may do anything."""
        if footprints := self.scheduler.footprints:
            footprints.touch_everything()

    def chose(self, port: Port) -> None:
        self._story.chose(port)

    def sleep(self, waiter: Waiter, timeout: float) -> None:
        self.block(waiter.is_claimed, self.now() + timeout)

    def start_thread(self, body: Callable[[], object], name: str) -> None:
        with undiverted:
            actor = Actor()
            actor.thread = HastyDaemon(self.live, name, [body], actor)
            self.admit(actor)

    def admit(self, actor: Actor) -> None:
        self.actors[actor.thread] = actor
        actor.serial = len(self.actors)
        self.scheduler.add(actor)
        if footprints := self.scheduler.footprints:
            footprints.touch(_SERIALS)
            footprints.started(actor)

    def join_thread(self, thread: threading.Thread) -> None:
        if (actor := self.actors.get(thread)) is None:
            return
        if not actor.gone:
            if self.scheduler.footprints:
                this_actor().subjects.append(weakref.ref(thread))
            self.block(lambda: actor.gone)
        # Without the GIL, objects that it made and others dropped last are freed as it exits.
        if actor.ended and thread is not threading.current_thread():
            with undiverted:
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

    def fail(self, error: BaseException) -> None:
        """End the run now."""
        with undiverted:
            self.scheduler.fail(error)

    def patches(self) -> list[Callable[[ExitStack], None]]:
        """What it needs changed in the whole process, besides what every simulation does."""
        return []

    def tidy_up(self, failed: bool) -> None:
        """Its threads have ended."""
        self.actors.clear()
        self.loops.clear()

    def live(self, bodies: list[Callable[[], object]], actor: Actor) -> None:
        """The whole life of `actor`, on its own thread, from its first turn."""
        actor.settle_in()
        try:
            actor.strand = adopt_thread(self)
            self._call(bodies, actor)
        except BaseException as error:
            self.report(f"thread {actor.name!r}", error)
        self.touch(actor.thread)
        actor.ended, actor.strand = True, None
        with self.scheduler.lock:
            if actor.gone:
                return
            successor = self.scheduler.remove(actor)
        self.scheduler.hand_over(successor)

    def _call(self, bodies: list[Callable[[], object]], actor: Actor) -> None:
        bodies.pop()()  # popped, so that it is let go of during the actor's own turn

    def _unseen_subjects(self) -> list[object]:
        """What the caller's next step may touch, besides the subjects of its call."""
        return []

    def _choose_among(self, options: Sequence[int]) -> int:
        with undiverted:
            option = self.scheduler.choose(this_actor(), options, len(options))
        if footprints := self.scheduler.footprints:
            footprints.chose(option)
        return option

    def _raise_if_struck(self, actor: Actor) -> None:
        if actor.struck:
            actor.struck = False
            raise Unwind("the run is over")
