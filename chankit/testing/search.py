"""Which schedules `explore` has yet to run."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from chankit.testing.choosers import TIMER, Choice, Chooser, Script
from chankit.testing.footprints import Footprints, Label


class Branch(NamedTuple):
    """A schedule that is to meet the first `shared` of an earlier run's `choices` again."""

    script: Script
    preemptions: int
    choices: list[Choice]
    shared: int


class Recorder(Chooser):
    """Keeps each choice. With footprints, it also keeps the state at each switch between actors."""

    def __init__(self, script: Script, footprints: Footprints | None = None) -> None:
        super().__init__(script)
        self.footprints = footprints
        self.choices: list[Choice] = []
        self.states: list[int | None] = []

    def pick(self, choice: Choice) -> int:
        self.choices.append(choice)
        self.states.append(self.footprints.state() if self.footprints else None)
        return super().pick(choice)


class Search:
    """Every schedule with at most so many preemptions, breadth first."""

    def __init__(self, preemptions: int) -> None:
        self.pending = deque([Branch({}, 0, [], 0)])
        self._preemptions = preemptions

    def recorder(self, branch: Branch) -> Recorder:
        return Recorder(branch.script)

    def branches(self, parent: Branch, run: Recorder, endless: bool) -> Iterator[Branch]:
        """Each schedule with one more departure than `parent`, after its last."""
        for index in range(parent.shared, 0 if endless else len(run.choices)):
            yield from self._departures(parent, run.choices, index)

    def _departures(self, parent: Branch, choices: list[Choice], index: int) -> Iterator[Branch]:
        moment, _, _, options, free = choices[index]
        for position in range(1, len(options) if parent.preemptions < self._preemptions else free):
            script = {**parent.script, moment: options[position]}
            yield Branch(script, parent.preemptions + (position >= free), choices, index + 1)


class ReducedSearch(Search):
    """Leaves out two kinds of schedule. Neither hides an outcome or makes one cost more.

    - One that preempts a step which races in no run. That step could as well come first, and the
      preemption after it. A later run may show that it does race, so these are only put aside.
    - One that branches from a state which an earlier run reached with no more preemptions.
    """

    def __init__(self, preemptions: int) -> None:
        super().__init__(preemptions)
        self._contested: set[Label] = set()
        self._put_aside: defaultdict[Label, list[Branch]] = defaultdict(list)
        self._least_preemptions: dict[object, int] = {}

    def recorder(self, branch: Branch) -> Recorder:
        return Recorder(branch.script, Footprints(self._contested))

    def branches(self, parent: Branch, run: Recorder, endless: bool) -> Iterator[Branch]:
        for label in sorted(self._contested.intersection(self._put_aside)):
            yield from self._put_aside.pop(label)
        for index in range(parent.shared, 0 if endless else len(run.choices)):
            moment, _, _, options, free = run.choices[index]
            if (state := run.states[index]) is not None:
                key = state, frozenset(options[:free]), frozenset(options[free:])
                if self._least_preemptions.get(key, parent.preemptions + 1) <= parent.preemptions:
                    return
                self._least_preemptions[key] = parent.preemptions
            label = moment[:2]
            needless = free == 1 and options[0] == moment[0] and label not in self._contested
            for branch in self._departures(parent, run.choices, index):
                if needless and branch.script[moment] != TIMER:
                    self._put_aside[label].append(branch)
                else:
                    yield branch
