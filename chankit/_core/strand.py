"""One line of execution: a thread, or one coroutine of an event loop."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, Protocol

from chankit._core.compiled import Monitor, StrandBase
from chankit._core.errors import Cancelled
from chankit._core.frames import awaiting, outwards
from chankit._core.runtime import Runtime
from chankit._core.scope import CancelScope


class Shadow(Protocol):
    """A strand as the compiled code that it calls sees it."""

    def alert(self) -> None:
        """From any thread: whether the strand is cancelled may have changed."""

    def parked_in(self, strand: Strand) -> str | None:
        """The compiled call in which `strand` is parked, if it is."""


class Ledger(Protocol):
    """Who has asked to cancel a task since a block began: chankit, or someone else."""

    def settle(self, errors: Sequence[BaseException], *, overruled: bool) -> BaseException | None:
        """Withdraw our requests. Return the cancellation of `errors` that is not ours, if any.

        If something else will come out (`overruled`), no cancellation is lost to it.
        """


class Strand(StrandBase):
    """Its cancel scopes, and its current wait.

    `alert` is true whenever a call needs care: a cancellation may be pending, a channel is locked,
    or a simulation wants to hear of the call. `parts/strand.pyx` has the rules for it.
    """

    __slots__ = ("scope", "shadow")

    runtime: Runtime

    def __init__(
        self, runtime: Runtime, host: Strand | None = None, key: int | None = None
    ) -> None:
        super().__init__(runtime, threading.get_ident() == threading.main_thread().ident, host, key)
        self.scope: CancelScope | None = host.scope if host else None
        self.shadow: Shadow | None = None

    def visit(self, verb: str, subjects: Sequence[Monitor] = ()) -> None:
        """Begin a call that cannot be cancelled. A simulation may switch tasks here."""
        if self.borrowed is None:
            self.runtime.switch(verb, subjects)
        elif any(subject is not self.borrowed for subject in subjects):
            raise RuntimeError(f"cannot use {subjects[0]} inside locked() of {self.borrowed}")

    def checkpoint(self, verb: str, subjects: Sequence[Monitor] = ()) -> None:
        """Begin a call that can be cancelled, and raise if it is."""
        self.visit(verb, subjects)
        if self.review():
            raise self.cancellation()

    def review(self) -> bool:
        """On its own thread, lower `alert` unless it is needed. Return whether it is cancelled."""
        cancelled = True  # should Ctrl-C come before we can look
        try:
            self.alert = self.simulated or self.borrowed is not None
            cancelled = self.is_cancelled()
        finally:
            if cancelled:
                self.alert = True
        return cancelled

    def is_cancelled(self) -> bool:
        scope = self.scope
        return scope is not None and scope.cause() is not None

    def cancellation(self) -> BaseException:
        """The exception that a cancelled call is about to raise."""
        return Cancelled()

    def enter(self, scope: CancelScope) -> None:
        """Run under `scope`, which is attached to its parent already."""
        scope.strand, self.scope = self, scope
        self.rescoped()

    def leave(self, scope: CancelScope) -> None:
        # Generators can end their scopes out of order. One that ends early stays in the chain,
        # without effect, until those inside it have ended too.
        scope.end()
        while (top := self.scope) is not None and top.ended:
            self.scope = top.parent if top.parent is not None and self._owns(top.parent) else None
            top.detach()
        self.rescoped()

    def _owns(self, scope: CancelScope) -> bool:
        """Whether `scope` is a block around this strand's code, and not its task's group."""
        return scope.strand is self

    def rescoped(self) -> None:
        """Note that whether this strand is cancelled may have changed, either way."""
        if self.is_cancelled():
            self.alert = True
        if self.shadow is not None:
            self.shadow.alert()

    def poke(self) -> None:
        """From any thread: a scope that this strand may be under has been cancelled."""
        self.rescoped()
        self.cancel_waiter()

    def insist(self, scope: CancelScope) -> None:
        """From any thread: `scope`, which it entered when cancelled already, has timed out."""

    def cancel_waiter(self) -> bool:
        """End its wait, if that is cancelled. Return whether it has ended that way."""
        # The waiter's scope, not ours: we may be looking at a wait that began since, shielded.
        waiter = self.waiter
        if waiter is None or waiter.scope is None or waiter.scope.cause() is None:
            return False
        return waiter.cancel()

    def ledger(self) -> Ledger | None:
        """For a block that can be cancelled, if its loop counts requests to cancel the task."""
        return None

    def suspension(self, verb: str) -> object:
        """How one wait of a coroutine sleeps and is woken."""
        raise RuntimeError(f"{verb} can be awaited only in a task of asyncio or trio")

    def name(self) -> str:
        raise NotImplementedError

    def frames(self) -> Iterable[FrameType]:
        """The strand's stack, innermost first."""
        raise NotImplementedError


class ThreadStrand(Strand):
    """A thread. Async tasks that run on it are its guests, each a strand of its own."""

    __slots__ = ("thread",)

    guests: dict[int, Strand]

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.thread = threading.current_thread()

    def rescoped(self) -> None:
        # Even if it is not cancelled: then each asyncio task that runs under its scope becomes a
        # guest at its first call, and a later cancellation can find it.
        self.alert = True
        super().rescoped()

    def poke(self) -> None:
        super().poke()
        for guest in self.guests.copy().values():  # a group around asyncio.run() reaches inside
            guest.poke()

    def review_all(self) -> None:
        """Lower the alerts that this thread's strands no longer need."""
        for key in self.alerted.copy():
            if (strand := self if key is None else self.guests.get(key)) is None:
                self.alerted.discard(key)
            elif strand is not self or self.scope is None:
                strand.review()

    def name(self) -> str:
        return self.thread.name

    def frames(self) -> Iterable[FrameType]:
        return outwards(sys._current_frames().get(self.thread.ident or 0))


class GuestStrand(Strand):
    """A task of an event loop. It begins under its thread's scope, and goes with the task."""

    __slots__ = ("_host", "_task")

    def __init__(self, host: ThreadStrand, task: Any) -> None:
        super().__init__(host.runtime, host, id(task))
        self._host = host
        self._task: Callable[[], Any] = weakref.KeyedRef(
            task, _forget_guest, (host.guests, host.alerted, id(task))
        )
        host.guests[id(task)] = self
        if self.is_cancelled():
            self.alert = True

    def _owns(self, scope: CancelScope) -> bool:
        return scope.strand is self or scope is self._host.scope

    def _frames_of(self, coroutine: Any) -> Iterable[FrameType]:
        running = getattr(coroutine, "cr_running", False)
        return self._host.frames() if running else awaiting(coroutine)


def _forget_guest(reference: Any) -> None:
    guests, alerted, key = reference.key
    guests.pop(key, None)
    alerted.discard(key)
