"""How coroutines wait and are cancelled. Imported only once a program uses asyncio."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from chankit._core.compiled import Monitor, Suspension, TaskTimer
from chankit._core.mailbox import mailbox_of
from chankit._core.scope import CancelScope
from chankit._core.strand import GuestStrand, ThreadStrand


class _Debt(NamedTuple):
    """It stands while the task has more requests than before. Some libraries read the message."""

    requests_before: int
    args: tuple[Any, ...]


class CoroutineStrand(GuestStrand):
    """An asyncio task.

    Two kinds of cancellation meet here. Ours claims the parked waiter, or else falls back on
    `Task.cancel()` to end a foreign await. Asyncio's can arrive after a send was taken; it is
    then owed, and raised by the next await or chankit call.
    """

    __slots__ = ("_debt", "_delivered", "_requests", "call_soon", "loop", "mailbox", "spare_timer")

    _task: Callable[[], asyncio.Task[Any] | None]

    def __init__(self, host: ThreadStrand, task: asyncio.Task[Any]) -> None:
        self.loop = task.get_loop()
        self.mailbox = mailbox_of(self.loop)
        self.call_soon = self.mailbox.post_alone if host.simulated else self.mailbox.post
        self._delivered: CancelScope | None = None  # the last cause that the task was told of
        self._requests = 0  # our own calls of Task.cancel(), not yet withdrawn
        self._debt: _Debt | None = None
        self.spare_timer: TaskTimer | None = None
        super().__init__(host, task)

    def ledger(self) -> _Ledger:
        return _Ledger(self)

    def suspension(self, verb: str) -> Suspension:
        return Suspension(self, self.loop.create_future(), self.foreign_requests())

    def new_timer(self) -> TaskTimer:
        if self.simulated or (task := self._task()) is None:  # printed schedules count callbacks
            return TaskTimer(self.loop, self.runtime, kept=False)
        timer = TaskTimer(self.loop, self.runtime, kept=True)
        task.add_done_callback(timer.retire)
        return timer

    def checkpoint(self, verb: str, subjects: Sequence[Monitor] = ()) -> None:
        if debt := self._collect_debt():
            raise asyncio.CancelledError(*debt.args)
        super().checkpoint(verb, subjects)

    def review(self) -> bool:
        if (task := self._task()) is None or task.done():
            self.alert = False
            return False
        return self.is_cancelled() if self._debt else super().review()

    def cancellation(self) -> BaseException:
        self._delivered = self.scope and self.scope.cause()
        return super().cancellation()

    def rescoped(self) -> None:
        super().rescoped()
        if self.is_cancelled():
            self.call_soon(self._cancel_foreign_await)

    def poke(self) -> None:
        self.alert = True
        if not self.cancel_waiter():
            self.rescoped()

    def insist(self, scope: CancelScope) -> None:
        self.call_soon(functools.partial(self._cancel_clean_up, scope))

    def _cancel_clean_up(self, scope: CancelScope) -> None:
        # The cause is still the outer one, which may have had its turn before `scope` began.
        if not scope.ended:
            self._delivered = None
            self._cancel_foreign_await()

    def _cancel_foreign_await(self) -> None:
        # Once for each cause, so that clean-up code may await. A parked task is left alone: its
        # waiter is decided already, and `Suspension.resume` comes back here.
        cause = self.scope and self.scope.cause()
        undelivered = cause is not None and cause is not self._delivered
        if undelivered and self.waiter is None and (task := self._task()) and task.cancel():
            self._delivered = cause
            self._requests += 1

    def foreign_requests(self) -> int:
        """How many calls of `Task.cancel()` by others still stand."""
        task = self._task()
        return task.cancelling() - self._requests if task else 0

    def postpone(self, error: BaseException, requests_before: int) -> bool:
        """If `error` is asyncio's cancellation of a wait, owe it and return true."""
        if not isinstance(error, asyncio.CancelledError):
            return False
        # A task that cancelled itself before it parked had that request counted already.
        self.owe(error, min(requests_before, self.foreign_requests() - 1))
        return True

    def owe(self, swallowed: asyncio.CancelledError, requests_before: int) -> None:
        """Raise its like again, unless whoever asked withdraws the request first."""
        self._debt = _Debt(requests_before, swallowed.args)
        self.alert = True
        self.call_soon(self._cancel_again)

    def _collect_debt(self) -> _Debt | None:
        debt, self._debt = self._debt, None
        return debt if debt and self.foreign_requests() > debt.requests_before else None

    def _cancel_again(self) -> None:
        if (debt := self._collect_debt()) and (task := self._task()) and not task.done():
            task.uncancel()
            task.cancel(*debt.args[:1])

    def name(self) -> str:
        task = self._task()
        return task.get_name() if task else "a finished task"

    def frames(self) -> Iterable[FrameType]:
        task = self._task()
        return self._frames_of(task and task.get_coro())


class _Ledger:
    """The `Ledger` of calls of `Task.cancel()`."""

    __slots__ = ("_foreign_before", "_own_before", "_strand")

    def __init__(self, strand: CoroutineStrand) -> None:
        self._strand = strand
        self._own_before = strand._requests
        debt = strand._debt
        self._foreign_before = debt.requests_before if debt else strand.foreign_requests()

    def settle(self, errors: Sequence[BaseException], *, overruled: bool) -> BaseException | None:
        strand = self._strand
        own, strand._requests = strand._requests - self._own_before, self._own_before
        if task := strand._task():
            for _ in range(own):
                task.uncancel()
        if overruled and strand.is_cancelled():
            strand._delivered = None
            strand.rescoped()
        requested = strand.foreign_requests() > self._foreign_before
        if own > 0 and not requested:
            return None
        # The count alone proves nothing: before Python 3.13, a failed TaskGroup leaves it raised.
        for error in errors:
            if isinstance(error, asyncio.CancelledError) and not overruled:
                return error
            # With no request there is no debt, and the search is long under nested groups. But a
            # debt is a step of the loop, and a simulation's printed schedules count those.
            if (requested or strand.simulated) and (cancelled := _cancellation_behind(error)):
                strand.owe(cancelled, self._foreign_before)
        return None


def _cancellation_behind(error: BaseException | None) -> asyncio.CancelledError | None:
    """`error`, or the exception that it interrupted, if that is asyncio's cancellation."""
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error
