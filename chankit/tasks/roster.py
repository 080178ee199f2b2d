"""The members of one group, which are its block and its tasks, and what they have failed with."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

from chankit._core.compiled import Latch
from chankit._core.scope import CancelScope, cancel_together
from chankit.tasks.admission import Admission, Start

if TYPE_CHECKING:
    from chankit.tasks.task import Task


class _Members(Latch):
    """It is set once none is `left`. The block counts as one, under the key `None`."""

    __slots__ = ("left",)

    def __init__(self) -> None:
        super().__init__("the tasks of a group")
        self.left: dict[Task[Any] | None, None] = {None: None}

    def detail(self) -> str:
        counts = Counter((task.name, task._queued) for task in self.left.copy() if task is not None)
        names = [
            f"{count} of " * (count > 1) + repr(name) + " queued" * queued
            for (name, queued), count in counts.items()
        ]
        return f" ({', '.join(names)})" if names else ""


class Roster:
    """Any thread may call it. The group is `over` once no member is left.

    The block has a scope apart from the tasks', so that its strand is free as soon as it ends.
    """

    def __init__(self, limit: int | None) -> None:
        self.block = CancelScope()
        self.tasks = CancelScope()
        self.over = _Members()
        self._admission = None if limit is None else Admission(limit, self.over)
        self.last_thread: threading.Thread | None = None
        # These two and `last_thread` change only in steps of `over`, which Ctrl-C cannot jam.
        self._members = self.over.left
        self._failures: list[BaseException] | None = []  # None once they have been collected

    def launch(self, task: Task[Any], start: Start) -> None:
        self.over.run(self._add, task)
        task._scope.attach(self.tasks)
        if self._admission is None:
            start()
        else:
            self._admission.launch(task, start)

    def dismiss_block(self) -> None:
        """Safe to repeat."""
        self.over.run(self._remove, None, None)

    def cancel(self) -> None:
        spares_block = self.block.ended and not self.block.cancelled
        cancel_together([self.tasks] if spares_block else [self.tasks, self.block])

    def collect_failures(self) -> list[BaseException]:
        """Return the tasks' failures so far. Any later ones are printed."""
        return self.over.run(self._take_failures)

    def _task_failed(self, task: Task[Any], error: BaseException) -> None:
        noted = self.over.run(self._note, error)
        self.cancel()
        if not noted:
            task._runtime.report(f"task {task.name!r}", error)

    def _task_ended(self, task: Task[Any]) -> None:
        try:
            if self._admission is not None:
                self._admission.release(task)
        finally:
            # Each thread sees off the one that ended before it, and the block sees off the last.
            if earlier := self.over.run(self._remove, task, task._thread):
                task._runtime.join_thread(earlier)

    def _add(self, task: Task[Any]) -> None:
        if not self._members:
            raise RuntimeError("a group starts tasks only until its `with` block is left")
        self._members[task] = None

    def _remove(
        self, member: Task[Any] | None, thread: threading.Thread | None
    ) -> threading.Thread | None:
        earlier = None
        if thread is not None:
            earlier, self.last_thread = self.last_thread, thread
        self._members.pop(member, None)
        if not self._members:
            self.over.set()
        return earlier

    def _note(self, error: BaseException) -> bool:
        if self._failures is not None:
            self._failures.append(error)
        return self._failures is not None

    def _take_failures(self) -> list[BaseException]:
        failures, self._failures = self._failures, None
        return failures or []
