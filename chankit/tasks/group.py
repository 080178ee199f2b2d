"""A block that owns its tasks: none outlives it, and no failure is lost."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast, overload

from chankit._core.caller import current_strand, visit
from chankit._core.compiled import Operation, running_loop
from chankit._core.errors import checked_count, checked_seconds, checked_timeout
from chankit._core.strand import Ledger, Strand, ThreadStrand
from chankit._core.timer_heap import Alarm
from chankit.tasks.cancellation import TASKS_FAILED, failure_in
from chankit.tasks.roster import Roster

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from chankit._core.aio import CoroutineStrand
    from chankit.tasks.task import Task

T = TypeVar("T")
P = ParamSpec("P")

_STOPS = KeyboardInterrupt, SystemExit, GeneratorExit


class Group:
    """Tasks that end with a `with` or `async with` block.

    Leaving the block waits for them. A failure, `cancel()`, the timeout or Ctrl-C cancels them
    and the block. Then the first of these that applies comes out: Ctrl-C as itself, the failures
    as an `ExceptionGroup`, an outer cancellation, the timeout as `TimeoutError`, nothing.

    Args:
        timeout: seconds, from entering the block, for it and all its tasks.
        cancel_on_exit: cancel the tasks when the block ends, and then wait for them.
        grace: seconds that a spawned process has to end, once cancelled, before it is killed.
        limit: how many tasks may run at once. The others are queued, and start in order.
    """

    _host: Strand  # whoever entered it

    def __init__(
        self,
        *,
        timeout: float | None = None,
        cancel_on_exit: bool = False,
        grace: float = 5,
        limit: int | None = None,
    ) -> None:
        self._timeout = checked_timeout(timeout)
        self._grace = checked_seconds(grace, "grace")
        self._cancel_on_exit = cancel_on_exit
        if not sys.is_finalizing():  # now, since a signal handler's `go` might be unable to
            import chankit.tasks.task  # noqa: F401 (it needs `concurrent.futures`, which is slow)
        self._roster = Roster(None if limit is None else checked_count(limit, "limit"))
        self._entered = self._timed_out = self._in_clean_up = False
        self._alarm: Alarm | None = None
        self._ledger: Ledger | None = None
        self._blocked_loop: AbstractEventLoop | None = None

    @overload
    def go(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...
    @overload
    def go(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    def go(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        """Start `fn(*args, **kwargs)` in this group, from any thread, as `chankit.go` would."""
        from chankit.tasks.task import is_async

        task = self._prepare(fn, "go")
        loop = task._loop = self._loop_for(task) if is_async(fn) else None
        return self._launch(task, task._start, functools.partial(fn, *args, **kwargs), loop)

    @overload
    def spawn(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Task[T]: ...
    @overload
    def spawn(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
    def spawn(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
        """Start `fn(*args, **kwargs)` in this group, in a new process, as `chankit.spawn` would."""
        from chankit.tasks.spawning import start_in_process

        task, call = self._prepare(fn, "spawn"), functools.partial(fn, *args, **kwargs)
        return self._launch(task, start_in_process, task, call, self._grace)

    def cancel(self) -> None:
        """Cancel the tasks and the block. Safe from any thread, and from a signal handler."""
        visit("cancel")
        self._roster.cancel()

    @property
    def cancelled(self) -> bool:
        """Whether the group, or something around it, has been cancelled."""
        return self._roster.tasks.cancelled or self._roster.tasks.cause() is not None

    def __enter__(self) -> Self:
        self._open(current_strand(), blocked_loop=running_loop())
        return self

    async def __aenter__(self) -> Self:
        strand = current_strand()
        if isinstance(strand, ThreadStrand) or strand.is_trio:
            raise RuntimeError("`async with Group()` needs an asyncio task")
        self._open(strand, blocked_loop=None)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        errors, interrupted = [] if error is None else [error], False
        while True:
            try:
                self._end_block(errors).run()
                self._see_off_threads()
                break
            except BaseException as interruption:
                errors.append(interruption)
                if interrupted or isinstance(error, KeyboardInterrupt):
                    break  # a second Ctrl-C, or its like, gives up on tasks that will not stop
                interrupted = True
        return self._come_out(errors, error)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        import asyncio

        errors = [] if error is None else [error]
        while True:
            try:
                wait = self._end_block(errors)
                # If not, the loop is gone, and we are in the garbage collector.
                if running_loop() is cast("CoroutineStrand", self._host).loop:
                    await wait
                    self._see_off_threads()
                break
            except BaseException as interruption:
                errors.append(interruption)
                if not isinstance(interruption, asyncio.CancelledError):
                    break
        return self._come_out(errors, error)

    def _open(self, strand: Strand, blocked_loop: AbstractEventLoop | None) -> None:
        if self._entered:
            raise RuntimeError("a group can be entered only once")
        if strand.borrowed is not None:
            raise RuntimeError("cannot enter a group inside locked(), since leaving it would wait")
        self._ledger, self._in_clean_up = strand.ledger(), strand.is_cancelled()
        self._host, self._blocked_loop, self._entered = strand, blocked_loop, True
        try:
            self._roster.block.attach(strand.scope)
            self._roster.tasks.attach(strand.scope)
            strand.enter(self._roster.block)
            if self._timeout == 0:
                self._time_out()
            elif self._timeout is not None:
                runtime = strand.runtime
                self._alarm = runtime.call_at(runtime.now() + self._timeout, self._time_out)
        except BaseException:  # no `__exit__` will come
            self._close()
            raise

    def _prepare(self, fn: object, verb: str) -> Task[Any]:
        from chankit.tasks.task import prepare

        task = prepare(fn, self._roster, verb)
        if not self._entered:
            raise RuntimeError("a group starts tasks only once its `with` block is entered")
        return task

    def _launch(self, task: Task[Any], start: Callable[..., None], *args: object) -> Task[Any]:
        try:
            self._roster.launch(task, functools.partial(start, *args))
        except BaseException:
            task._abort()
            raise
        return task

    def _loop_for(self, task: Task[Any]) -> AbstractEventLoop:
        # Leaving a plain `with` blocks the loop that it is in, as in a notebook.
        loop = running_loop()
        if loop is None or loop is self._blocked_loop:
            loop = task._runtime.shared_loop()
        if loop is self._blocked_loop:
            raise RuntimeError("in a coroutine, start coroutines from `async with Group()`")
        return loop

    def _time_out(self) -> None:
        if not self._roster.tasks.cancelled and not self._roster.over.is_set:
            self._timed_out = True
            self._roster.cancel()
            if self._in_clean_up:
                self._host.insist(self._roster.block)

    def _end_block(self, errors: list[BaseException]) -> Operation:
        """Return the wait for the tasks. Safe to repeat."""
        roster = self._roster
        self._host.leave(roster.block)
        if errors or self._cancel_on_exit:
            self.cancel()
        roster.dismiss_block()
        return Operation("wait", roster.over.port(), cancellable=False)

    def _see_off_threads(self) -> None:
        if self._roster.last_thread is not None:
            self._host.runtime.join_thread(self._roster.last_thread)

    def _close(self) -> None:
        roster = self._roster
        self._host.leave(roster.block)
        roster.dismiss_block()
        if self._alarm is not None:
            self._alarm.cancel()
        if roster.over.is_set:
            roster.tasks.detach()
        else:  # given up on: they stay cancelled
            roster.cancel()

    def _come_out(self, errors: list[BaseException], raised: BaseException | None) -> bool:
        """End an `__exit__` that was given `raised`, so that the outcome leaves the `with`."""
        self._close()
        outcome = self._outcome(errors)
        if outcome is None or outcome is raised:
            return outcome is not raised
        raise outcome

    def _outcome(self, errors: list[BaseException]) -> BaseException | None:
        """What comes out, given the `errors` that ended the block and the waits after it."""
        host = self._host
        # By identity, since the block may raise a task's failure again, from `task.result()`.
        found = [*self._roster.collect_failures(), *map(failure_in, errors)]
        failures = list({id(each): each for each in found if each is not None}.values())
        foreign = self._ledger.settle(errors, overruled=bool(failures)) if self._ledger else None
        stops: list[BaseException] = [e for e in failures if isinstance(e, KeyboardInterrupt)]
        if stops := stops or [error for error in errors if isinstance(error, _STOPS)]:
            for failure in failures:
                if not isinstance(failure, _STOPS):
                    host.runtime.report(f"a group that {stops[-1]!r} ended", failure)
            return stops[-1]
        if failures:
            group = BaseExceptionGroup(TASKS_FAILED, failures)
            group.__suppress_context__ = True
            return group
        if foreign is not None:
            return foreign
        if host.is_cancelled():
            return host.cancellation()
        if errors and not self._roster.block.cancelled:
            return errors[-1]  # a cancellation, but not ours
        if self._timed_out:
            return TimeoutError(f"the group did not finish within {self._timeout} s")
        return None
