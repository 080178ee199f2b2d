"""Asyncio's own event loop, on virtual time, sleeping by the scheduler's leave."""

from __future__ import annotations

import asyncio
import functools
import itertools
import selectors
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Final, Protocol, TypeVar, TypeVarTuple

from chankit.tasks.cancellation import failure_in
from chankit.tasks.task import _running as go_tasks
from chankit.tasks.task import name_of
from chankit.testing.actor import this_actor
from chankit.testing.asyncio_hooks import OpenLoop, failed_unnoticed, task_behind
from chankit.testing.scheduler import Scheduler

T = TypeVar("T")
Args = TypeVarTuple("Args")

# How far into a loop's ready queue a choice reaches, so that a step's cost does not grow with it.
_MOST_RIVALS: Final = 8

# The real one, from before any run replaces it.
wrap_future = asyncio.wrap_future


class Host(Protocol):
    """What a loop needs of its simulation."""

    scheduler: Scheduler
    loops: list[VirtualLoop]

    def turn_loop(self) -> None: ...

    def block(self, until: Callable[[], object], deadline: float) -> None: ...

    def choose_coroutine(self, count: int) -> int: ...

    def task_resumes(self, task: asyncio.Task[Any]) -> None: ...

    def posted(self) -> None: ...

    def start_thread(self, body: Callable[[], object], name: str) -> None: ...

    def report(self, what: str, error: BaseException) -> None: ...


class _Numbered:
    """Asyncio keeps tasks and futures in sets. Hashed by address, each run would have its order."""

    def __init__(self, *args: Any, loop: VirtualLoop, **keywords: Any) -> None:
        self._serial = next(loop.serials)
        super().__init__(*args, loop=loop, **keywords)  # type: ignore[call-arg]

    def __hash__(self) -> int:
        return self._serial


class Task(_Numbered, asyncio.Task[Any]):
    """Named as its base is, since asyncio prints the name."""


class _Future(_Numbered, asyncio.Future[Any]):
    pass


class VirtualLoop(OpenLoop):
    """Time, the selector, the default executor and the handling of failures are replaced."""

    simulated = True  # so that a select knows that its futures are no outside work

    def __init__(self, simulation: Host) -> None:
        self.serving = False
        self.serials = itertools.count()
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._simulation = simulation
        self._clock = simulation.scheduler.clock
        self._files = _Selector(self._sleep)
        self._in_threads: set[asyncio.Future[Any]] = set()
        super().__init__(self._files)
        self.queue_callbacks_in(_ReadyQueue(simulation))
        self.set_task_factory(lambda loop, coro, **keywords: Task(coro, loop=loop, **keywords))
        simulation.loops.append(self)

    def time(self) -> float:
        return self._clock.now

    def posted(self) -> None:
        self._simulation.posted()

    def watches_files(self) -> bool:
        return len(self._files.get_map()) > 1  # the first is the loop's own pipe

    def unfinished_tasks(self) -> list[asyncio.Task[Any]]:
        return sorted(asyncio.all_tasks(self), key=asyncio.Task.get_name)

    def run_forever(self) -> None:
        actor = this_actor()
        outer, actor.loop = actor.loop, self
        try:
            super().run_forever()
        finally:
            actor.loop = outer

    def create_task(self, coro: Any, **keywords: Any) -> asyncio.Task[Any]:
        # "Task-17" would tell a reader nothing, and be another number in the next run.
        keywords["name"] = keywords.get("name") or name_of(coro)
        self._tasks.add(task := super().create_task(coro, **keywords))
        return task

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(loop=self)

    def report_unasked(self) -> None:
        """Do now what asyncio does on collecting a failed task whose outcome nobody asked for."""
        for task in sorted(self._tasks, key=hash):
            if failed_unnoticed(task):
                message = "Task exception was never retrieved"
                self.call_exception_handler(
                    {"message": message, "future": task, "exception": task.exception()}
                )

    def run_in_executor(
        self, executor: Executor | None, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        """Without an executor, as in `asyncio.to_thread`, run on a thread of the simulation."""
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        future: Future[Any] = Future()
        ended = self.create_future()
        self._in_threads.add(ended)
        ended.add_done_callback(self._in_threads.discard)

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except BaseException as error:
                    future.set_exception(error)
            if not self.is_closed():
                self.call_soon_threadsafe(ended.set_result, None)

        self._simulation.start_thread(work, _name_behind(func))
        return wrap_future(future, loop=self)

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        if self._in_threads:
            await asyncio.wait(self._in_threads)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._simulation.scheduler.strikes:  # being unwound is no news
            super().call_exception_handler(context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        task = context.get("future") or context.get("task")
        if not isinstance(task, asyncio.Task):
            super().default_exception_handler(context)
        elif (failure := failure_in(context.get("exception"))) is not None:
            self._simulation.report(f"task {task.get_name()!r}", failure)

    def serve(self) -> None:
        """Run until unwound, then cancel what is left, as `asyncio.run` would."""
        self.serving = True
        with asyncio.Runner(loop_factory=lambda: self):
            self.run_forever()

    def _sleep(self) -> None:
        if self._has_work() or self.is_stopping():
            self._simulation.turn_loop()
        else:
            self._simulation.block(self._has_work, self.next_timer())
        self.make_timers_exact()

    def _has_work(self) -> bool:
        if self.has_callbacks() or self.next_timer() <= self._clock.now:
            return True
        return self.watches_files() and bool(self._files.poll())


class _Selector(selectors.DefaultSelector):
    def __init__(self, sleep: Callable[[], None]) -> None:
        super().__init__()
        self._sleep = sleep

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._sleep()
        return self.poll()

    def poll(self) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0) if len(self.get_map()) > 1 else []


class _ReadyQueue(deque[asyncio.Handle]):
    """Asyncio promises to run callbacks in order, but `go` promises no order among its tasks.

    So the steps of those tasks, and only those, may be overtaken.
    """

    def __init__(self, simulation: Host) -> None:
        super().__init__()
        self._simulation = simulation

    def popleft(self) -> asyncio.Handle:
        rivals = 1
        while rivals < min(len(self), _MOST_RIVALS) and task_behind(self[rivals - 1]) in go_tasks:
            rivals += 1
        index = self._simulation.choose_coroutine(rivals) if rivals > 1 else 0
        handle = self[index]
        del self[index]
        if (task := task_behind(handle)) is not None:
            self._simulation.task_resumes(task)
        return handle


def _name_behind(func: Callable[..., Any]) -> str:
    """`asyncio.to_thread` wraps its function as `partial(context.run, function)`."""
    wrapped = isinstance(func, functools.partial) and name_of(func) == "run" and func.args
    return name_of(wrapped[0] if wrapped else func)
