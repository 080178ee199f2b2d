"""Whose turn it is.

Exactly one actor has the turn. It runs the scheduler itself, and hands the turn straight to the
next, so a call at which nothing switches costs no thread switch. Nobody is ever woken: at each
step the scheduler looks at who can run. So a wake from a real thread needs no care.

By default an actor keeps the turn until it blocks, then the first in order of priority takes it,
and time moves only when nobody can run. Every other option is for the chooser to take.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Final, Protocol

from chankit.testing.actor import Actor
from chankit.testing.choosers import TIMER, Choice, Chooser
from chankit.testing.clock import Clock
from chankit.testing.errors import Unwind
from chankit.testing.footprints import Footprints
from chankit.testing.options import Options
from chankit.testing.story import Story

# A real scheduler starves nobody, and a loop that polls relies on it. After this many steps a
# thread that could run, or an eager timer, becomes the default. A poll counts as many steps.
PATIENCE: Final = 1_000
TIMER_PATIENCE: Final = 2_000
POLL: Final = 50

# A task may catch `Unwind`, or block while it cleans up. It is then struck again.
_MOST_STRIKES: Final = 50
_STEPS_PER_STRIKE: Final = 5_000


class Referee(Protocol):
    """Decides what it means that a run cannot go on. It ends the run with `Scheduler.unwind`."""

    def nobody_can_run(self, deadline: float) -> bool:
        """Return whether time is to move on to `deadline`. If not, something else has changed."""

    def is_over(self) -> bool:
        """Whether the run has done its work, though some could go on. Asked if `has_daemons`."""

    def end(self, error: BaseException | None) -> None: ...

    def out_of_steps(self) -> None: ...

    def cannot_start(self, actor: Actor, error: RuntimeError) -> None: ...


class Scheduler:
    """Hands out turns, and moves the clock.

    Attributes:
        actors: those that have not left, highest priority first.
        deciding: whether the turn is inside the scheduler, where timers' callbacks run.
        finished: set once the last has left, or those that remain have been given up on.
        footprints: told of each step until the run ends, if there are any to keep.
        has_daemons: whether the run may end while some actors can still run.
        lock: held while deciding. Only the thread that watches for stuck actors contends for it.
        strikes: how many times the actors have been told to unwind. It is 0 until the run ends.
    """

    def __init__(
        self,
        referee: Referee,
        chooser: Chooser,
        options: Options,
        story: Story,
        footprints: Footprints | None,
    ) -> None:
        self.clock = Clock()
        self.actors: list[Actor] = []
        self.running: Actor | None = None
        self.deciding = False
        self.steps = 0
        self.strikes = 0
        self.lock = threading.RLock()
        self.finished = threading.Event()
        self.footprints = footprints
        self.has_daemons = False
        self._referee = referee
        self._chooser = chooser
        self._story = story
        self._eager_timers = options.eager_timers
        self._last_step = options.max_steps
        self._age = self._timer_waiting_since = 0

    def add(self, actor: Actor) -> None:
        """Rank a new actor after the others, but before those that were delayed."""
        actor.waiting_since = self._age
        self.has_daemons |= actor.daemon
        self.actors.insert(sum(not other.delayed for other in self.actors), actor)

    def offer_turn(self, actor: Actor, weight: int = 1) -> None:
        """Let others run first, if the schedule says so."""
        self._age += weight
        self._pass_turn(actor)

    def count_wait(self) -> None:
        """Age the others for a wait that no offer of the turn may have come before."""
        self._age += 1

    def block(self, actor: Actor, until: Callable[[], object], deadline: float) -> None:
        """Let others run until `until()` holds, or until `deadline`."""
        if actor.gone or self.deciding:
            raise Unwind("this thread cannot wait: its run is over")
        actor.until, actor.deadline = until, deadline
        try:
            self._pass_turn(actor)
        finally:
            actor.until, actor.deadline = None, math.inf

    def remove(self, actor: Actor) -> Actor | None:
        """Take out `actor`, which has the turn, and return who gets it. The caller holds `lock`."""
        actor.gone = True
        self.actors.remove(actor)
        self.running = self._decide(actor)
        return self.running

    def hand_over(self, actor: Actor | None) -> None:
        while actor is not None:
            try:
                return actor.resume()
            except RuntimeError as error:  # the system has no thread left for it
                with self.lock:
                    self._referee.cannot_start(actor, error)
                    actor = self.remove(actor)
        self.finished.set()

    def choose(self, actor: Actor, options: Sequence[int], free: int) -> int:
        nth = actor.choices
        actor.choices += 1
        if len(options) == 1 or self.strikes:
            return options[0]
        moment = actor.serial, actor.calls, nth
        return self._chooser.pick(Choice(moment, actor.site, actor.previous_verb, options, free))

    def unwind(self) -> None:
        """End the run. Actors still take turns, by default choices, while they clean up."""
        if self.footprints:
            self.footprints.run_ended(a for a in self.actors if a.can_run(self.clock.now))
        self.footprints = None
        self.strikes += 1
        self._last_step = self.steps + _STEPS_PER_STRIKE
        for actor in self.actors:
            actor.struck = actor.unwound = True

    def fail(self, error: BaseException) -> None:
        with self.lock:
            if not self.strikes:
                self._referee.end(error)

    def skip_time(self, seconds: float) -> None:
        """Move the clock while nobody else may run. What falls due happens late."""
        self.clock.now += seconds
        if self.footprints:
            self.footprints.touch_everything()

    def _pass_turn(self, actor: Actor) -> None:
        with self.lock:
            if actor.gone:
                raise Unwind("this thread was stuck, and its run is over")
            chosen = self.running = self._decide(actor)
        if chosen is not actor:  # outside the lock, which `chosen` is about to need
            self.hand_over(chosen)
            actor.await_turn()

    def _decide(self, asker: Actor) -> Actor | None:
        self.deciding = True
        try:
            self.steps += 1
            if self.footprints:
                self.footprints.end_step(asker, self.actors)
            if self.has_daemons and not self.strikes and self._referee.is_over():
                self._referee.end(None)
            if self.steps > self._last_step:
                self._referee.out_of_steps()
            asker.waiting_since = self._age
            incumbent: Actor | None = asker
            while self.actors and self.strikes <= _MOST_STRIKES:
                if chosen := self._choose_actor(asker, incumbent):
                    if self.footprints:
                        self.footprints.begin_step(chosen)
                    return chosen
                incumbent = None
            return None
        finally:
            self.deciding = False

    def _choose_actor(self, asker: Actor, incumbent: Actor | None) -> Actor | None:
        """Return who runs next, or `None` after moving time or ringing an alarm."""
        clock, age = self.clock, self._age
        now, alarm = clock.now, clock.next_alarm()
        runnable: dict[int, Actor] = {}
        deadline, starving = alarm, None
        for actor in self.actors:
            if actor.until is None or actor.can_run(now):
                runnable[actor.serial] = actor
                if starving is None and age - actor.waiting_since > PATIENCE:
                    starving = actor.serial
            else:
                actor.waiting_since = age
                if actor.deadline < deadline:
                    deadline = actor.deadline

        options = [TIMER, *runnable] if alarm <= now else [*runnable]
        if not options:
            if self._referee.nobody_can_run(deadline):
                self._fire_timer(deadline)
            return None
        free = len(options)
        if alarm > now and self._eager_timers and not self.strikes:
            deadline = min(deadline, clock.next_expected())
            if deadline != math.inf:
                options.append(TIMER)
        if TIMER not in options:
            self._timer_waiting_since = age
        elif starving is None and age - self._timer_waiting_since > TIMER_PATIENCE:
            starving = TIMER
        first = starving
        if first is None and incumbent is not None and incumbent.serial in runnable:
            first = incumbent.serial
        if first is not None:
            options.remove(first)
            options.insert(0, first)
            free = 1

        option = self.choose(asker, options, free)
        if option != options[0]:
            if options[0] == asker.serial and incumbent is asker:
                self._story.preempted(asker)
            for serial in options[: options.index(option)]:
                if serial != TIMER:
                    self._delay(runnable[serial])
        if option == TIMER:
            self._fire_timer(deadline, early=True)
        return runnable.get(option)

    def _delay(self, actor: Actor) -> None:
        actor.delayed = True
        self.actors.remove(actor)
        self.actors.append(actor)

    def _fire_timer(self, deadline: float, early: bool = False) -> None:
        self._timer_waiting_since = self._age
        if self.footprints:
            self.footprints.timer_fired()
        if deadline > self.clock.now:
            self.clock.now = deadline
            self._story.time_passed(deadline, early)
        else:
            self.clock.ring()
