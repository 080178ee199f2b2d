"""Tasks, groups, cancellation and the clock."""

from typing import TYPE_CHECKING

from chankit._core.dump import dump
from chankit._core.errors import Cancelled
from chankit.tasks.cancellation import shielded
from chankit.tasks.clock import asleep, now, sleep
from chankit.tasks.group import Group

if TYPE_CHECKING:
    from chankit.tasks.task import Task, go
else:

    def __getattr__(name):
        if name not in ("Task", "go"):
            raise AttributeError(f"module 'chankit.tasks' has no attribute {name!r}")
        from chankit.tasks import task  # it needs `concurrent.futures`, which is slow to import

        return globals().setdefault(name, getattr(task, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = ["Cancelled", "Group", "Task", "asleep", "dump", "go", "now", "shielded", "sleep"]
