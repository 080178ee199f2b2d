"""Holding cancellation off, and telling it from failure."""

import sys

from chankit._core.caller import shielded
from chankit._core.errors import Cancelled

__all__ = ["TASKS_FAILED", "failure_in", "is_cancellation", "shielded"]

# The message of a group's `ExceptionGroup`. That holds no cancellation, however deep it is.
TASKS_FAILED = "a group's tasks failed"


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` is ours or asyncio's."""
    asyncios = getattr(sys.modules.get("asyncio"), "CancelledError", Cancelled)
    return isinstance(error, (Cancelled, asyncios))


def failure_in(error: BaseException | None) -> BaseException | None:
    """`error` without its cancellations, which an `asyncio.TaskGroup` may have wrapped."""
    if isinstance(error, BaseExceptionGroup) and error.message is not TASKS_FAILED:
        cancellations, rest = error.split(is_cancellation)
        return rest if cancellations else error
    return None if error is None or is_cancellation(error) else error
