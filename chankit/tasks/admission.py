"""The limit on how many of a group's tasks run at once, and the queue of the others."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chankit._core.compiled import Monitor
from chankit._core.scope import CancelScope

if TYPE_CHECKING:
    from chankit.tasks.task import Task

Start = Callable[[], None]


class Admission:
    """Any thread may call it. Its state changes only in steps of the group's `monitor`.

    No task is queued while a place is free. Whoever takes a task out of the queue either starts
    it or ends it, and does so after the step.
    """

    def __init__(self, limit: int, monitor: Monitor) -> None:
        self._limit = limit
        self._monitor = monitor
        self._running: set[Task[Any]] = set()
        self._queue: OrderedDict[Task[Any], Start] = OrderedDict()

    def launch(self, task: Task[Any], start: Start) -> None:
        """Call `start` now, or in the caller's context once it is the task's turn."""
        later = functools.partial(contextvars.copy_context().run, start)
        if self._monitor.run(self._admit, task, later):
            start()
        else:
            watch = CancelScope()
            watch.strand = sentry = _Sentry(self, task)
            watch.attach(task._scope)
            sentry.poke()

    def release(self, task: Task[Any]) -> None:
        """`task` has ended. If it had a place, pass that on."""
        for successor, start in self._monitor.run(self._pass_on, task):
            if start is None:
                successor._abort()
                continue
            try:
                start()
            except BaseException as error:
                successor._failed_to_start(error)
                if not isinstance(error, Exception):
                    raise

    def evict(self, task: Task[Any]) -> None:
        """End `task` as cancelled, if it is still queued."""
        if self._monitor.is_held_here():  # we are a signal handler, and have interrupted a step
            task._runtime.call_at(task._runtime.now(), functools.partial(self.evict, task))
        elif self._monitor.run(self._queue.pop, task, None):
            task._abort()

    def _admit(self, task: Task[Any], start: Start) -> bool:
        if len(self._running) < self._limit:
            self._running.add(task)
            return True
        task._queued = task._starts_late = True
        self._queue[task] = start
        return False

    def _pass_on(self, ended: Task[Any]) -> list[tuple[Task[Any], Start | None]]:
        """Take out the next task to start, after any that a cancellation has yet to reach."""
        taken: list[tuple[Task[Any], Start | None]] = []
        self._queue.pop(ended, None)  # Ctrl-C may have struck its `go`
        self._running.discard(ended)
        while self._queue and len(self._running) < self._limit:
            task, start = self._queue.popitem(last=False)
            if task._scope.cause() is None:
                self._running.add(task)
                task._queued = False
            taken.append((task, None if task._queued else start))
        return taken


class _Sentry:
    """Stands in for a queued task's strand, so that a cancellation finds the task."""

    __slots__ = ("_admission", "_task")

    def __init__(self, admission: Admission, task: Task[Any]) -> None:
        self._admission, self._task = admission, weakref.ref(task)  # its scope holds us

    def poke(self) -> None:
        if (task := self._task()) is not None and task._queued and task._scope.cause() is not None:
            self._admission.evict(task)
