"""The threads, executors and futures that a run's tasks make."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread
from types import FrameType
from typing import Any, Final

from chankit.tasks.task import Task
from chankit.testing.actor import Actor, Wait, this_actor
from chankit.testing.errors import Unwind
from chankit.testing.footprints import Shared
from chankit.testing.ordinary import stdlib_hooks as hooks
from chankit.testing.ordinary.callers import CallerKind, DivertedCall, call_from, is_importing
from chankit.testing.ordinary.detours import Handlers
from chankit.testing.ordinary.steps import Steps

# The futures that these make are finished by threads of the simulation.
_SUBMITTERS: Final = frozenset({"ThreadPoolExecutor.submit", "VirtualLoop.run_in_executor"})
# Names and hashes are given out in order.
_NUMBERS: Final = Shared()

_numbered_classes: weakref.WeakKeyDictionary[type, weakref.ref[type]] = weakref.WeakKeyDictionary()


class Threads:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._simulation = steps.simulation
        self._executors: weakref.WeakSet[ThreadPoolExecutor] = weakref.WeakSet()
        self._hashes = itertools.count()
        self._thread_numbers, self._executor_numbers = itertools.count(1), itertools.count()

    def handlers(self) -> Handlers:
        return {
            "new Thread": self._new_thread,
            "Thread.start": self._start,
            "Thread.join": self._join,
            "Thread.is_alive": self._is_alive,
            "name a thread": self._name_thread,
            "new Future": self._new_future,
            "new Executor": self._new_executor,
            "number an executor": self._number_executor,
        }

    def forget_workers(self) -> None:
        for executor in self._executors:
            hooks.forget_workers(executor)

    def _new_thread(self, frame: FrameType, thread: Thread, /, *_: Any, **__: Any) -> object:
        if call_from(frame).role is not CallerKind.OUTSIDE and not self._is_for_an_outsider(frame):
            self._number(thread)
        return NotImplemented

    def _name_thread(self, frame: FrameType, template: str) -> object:
        outside = call_from(frame).role is CallerKind.OUTSIDE
        return NotImplemented if outside else template % self._next(self._thread_numbers)

    def _start(self, frame: FrameType, thread: Thread) -> object:
        simulation, call = self._simulation, call_from(frame)
        simulation.touch(thread)
        if thread.ident is not None:  # the real function knows what to raise
            return NotImplemented
        worker = hooks.is_worker(thread)
        if self._is_for_an_outsider(frame) if worker else call.role is CallerKind.OUTSIDE:
            Thread.start(thread)
            return None
        if not worker:  # whose start is part of a `submit`
            self._begin(call, "go", f"start {thread.name!r}", [thread])
        if thread.ident is not None:  # another task has started it meanwhile
            return NotImplemented
        actor, daemon = Actor(), thread.daemon
        actor.thread, actor.started, actor.daemon = thread, True, daemon and not worker
        # It is a daemon to Python, so that one that is stuck cannot keep the process alive.
        thread.daemon = True
        own = vars(thread).get("run")
        vars(thread)["run"] = functools.partial(self._live, actor, own)
        try:
            Thread.start(thread)
        except BaseException:
            _give_back_run(thread, own)
            raise
        finally:
            hooks.set_daemon(thread, daemon)
        simulation.admit(actor)
        return None

    def _live(self, actor: Actor, own_run: object) -> None:
        actor.await_turn()
        _give_back_run(actor.thread, own_run)
        self._simulation.live([self._run], actor)

    def _run(self) -> None:
        simulation, actor = self._simulation, this_actor()
        worker = hooks.is_worker(actor.thread)
        try:
            if not actor.struck:
                actor.thread.run()
        except (SystemExit, Unwind):
            pass
        except BaseException as error:
            simulation.switch("raise", ())
            error.add_note(f"Raised in thread {actor.name!r}.")
            simulation.fail(error)
            return
        if not worker:
            simulation.switch("return", ())

    def _join(self, frame: FrameType, thread: Thread, timeout: float | None = None) -> object:
        simulation, call = self._simulation, call_from(frame)
        simulation.touch(thread)
        actor = simulation.actors.get(thread)
        unjoinable = thread.ident is None or thread is threading.current_thread()
        if unjoinable or (actor is None and call.role is CallerKind.OUTSIDE):
            Thread.join(thread, timeout)
            return None
        patience = math.inf if timeout is None else max(timeout, 0)
        told = f"join on {thread.name!r}"
        self._begin(call, "wait", told, [thread])
        if actor is None:
            has_ended = functools.partial(_has_ended, thread)
            simulation.outside.let_go(thread, _has_ended, patience)
            wait = Wait(told, call.place, held_outside=lambda: not has_ended())
        else:
            has_ended, wait = functools.partial(getattr, actor, "gone"), Wait(told, call.place)
        if patience and not has_ended():
            simulation.wait(wait, thread, has_ended, simulation.now() + patience)
        if actor is not None and actor.ended:
            Thread.join(thread)
        return None

    def _is_alive(self, frame: FrameType, thread: Thread) -> object:
        self._simulation.touch(thread)
        actor = self._simulation.actors.get(thread)
        if actor is not None and frame.f_globals is not vars(threading):  # as in its `repr`
            self._begin(call_from(frame), "is_alive", f"is_alive on {thread.name!r}", [thread])
        if actor is not None and actor.ended:
            Thread.join(thread)
        return Thread.is_alive(thread)

    def _new_future(self, frame: FrameType, future: Future[Any]) -> object:
        if not is_importing(frame):
            self._number(future)
        submitted = frame.f_code.co_qualname in _SUBMITTERS and not self._is_for_an_outsider(frame)
        if submitted or isinstance(future, Task):
            self._simulation.outside.inside.add(future)
        return NotImplemented

    def _new_executor(
        self, frame: FrameType, executor: ThreadPoolExecutor, /, *_: Any, **__: Any
    ) -> object:
        if call_from(frame).role is not CallerKind.OUTSIDE:
            self._executors.add(executor)
        return NotImplemented

    def _number_executor(self, frame: FrameType) -> object:
        outside = call_from(frame).role is CallerKind.OUTSIDE
        return NotImplemented if outside else self._next(self._executor_numbers)

    def _is_for_an_outsider(self, frame: FrameType) -> bool:
        """Whether `frame` submits a call to an executor that the run did not make."""
        executor = hooks.executor_submitting(frame)
        return executor is not None and executor not in self._executors

    def _begin(self, call: DivertedCall, verb: str, told: str, subjects: Sequence[object]) -> None:
        if call.role is CallerKind.USER:
            self._simulation.pause((verb, call.place), told, subjects)
        for subject in subjects:
            self._simulation.touch(subject)

    def _next(self, numbers: Iterator[int]) -> int:
        self._simulation.touch(_NUMBERS)
        return next(numbers)

    def _number(self, instance: object) -> None:
        """Hashed by address, each run's sets would have their own order.

        It gets a subclass of the same name, since its hash has to outlast the run's patches.
        """
        kind = type(instance)
        if kind.__hash__ is object.__hash__:
            vars(instance)["_chankit_hash"] = self._next(self._hashes)
            instance.__class__ = _numbered(kind)


def _numbered(kind: type) -> type:
    reference = _numbered_classes.get(kind)
    if reference is None or (subclass := reference()) is None:
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        body = {"__hash__": _hash, "__slots__": (), "__doc__": kind.__doc__, **names}
        # It is moved under `kind` afterwards, so that no `__init_subclass__` hears of it.
        root = Thread if issubclass(kind, Thread) else Future
        subclass = type(kind)(kind.__name__, (root,), body)
        try:
            subclass.__bases__ = (kind,)
        except TypeError:  # its instances are laid out differently
            subclass = type(kind)(kind.__name__, (kind,), body)
        _numbered_classes[kind] = weakref.ref(subclass)
    return subclass


def _hash(instance: object) -> int:
    return int(vars(instance).get("_chankit_hash", id(instance)))


def _has_ended(thread: Thread) -> bool:
    return not Thread.is_alive(thread)


def _give_back_run(thread: Thread, own: object) -> None:
    del vars(thread)["run"]
    if own is not None:
        vars(thread)["run"] = own
