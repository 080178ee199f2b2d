"""One run of a function: how it starts, how it is watched, and what its end means."""

from __future__ import annotations

import contextvars
import inspect
import math
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, Final

from chankit._core.frames import outwards
from chankit.tasks.task import name_of
from chankit.testing.actor import Actor, this_actor
from chankit.testing.choosers import Chooser
from chankit.testing.diversion import undiverted
from chankit.testing.errors import Deadlock, Stuck, TooManySteps
from chankit.testing.footprints import Footprints
from chankit.testing.loop import VirtualLoop
from chankit.testing.options import Options
from chankit.testing.ordinary.simulation import OrdinarySimulation
from chankit.testing.outside import TO_BEGIN, Prospect, holds_within
from chankit.testing.patches import patched
from chankit.testing.roll_call import roll_call, unfinished
from chankit.testing.scheduler import Scheduler
from chankit.testing.simulation import Simulation
from chankit.testing.story import Story

# A task that is still waiting after the function has returned and so many timers have fired is
# taken to go on for ever.
_TIMERS_AFTER_RETURN: Final = 1_000
# Time spent in these is slow for a reason, and is not being stuck.
_EXCUSED: Final = frozenset({"bdb", "importlib", "llvmlite", "numba"})
_GLANCE: Final = 0.05

_STUCK_WITHOUT: Final = (
    "Does it wait for a real lock that another task holds? stdlib=True simulates locks, queues, "
    "events and threads."
)
_STUCK_WITH_STDLIB: Final = (
    "Does it wait in compiled code or for a file, or poll a variable or the clock with no sleep?"
)


