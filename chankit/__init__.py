"""Go's channels and select for threads, asyncio and Numba, with pipelines that feed a GPU."""

from typing import TYPE_CHECKING

from chankit._core import version as _version
from chankit.channels import (
    ArraySpec,
    Channel,
    ChannelClosed,
    Receiver,
    Sender,
    Timer,
    after,
    tick,
)
from chankit.select.algorithm import aselect, select
from chankit.select.outcomes import Closed, Outcome, Received, Sent, TimedOut
from chankit.tasks import Cancelled, Group, Task, asleep, dump, go, now, shielded, sleep

if TYPE_CHECKING:
    from chankit.pipeline import Failure, Pipeline, Run, RunStats, StageStats, stack
else:
    # Pipelines would double the import time of a program that needs only channels.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'chankit' has no attribute {name!r}")
        from chankit import pipeline

        return getattr(pipeline, name)

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = _version.VERSION

__all__ = [
    "ArraySpec",
    "Cancelled",
    "Channel",
    "ChannelClosed",
    "Closed",
    "Failure",
    "Group",
    "Outcome",
    "Pipeline",
    "Received",
    "Receiver",
    "Run",
    "RunStats",
    "Sender",
    "Sent",
    "StageStats",
    "Task",
    "TimedOut",
    "Timer",
    "after",
    "aselect",
    "asleep",
    "dump",
    "go",
    "now",
    "select",
    "shielded",
    "sleep",
    "stack",
    "tick",
]
