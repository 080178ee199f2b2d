"""Tasks whose functions run in processes of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, overload

from chankit.processes import job
from chankit.processes.launch import GRACE
from chankit.tasks.task import Task, is_async, prepare

T = TypeVar("T")
P = ParamSpec("P")


def start_in_process(task: Task[Any], call: Callable[[], Any], grace: float) -> None:
    """The task's thread only waits for the process."""
    child = job.child_for(call, is_async(call))
    try:
        child.start()
        task.pid = child.pid
        task._start(functools.partial(job.outcome_of, child, grace), None)
    except BaseException as error:
        if task._failed_to_start(error):
            child.abandon()
        raise


@overload
def spawn(
    fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> Task[T]: ...
@overload
def spawn(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Task[T]: ...
def spawn(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Task[Any]:
    """Start `fn(*args, **kwargs)` in a new process, in no group, as `go` would on a thread.

    The task has the process's `pid`, and is done once that has exited. Cancelling it raises
    `Cancelled` at the function's next chankit call, and kills the process after 5 seconds.
    """
    task = prepare(fn, None, "spawn")
    start_in_process(task, functools.partial(fn, *args, **kwargs), GRACE)
    return task
