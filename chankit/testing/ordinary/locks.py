"""Locks, and so all that is built on them: conditions, events, semaphores, queues and futures.

A lock stays real, and still keeps out the threads of the outside. A task only ever tries it, and
gives up its turn while it is held.
"""

from __future__ import annotations

import functools
import math
import threading
from concurrent.futures import Future
from types import FrameType
from typing import Any, Final, NamedTuple

from chankit._core.caller import current_strand
from chankit._core.frames import Place
from chankit.testing.actor import Actor, Wait, this_actor
from chankit.testing.ordinary import stdlib_hooks as hooks
from chankit.testing.ordinary.callers import CallerKind, DivertedCall
from chankit.testing.ordinary.detours import Handlers
from chankit.testing.ordinary.steps import Steps

_Lock: Final = type(threading.Lock())


class _Hold(NamedTuple):
    actor: Actor
    task: str
    place: Place | None


class Locks:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._simulation = steps.simulation
        self._holds: dict[Any, _Hold] = {}

    def handlers(self) -> Handlers:
        return {
            "acquire": self._acquire,
            "release": self._release,
            "locked": self._locked,
            "release all": self._release_all,
            "acquire again": self._acquire_again,
            "Event.is_set": functools.partial(self._look, "Event", "is_set"),
            "Barrier.broken": functools.partial(self._look, "Barrier", "broken"),
            "Barrier.n_waiting": functools.partial(self._look, "Barrier", "n_waiting"),
        }

    def release_left(self, failed: bool) -> None:
        """Free the locks of the tasks that were unwound, or of all if the run has `failed`."""
        for lock, hold in self._holds.items():
            if (failed or hold.actor.unwound) and hold.actor.ended and not _is_free(lock):
                lock.release() if type(lock) is _Lock else hooks.take_from_owner(lock)

    def _acquire(self, frame: FrameType, lock: Any, /, *args: Any, **kwargs: Any) -> bool:
        patience = _patience(*args, **kwargs) if args or kwargs else math.inf
        call = self._steps.call_from(frame)
        if frame.f_code.co_qualname == hooks.CONDITION_WAIT:
            return self._await_notice(call, lock, patience)
        if not self._steps.inner_locks.get(this_actor()):
            self._simulation.outside.let_futures_finish(_awaited_futures(call))
        self._steps.begin(call, lock, _kind(lock), "acquire")
        if acquired := self._take(call, lock, patience):
            self._note(call, lock)
        return acquired

    def _acquire_again(self, frame: FrameType, lock: Any, state: object) -> None:
        call = self._steps.call_from(frame)
        self._simulation.touch(lock)
        self._take(call, lock, math.inf)
        self._note(call, lock)
        lock.release()  # only an outsider can come between
        getattr(lock, hooks.ACQUIRE_AGAIN)(state)

    def _release(self, frame: FrameType, lock: Any, /, *exit_arguments: object) -> None:
        call = self._steps.call_from(frame)
        self._steps.begin(call, lock, _kind(lock), "release")
        lock.release()
        if type(lock) is _Lock or not hooks.is_owned(lock):
            self._forget(lock)

    def _release_all(self, frame: FrameType, lock: Any) -> object:
        self._simulation.touch(lock)
        state = getattr(lock, hooks.RELEASE_ALL)()
        self._forget(lock)
        return state

    def _locked(self, frame: FrameType, lock: Any) -> object:
        self._steps.begin(self._steps.call_from(frame), lock, _kind(lock), "locked")
        return NotImplemented

    def _look(self, kind: str, verb: str, frame: FrameType, subject: object) -> object:
        """It reads what a lock guards, without taking the lock."""
        call, lock = self._steps.call_from(frame), hooks.lock_inside(subject)
        if frame.f_globals is vars(threading):  # a thread's or a timer's own, or a `repr`
            self._simulation.touch(lock)
        else:
            self._steps.begin(call, lock, kind, verb)
        return NotImplemented

    def _take(self, call: DivertedCall, lock: Any, patience: float) -> bool:
        simulation, actor = self._simulation, this_actor()
        deadline = simulation.now() + patience
        while not self._try(lock):
            if patience == 0:
                return False
            hold = self._holds.get(lock)
            if call.role is CallerKind.OUTSIDE and (hold is None or hold.actor is actor):
                return bool(lock.acquire(True, -1 if patience == math.inf else patience))
            if hold is None and simulation.outside.let_go(lock, _is_free, patience):
                continue
            wait = Wait(
                self._steps.told(call, lock, _kind(lock), "acquire"),
                call.place,
                holder=functools.partial(self._holder, lock),
                held_outside=lambda: lock not in self._holds and not _is_free(lock),
            )
            if not simulation.wait(wait, lock, lambda: self._can_take(lock), deadline):
                return False
        return True

    def _try(self, lock: Any) -> bool:
        # An `RLock` would take a new thread for its holder, if that has ended and left its number.
        hold = self._holds.get(lock)
        others = type(lock) is not _Lock and hold is not None and hold.actor is not this_actor()
        return not others and bool(lock.acquire(False))

    def _can_take(self, lock: Any) -> bool:
        return (type(lock) is _Lock or lock not in self._holds) and _is_free(lock)

    def _await_notice(self, call: DivertedCall, lock: Any, patience: float) -> bool:
        """`Condition.wait` takes a new lock, and then waits to take it again."""
        simulation = self._simulation
        simulation.touch(lock)
        if (acquired := bool(lock.acquire(False))) or patience == 0:
            return acquired
        if call.role is CallerKind.OUTSIDE:
            return bool(lock.acquire(True, -1 if patience == math.inf else patience))
        told = self._steps.told(call, hooks.lock_of_condition(call.frame), "Condition", "wait")
        wait = Wait(told, call.place, futures=_awaited_futures(call))
        simulation.wait(wait, lock, lambda: not lock.locked(), simulation.now() + patience)
        return bool(lock.acquire(False))

    def _note(self, call: DivertedCall, lock: Any) -> None:
        actor = this_actor()
        if type(lock) is _Lock or lock not in self._holds:
            self._forget(lock)  # an outsider may have released it
            self._holds[lock] = _Hold(actor, current_strand().name(), call.place)
            if call.entry and call.spelled("", "")[0] != "Condition":
                self._steps.inner_locks[actor].add(lock)

    def _forget(self, lock: Any) -> None:
        if hold := self._holds.pop(lock, None):
            self._steps.inner_locks[hold.actor].discard(lock)

    def _holder(self, lock: Any) -> str:
        if (hold := self._holds.get(lock)) is None:
            return "which was taken outside the run"
        where = f" at {hold.place[0]}:{hold.place[1]}" if hold.place else ""
        return f"which {hold.task!r} took{where}" + (", before it ended" if hold.actor.gone else "")


def _patience(*args: Any, **kwargs: Any) -> float:
    """For how long `acquire` would wait."""
    _Lock.acquire(threading.Lock(), *args, **kwargs)  # raises as the real call would
    given = dict(zip(("blocking", "timeout"), args, strict=False), **kwargs)
    timeout = float(given.get("timeout", -1))
    return 0 if not given.get("blocking", True) else math.inf if timeout == -1 else timeout


def _is_free(lock: Any) -> bool:
    if type(lock) is _Lock:
        return not lock.locked()
    if free := not hooks.is_owned(lock) and bool(lock.acquire(False)):
        lock.release()
    return free


def _kind(lock: object) -> str:
    return "Lock" if type(lock) is _Lock else "RLock"


def _awaited_futures(call: DivertedCall) -> list[Future[Any]]:
    waits = call.entry is not None and call.role is not CallerKind.OUTSIDE
    return list(hooks.futures_awaited_by(call.entry)) if call.entry and waits else []
