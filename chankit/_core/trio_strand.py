"""How trio's tasks wait and are cancelled. Imported only once such a task makes a call."""

from __future__ import annotations

import math
import types
from collections.abc import Coroutine, Generator, Iterable
from contextlib import closing, suppress
from threading import get_ident
from typing import Any, TypeVar

import trio
from trio import lowlevel

from chankit._core.compiled import TIMED_OUT, Waiter, checkpoint_trio_with
from chankit._core.strand import GuestStrand, ThreadStrand

T = TypeVar("T")


def _message_of(trap: Coroutine[Any, Any, Any]) -> object:
    """All that a trap does is to yield this to trio, through frames that cost more than a send."""
    with closing(trap):
        return trap.send(None)


_LET_OTHERS_RUN = _message_of(lowlevel.cancel_shielded_checkpoint())


@types.coroutine
def _let_others_run(result: T) -> Generator[Any, Any, T]:
    yield _LET_OTHERS_RUN
    return result


class TrioStrand(GuestStrand):
    """A trio task, and the sleep of each of its waits.

    Trio asks before it cancels a wait, so its cancellation races for the claim like a timeout, and
    nothing is ever put back. A task must be rescheduled exactly once: by whoever empties `_asleep`.
    """

    __slots__ = ("_asleep", "_sleep", "_thread_id", "_token")

    orphan_signs = loop = None

    # The two halves of trio's checkpoint, which every async call is.
    raise_if_cancelled = staticmethod(lowlevel.checkpoint_if_cancelled)
    let_others_run = staticmethod(_let_others_run)

    def __init__(self, host: ThreadStrand, task: lowlevel.Task) -> None:
        self._token, self._thread_id = lowlevel.current_trio_token(), get_ident()
        self._asleep: list[lowlevel.Task] = []
        self._sleep = _message_of(lowlevel.wait_task_rescheduled(self._abort))
        super().__init__(host, task)
        self.is_trio = True

    @lowlevel.enable_ki_protection
    def suspend(self, waiter: Waiter, timeout: float) -> Generator[Any, Any, None]:
        self._asleep = [self._task()]
        if timeout == math.inf:
            (yield self._sleep).unwrap()
        else:
            with trio.move_on_after(timeout):
                (yield self._sleep).unwrap()

    def postpone(self, error: BaseException) -> bool:
        return False

    @lowlevel.enable_ki_protection
    def wake(self) -> None:
        # We may be a signal handler that has stopped this very task on its way to sleep, or trio
        # in its own sleep.
        try:
            beside = get_ident() == self._thread_id and lowlevel.current_task() is not self._task()
        except RuntimeError:
            beside = False
        if beside:
            self._reschedule_if_claimed()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._reschedule_if_claimed)

    def name(self) -> str:
        task = self._task()
        return str(task.name) if task else "a finished task"

    def frames(self) -> Iterable[types.FrameType]:
        task = self._task()
        return self._frames_of(task and task.coro)

    def _reschedule_if_claimed(self) -> None:
        # The wake may be a late one, for an earlier wait.
        if (waiter := self.waiter) is not None and waiter.is_claimed():
            try:
                task = self._asleep.pop()
            except IndexError:
                return
            lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> lowlevel.Abort:
        asleep, self._asleep = self._asleep, []
        if asleep and (waiter := self.waiter) is not None:
            if waiter.end(TIMED_OUT):
                return lowlevel.Abort.SUCCEEDED
            lowlevel.reschedule(asleep.pop())  # a delivery came first, and it stands
        return lowlevel.Abort.FAILED


checkpoint_trio_with(lowlevel.checkpoint_if_cancelled, _let_others_run)
