"""The seam between chankit and the world: time, chance, sleeping and starting tasks."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from chankit._core.compiled import Monitor, Port, Waiter
from chankit._core.threads import Daemon
from chankit._core.timer_heap import Alarm, TimerHeap

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Runtime:
    """The real world. `chankit.testing` overrides these methods, and nothing else.

    Each strand has a runtime, and hands it on to the tasks that it starts.
    """

    # If true, every call goes the slow way and reports to `switch`, and the core leaves its
    # choices and its threads' sleeps to `choose` and `sleep`.
    simulated = False

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget the threads, which a forked child does not inherit."""
        self._timers = TimerHeap()
        self._loops: dict[None, AbstractEventLoop] = {}

    def now(self) -> float:
        return time.monotonic()

    def choose(self, count: int) -> int:
        """Choose from `range(count)`, for a select. Monitors are held. Only if `simulated`."""
        raise NotImplementedError

    def sleep(self, waiter: Waiter, timeout: float) -> None:
        """Block the thread until `waiter` is claimed, or for `timeout`. Only if `simulated`."""
        raise NotImplementedError

    def chose(self, port: Port) -> None:
        """A select has just done the case of `port`, without waiting. Only if `simulated`."""

    def step(self, monitor: Monitor, step: Callable[..., object], args: Sequence[object]) -> object:
        """Return `step(*args)`, for `Monitor.run`, which holds `monitor`. Only if `simulated`."""
        raise NotImplementedError

    def touch(self, subject: object) -> None:
        """The caller changes `subject`, with no `switch` that names it. Only if `simulated`."""

    def switch(self, verb: str, subjects: Sequence[Monitor]) -> None:
        """The caller is about to make a call, and holds no monitor."""

    def call_at(self, deadline: float, callback: Callable[[], object]) -> Alarm:
        """Call `callback` at `deadline`, on no task's behalf. Monitors may be held."""
        alarm = Alarm(deadline, callback)
        self._timers.add(alarm)
        return alarm

    def expect(self, deadline: float) -> None:
        """Something that has no alarm will look different from `deadline` on."""

    def start_thread(self, body: Callable[[], object], name: str) -> None:
        Daemon(body, name).start()

    def join_thread(self, thread: threading.Thread) -> None:
        """Wait out the last instructions of a thread whose task is done."""
        thread.join()

    def shared_loop(self) -> AbstractEventLoop:
        """The event loop for coroutines that were started where there is none."""
        if not self._loops:
            import asyncio

            loop = asyncio.new_event_loop()
            # Thread first: if Ctrl-C comes between, there must be no loop that nobody runs.
            self.start_thread(lambda: self._serve(loop), "chankit-loop")
            self._loops.setdefault(None, loop)
        return self._loops[None]

    def _serve(self, loop: AbstractEventLoop) -> None:
        # Of loops that were made at once, one is kept. No coroutine can stop it for the others.
        while self._loops.setdefault(None, loop) is loop:
            with suppress(KeyboardInterrupt, SystemExit):  # the task that raised it has it too
                loop.run_forever()
        loop.close()

    def report(self, what: str, error: BaseException) -> None:
        """Show a failure that has no caller to be raised in."""
        import traceback  # slow to import, and loaded already if there are tasks

        sys.stderr.write(f"Exception in {what}:\n{''.join(traceback.format_exception(error))}")
        sys.stderr.flush()

    def collected(self, error: BaseException) -> None:
        """Someone has asked for the outcome of the task that failed with `error`."""


REAL = Runtime()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=REAL.start_afresh)
