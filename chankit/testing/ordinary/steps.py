"""Turns diverted calls into steps of the simulation, and names what they act on."""

from __future__ import annotations

from collections import Counter, defaultdict
from types import FrameType
from typing import Final

from chankit.testing.actor import Actor, this_actor
from chankit.testing.ordinary import stdlib_hooks as hooks
from chankit.testing.ordinary.callers import CallerKind, DivertedCall, call_from
from chankit.testing.simulation import Simulation

# To be unwound in one of these would leave others waiting, or raise in a finalizer.
_SPARED: Final = frozenset({"release", "put"})
# A task that makes more of them after its run has ended is in a loop of nothing else.
_MOST_SPARED: Final = 100


class Steps:
    """Attributes:
    inner_locks: those that the plumbing has taken for itself, such as a `Queue`'s, by holder.
    """

    def __init__(self, simulation: Simulation, stdlib: bool) -> None:
        self.simulation = simulation
        self.inner_locks: defaultdict[Actor, set[object]] = defaultdict(set)
        self._stdlib = stdlib
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._spared: Counter[Actor] = Counter()

    def call_from(self, frame: FrameType) -> DivertedCall:
        call = call_from(frame)
        return call if self._stdlib else call._replace(role=CallerKind.OUTSIDE)

    def begin(self, call: DivertedCall, subject: object, kind: str, verb: str) -> None:
        """Let others run first, if the user's call begins with this use of `subject`."""
        if (
            call.role is CallerKind.USER
            and call.frame.f_code.co_qualname not in hooks.MID_CALL
            and not hooks.is_bookkeeping(call.frame, call.entry, verb)
            and not (call.entry and self.inner_locks.get(this_actor()))
        ):
            site = call.spelled(kind, verb)[1], call.place
            text = self.told(call, subject, kind, verb)
            self.simulation.pause(site, text, [subject], unwinds=not self._spares(site[0]))
        else:
            self.simulation.touch(subject)

    def told(self, call: DivertedCall, subject: object, kind: str, verb: str) -> str:
        """Such as "put on Queue 2". Each class is numbered in the order of first use."""
        kind, verb = call.spelled(kind, verb)
        if not kind:
            return f"{verb} on futures"
        if (name := self._names.get(subject)) is None:
            self._counts[kind] += 1
            name = self._names[subject] = f"{kind} {self._counts[kind]}"
        return f"{verb} on {name}"

    def _spares(self, verb: str) -> bool:
        """`verb` is the user's: a semaphore's `release` begins by acquiring a lock."""
        if verb in _SPARED and (actor := this_actor()).struck:
            self._spared[actor] += 1
            return self._spared[actor] <= _MOST_SPARED
        return verb in _SPARED