class Trial:
    """After `execute`, it has a `result` or an `error`, and a `story`."""

    def __init__(self, chooser: Chooser, options: Options, footprints: Footprints | None) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.story = Story()
        self._options = options
        self._scheduler = Scheduler(self, chooser, options, self.story, footprints)
        self._simulation = (
            OrdinarySimulation(self._scheduler, self.story, options)
            if options.stdlib or options.lines or footprints
            else Simulation(self._scheduler, self.story)
        )
        self._name = ""
        self._returned = False
        self._interrupted = False
        self._timers_after_return = 0

    def execute(self, fn: Callable[..., Any], call: Callable[[], Any]) -> None:
        """Run `call`, which calls `fn`. The calling thread only watches."""
        self._name = name_of(fn)
        context = contextvars.copy_context()
        with undiverted, patched(self._simulation):
            self._simulation.start_thread(lambda: context.run(self._main, call), self._name)
            self._scheduler.running = self._scheduler.actors[0]
            try:
                self._scheduler.hand_over(self._scheduler.running)
                self._watch(self._options.stuck_after)
            except BaseException as interruption:  # Ctrl-C, or a test's timeout
                self._interrupted = True
                with self._scheduler.lock:
                    self.end(None)
                self.error = interruption
                self._watch(min(self._options.stuck_after, 1.0))
                raise
            finally:
                self._report_unasked()  # if every thread ended by itself
                self._see_off_threads()
                self._report_failures()
                self._simulation.tidy_up(failed=self.error is not None)
                del self._scheduler, self._simulation  # cycles, which would keep the result alive

    def nobody_can_run(self, deadline: float) -> bool:
        scheduler = self._scheduler
        if scheduler.strikes:
            if deadline == math.inf:
                scheduler.unwind()
            return deadline != math.inf
        if self.is_over():
            self.end(None)
        elif self._woken_from_outside(deadline):
            pass
        elif deadline != math.inf and self._timers_after_return < _TIMERS_AFTER_RETURN:
            self._timers_after_return += self._returned
            return True
        elif self._returned:
            self._give_up(Deadlock, f"{self._name} returned, but left tasks waiting")
        else:
            self._give_up(Deadlock, "every task is waiting")
        return False

    def is_over(self) -> bool:
        if not self._returned:
            return False
        now = self._scheduler.clock.now
        return all(actor.daemon or _is_idle(actor, now) for actor in self._scheduler.actors)

    def end(self, error: BaseException | None) -> None:
        """Only the first end counts. Each strikes the actors again."""
        if not self._scheduler.strikes:
            self.error = error
            self.story.close()
            if error is None or isinstance(error, Deadlock):
                self._report_unasked()
        self._scheduler.unwind()

    def out_of_steps(self) -> None:
        limit = f"max_steps={self._options.max_steps}"
        recent = self.story.lines[len(self.story.lines) // 2 :]
        # A partial hang: others only mark time, while one has waited on a channel all along.
        if any(not line.task for line in recent) and any(
            lines >= len(recent) and waiter.verb in ("send", "recv", "select")
            for waiter, lines in self.story.waits()
        ):
            self._give_up(Deadlock, f"some tasks waited while others ran to {limit}")
        else:
            headline = f"the run reached its step limit, {limit}: is there an endless loop?"
            self._give_up(TooManySteps, headline)

    def cannot_start(self, actor: Actor, error: RuntimeError) -> None:
        error.add_note(f"It was for {actor.name!r}: each simulated thread is a real one.")
        self.end(error)

    def _main(self, call: Callable[[], Any]) -> None:
        simulation = self._simulation
        try:
            result = call()
        except BaseException as error:
            self._main_ended(None, error)
            return
        if not inspect.iscoroutine(result):
            self._main_ended(result, None)
            return
        # The loop outlasts the coroutine, where `asyncio.run` would cancel the tasks it leaked.
        loop = VirtualLoop(simulation)
        task = loop.create_task(self._await_main(result), name=self._name)
        task.add_done_callback(lambda _: result.close())
        loop.serve()

    async def _await_main(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            self._main_ended(await coroutine, None)
        except GeneratorExit:  # it would not end, and we are in the garbage collector
            raise
        except BaseException as error:
            self._main_ended(None, error)

    def _main_ended(self, result: Any, error: BaseException | None) -> None:
        if this_actor().gone:  # it was stuck, and the run is over
            return
        with undiverted, self._scheduler.lock:
            if not self._scheduler.strikes:
                self.result, self._returned = result, True
                if error is not None:
                    self.end(error)

    def _report_unasked(self) -> None:
        if not (self._scheduler.strikes or self._interrupted):
            for loop in self._simulation.loops:
                loop.report_unasked()

    def _woken_from_outside(self, deadline: float) -> bool:
        """Wait in real time for outside work, but no longer than virtual time has to go."""
        scheduler, outside = self._scheduler, self._simulation.outside
        now, start = scheduler.clock.now, time.monotonic()
        prospect = Prospect.NONE

        def settled() -> bool:
            nonlocal prospect
            prospect = outside.prospect(scheduler.actors)
            if deadline != math.inf and prospect is Prospect.POSSIBLE:
                return time.monotonic() - start > TO_BEGIN or woken()
            return prospect is Prospect.NONE or woken()

        def woken() -> bool:
            return self._interrupted or any(actor.can_run(now) for actor in scheduler.actors)

        limit = self._options.stuck_after
        if not holds_within(min(deadline - now, limit), settled) and deadline == math.inf:
            threads = ", ".join(repr(thread.name) for thread in outside.plain_threads())
            headline = f"for {limit:g} s, nothing outside the simulation woke a task"
            self._give_up(Stuck, headline + (threads and f" (threads: {threads})"))
        elif self._interrupted:
            self.end(None)
        return woken()

    def _watch(self, limit: float) -> None:
        """Return when the run has ended, going on without any actor that keeps the turn."""
        scheduler = self._scheduler
        steps, since = scheduler.steps, time.monotonic()
        while not scheduler.finished.wait(_GLANCE):
            if not scheduler.lock.acquire(blocking=False):
                since = time.monotonic()
                continue
            try:
                actor = scheduler.running
                if actor is None or scheduler.steps != steps or _is_excused(actor):
                    steps, since = scheduler.steps, time.monotonic()
                elif time.monotonic() - since >= limit:
                    advice = _STUCK_WITH_STDLIB if self._options.stdlib else _STUCK_WITHOUT
                    headline = (
                        f"{actor.name!r} is stuck outside the simulation: it made no chankit call "
                        f"for {limit:g} s. {advice}"
                    )
                    self._give_up(Stuck, headline)
                    scheduler.hand_over(scheduler.remove(actor))
                    limit = min(limit, 1.0)
            finally:
                scheduler.lock.release()

    def _see_off_threads(self) -> None:
        self.story.close()
        self.story.release()
        actors = [actor for actor in self._simulation.actors.values() if actor.thread.is_alive()]
        deadline = time.monotonic() + 1  # unwinding the others may have freed one that was stuck
        for actor in actors:
            actor.thread.join(None if actor.ended else deadline - time.monotonic())
        left = ", ".join(repr(actor.name) for actor in actors if actor.thread.is_alive())
        if left:
            self.error = self.error or Stuck("a task would not end")
            self.error.add_note(f"These threads could not be ended, and remain: {left}")

    def _report_failures(self) -> None:
        for what, failure in self._simulation.failures:
            if self.error is None:
                failure.add_note(f"Raised in {what}, whose outcome nobody asked for.")
                self.error = failure
            elif isinstance(self.error, Deadlock) and self.error.__cause__ is None:
                self.error.__cause__ = failure
            elif failure is not self.error:
                self.error.add_note(f"{what.capitalize()} failed too: {failure!r}")

    def _give_up(self, kind: type[Exception], headline: str) -> None:
        self.end(kind(roll_call(headline, self._scheduler.actors)))


def _is_idle(actor: Actor, now: float) -> bool:
    """Whether it is an event loop or an executor's thread, with nothing to do."""
    if actor.can_run(now):
        return False
    return actor.wait.idle if actor.wait else next(unfinished([actor]), None) is None


def _is_excused(actor: Actor) -> bool:
    frames = outwards(sys._current_frames().get(actor.thread.ident or 0))
    return any(str(f.f_globals.get("__name__")).partition(".")[0] in _EXCUSED for f in frames)
