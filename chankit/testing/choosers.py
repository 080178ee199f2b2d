"""Who makes a run's choices: a script, or a seeded search.

Every choice has a default, and a *script* lists only the departures from it. Each is tied to one
thread's own count of calls, so taking one out leaves the others where they were. That is what
lets Hypothesis shrink a script toward the fewest switches.
"""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from chankit._core.frames import Place

# A thread's serial number, how many calls it has begun, and how many choices came since.
Moment = tuple[int, int, int]
Script = dict[Moment, int]
Site = tuple[str, Place | None]

# Among the serial numbers of threads, the option of letting the next timer fire.
TIMER: Final = 0

# The calls that only look.
CHECKS: Final = frozenset(
    {"can_recv", "can_send", "closed", "len", "stats"}
    | {"done", "empty", "full", "is_alive", "is_set", "qsize", "running"}
)

_WAKES: Final = frozenset({"notify", "notify_all", "set"})

# Hypothesis has room for about twice as many.
MOST_DEPARTURES: Final = 300


class Choice(NamedTuple):
    """Which thread runs next, or which ready case or coroutine is taken.

    The first option is the default. Those after the first `free` cost a preemption.
    """

    moment: Moment
    site: Site
    previous_verb: str
    options: Sequence[int]
    free: int


class Chooser:
    """Follows a script, as far as it applies. `taken` is the script of what really happened."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.taken: Script = {}

    def pick(self, choice: Choice) -> int:
        option = self._prefer(choice)
        if option != choice.options[0]:
            self.taken[choice.moment] = option
        return option

    def _prefer(self, choice: Choice) -> int:
        default, second = choice.options[:2]
        option = self._script.get(choice.moment, default)
        if option in choice.options:
            return option
        # With an earlier departure deleted, the thread to switch to may not be ready. The switch
        # itself may still be what matters.
        return default if TIMER in (option, second) else second


class SeededChooser(Chooser):
    """Departs at random, in a way that suits bugs which need a few switches in a long run.

    As in probabilistic concurrency testing (PCT), a thread that is passed over drops to the lowest
    priority, so one departure delays it for long. But PCT spreads its departures evenly over the
    steps, and so wastes them on the busiest loop. Here a thread's n-th visit to a line gets 1/n of
    the odds of its first. Each seed also has a temper of its own: how restless it is, whether
    timers fire early, and which lines it preempts at on every visit.
    """

    def __init__(self, seed: int) -> None:
        super().__init__({})
        self._random = chance = random.Random(seed)
        self._preemption_odds = chance.choice((0.2, 0.5, 1.0))
        self._free_odds = chance.choice((0.3, 1.0, 1.0))
        self._timer_odds = chance.choice((0.0, 0.3, 1.0))
        self._lasting_share = chance.choice((0.0, 0.1, 0.3))
        self._line_odds: float | None = None
        self._fadings: dict[object, Iterator[int]] = {}

    def _prefer(self, choice: Choice) -> int:
        (thread, _, nth), site, previous_verb, options, free = choice
        if len(self.taken) >= MOST_DEPARTURES:
            return options[0]
        if (divisors := self._fadings.get(spot := (thread, site, nth))) is None:
            lasting = self._random.random() < self._lasting_share
            divisors = self._fadings[spot] = itertools.count(1, 0 if lasting else 1)
        fading = 1 / next(divisors)
        others = options[1:]
        if len(options) > free and options[-1] == TIMER:
            if self._happens(self._timer_odds * fading):
                return TIMER
            others = others[:-1]
        if free > 1:
            odds = self._free_odds * len(others)
        elif site[0] in ("line", "store"):
            # Drawn late, or every stored seed would change its meaning.
            self._line_odds = self._line_odds or self._random.choice((0.02, 0.1, 0.3))
            odds = self._line_odds * (3 if site[0] == "store" else 1)
        else:
            odds = self._preemption_odds * _promise(previous_verb, site[0])
        return (
            self._random.choice(others) if others and self._happens(odds * fading) else options[0]
        )

    def _happens(self, odds: float) -> bool:
        return self._random.random() * (1 + odds) < odds


def _promise(previous_verb: str, verb: str) -> float:
    """How much a preemption between these two calls is worth trying."""
    if previous_verb in CHECKS:  # what it saw goes stale
        return 3.0
    if previous_verb in _WAKES:  # a real system, too, often runs the woken thread first
        return 4.0
    if previous_verb == "start" or verb in ("event loop", "release", "return", "wait"):
        return 0.25  # much the same happens without one
    return 2.0 if previous_verb in ("go", "release") and verb != "go" else 1.0


def format_script(script: Script) -> str:
    return " ".join("{}.{}.{}>{}".format(*moment, option) for moment, option in script.items())


def parse_script(text: str) -> Script:
    script: Script = {}
    for word in text.split():
        if (match := re.fullmatch(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})>(\d{1,9})", word)) is None:
            raise ValueError(f"{word!r} is not part of a printed schedule, such as '2.1.0>3'")
        thread, calls, nth, option = map(int, match.groups())
        script[thread, calls, nth] = option
    return script
