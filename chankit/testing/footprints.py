"""What each step of a run touches, and so which steps could change places.

A *step* is what one actor does between two decisions of the scheduler. Two steps *depend* on each
other if they touch the same thing, and *race* if nothing else put them in their order.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Final, NamedTuple

from chankit.testing.actor import Actor
from chankit.testing.choosers import TIMER

# An actor's serial number, and how many calls it has begun. It names a step in every run.
Label = tuple[int, int]

# These reach tasks and channels that the call does not name.
_FAR_REACHING: Final = frozenset({"cancel", "raise"})


class Shared:
    """Stands for state that steps share, and that is no object of its own."""


class _Step(NamedTuple):
    label: Label
    digest: int  # of itself and of all that it depends on, however those were interleaved
    seen: dict[int, int]  # a vector clock: how many steps of each actor came before it


class Footprints:
    """Follows one run, and adds the label of each step that races to `contested`."""

    def __init__(self, contested: set[Label]) -> None:
        self._contested = contested
        self._latest: dict[int, _Step] = {}  # by actor
        self._latest_on: dict[weakref.ref[object], _Step] = {}
        self._latest_on_all: _Step | None = None
        self._parents: dict[int, _Step] = {}
        self._woken: set[Actor] = set()
        self._label: Label = (1, 0)
        self._begin()

    def state(self) -> int | None:
        """Between steps, equal for runs that differ only in the order of independent ones."""
        if self._in_a_step:
            return None
        return hash(frozenset(step.digest for step in self._latest.values()))

    def touch(self, subject: object) -> None:
        self._touched.add(weakref.ref(subject))

    def touch_everything(self) -> None:
        self._touches_all = True

    def chose(self, option: int) -> None:
        """The step has taken one of a select's cases, or one of a loop's coroutines."""
        self._options.append(option)

    def started(self, actor: Actor) -> None:
        self._children.append(actor.serial)

    def begin_step(self, actor: Actor) -> None:
        self._label = actor.serial, actor.calls
        self._woken.discard(actor)
        self._begin()
        self._touched.update(actor.subjects)
        self._touches_all = actor.site[0] in _FAR_REACHING or actor.loop is not None

    def end_step(self, actor: Actor, actors: Iterable[Actor]) -> None:
        # To wake a select through one channel is to take it out of the others' queues.
        for other in actors:
            if other.until is None or not other.until():
                self._woken.discard(other)
            elif other not in self._woken:
                self._woken.add(other)
                self._touched.update(other.subjects)
        self._touches_all |= actor.loop is not None
        self._record()

    def timer_fired(self) -> None:
        label, self._label = self._label, (TIMER, 0)
        self._begin()
        self._touches_all = True
        self._record()
        self._label = label

    def run_ended(self, runnable: Iterable[Actor]) -> None:
        """The step that ends a run races with those that it forestalls."""
        if others := [(a.serial, a.calls) for a in runnable if a.serial != self._label[0]]:
            self._contested.update(others, [self._label])

    def _begin(self) -> None:
        self._touched: set[weakref.ref[object]] = set()
        self._in_a_step, self._touches_all = True, False
        self._options: list[int] = []
        self._children: list[int] = []

    def _record(self) -> None:
        serial, self._in_a_step = self._label[0], False
        previous = self._latest.get(serial) or self._parents.get(serial)
        known = previous.seen if previous else {}
        causes = (
            list(self._latest.values())
            if self._touches_all
            else [self._latest_on_all, *map(self._latest_on.get, self._touched)]
        )
        seen, digests = dict(known), set()
        for cause in causes:
            if cause and cause.seen[other := cause.label[0]] > known.get(other, 0):
                self._contested.update((cause.label, self._label))
                digests.add(cause.digest)
                seen.update({k: n for k, n in cause.seen.items() if n > seen.get(k, 0)})
        seen[serial] = seen.get(serial, 0) + 1
        digest = hash((serial, previous and previous.digest, frozenset(digests), *self._options))
        step = self._latest[serial] = _Step(self._label, digest, seen)
        self._latest_on.update(dict.fromkeys(self._touched, step))
        self._parents.update(dict.fromkeys(self._children, step))
        if self._touches_all:
            self._latest_on_all = step
