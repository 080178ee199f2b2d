"""How trio's tasks wait and are cancelled. Imported only once such a task makes a call."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

import trio
from trio import lowlevel

from chankit._core.compiled import TIMED_OUT, Waiter
from chankit._core.strand import GuestStrand, ThreadStrand


class TrioStrand(GuestStrand):
    """A trio task, and the sleep of each of its waits.

    Trio asks before it cancels a wait, so its cancellation races for the claim like a timeout, and
    nothing is ever put back. A task must be rescheduled exactly once: by whoever empties `_asleep`.
    """

    __slots__ = ("_asleep", "_token")

    orphan_signs = loop = None

    # The two halves of trio's checkpoint, which every async call is.
    raise_if_cancelled = staticmethod(lowlevel.checkpoint_if_cancelled)
    let_others_run = staticmethod(lowlevel.cancel_shielded_checkpoint)

    def __init__(self, host: ThreadStrand, task: lowlevel.Task) -> None:
        self._token = lowlevel.current_trio_token()
        self._asleep: list[lowlevel.Task] = []
        super().__init__(host, task)
        self.is_trio = True

    def suspension(self, verb: str) -> TrioStrand:
        return self

    def suspend(self, waiter: Waiter, timeout: float) -> Generator[Any, None, None]:
        return self._sleep(waiter, timeout).__await__()

    def resume(self) -> None:
        pass

    def postpone(self, error: BaseException) -> bool:
        return False

    @lowlevel.enable_ki_protection
    def wake(self) -> None:
        # A signal handler may have stopped this very task on its way to sleep.
        if (
            lowlevel.in_trio_task()
            and lowlevel.current_trio_token() is self._token
            and lowlevel.current_task() is not self._task()
        ):
            self._reschedule_if_claimed()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._reschedule_if_claimed)

    def name(self) -> str:
        task = self._task()
        return str(task.name) if task else "a finished task"

    def frames(self) -> Iterable[FrameType]:
        task = self._task()
        return self._frames_of(task and task.coro)

    @lowlevel.enable_ki_protection
    async def _sleep(self, waiter: Waiter, timeout: float) -> None:
        self._asleep.append(lowlevel.current_task())
        if timeout == math.inf:
            await lowlevel.wait_task_rescheduled(self._abort)
        else:
            with trio.move_on_after(timeout):
                await lowlevel.wait_task_rescheduled(self._abort)

    def _reschedule_if_claimed(self) -> None:
        # The wake may be a late one, for an earlier wait.
        if (waiter := self.waiter) is not None and waiter.is_claimed() and (task := self._rouse()):
            lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> lowlevel.Abort:
        waiter = self.waiter
        if waiter is not None and (task := self._rouse()):
            if waiter.end(TIMED_OUT):
                return lowlevel.Abort.SUCCEEDED
            lowlevel.reschedule(task)  # a delivery came first, and it stands
        return lowlevel.Abort.FAILED

    def _rouse(self) -> lowlevel.Task | None:
        try:
            return self._asleep.pop()
        except IndexError:
            return None
